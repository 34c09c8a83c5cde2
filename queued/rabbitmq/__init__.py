"""Connects the queue to RabbitMQ: it sends events, turns messages into tasks, carries wake-ups."""

from queued.rabbitmq.bridge import Bridge
from queued.rabbitmq.connection import check_broker
from queued.rabbitmq.wakeups import BrokerNotifier

__all__ = ["Bridge", "BrokerNotifier", "check_broker"]
