"""RabbitMQ beside the database: events out, messages in, and wake-ups."""

from queued.rabbitmq.bridge import Bridge
from queued.rabbitmq.connection import check_broker
from queued.rabbitmq.wakeups import Bell

__all__ = ["Bell", "Bridge", "check_broker"]
