"""Connects the queue to RabbitMQ: it sends events, turns messages into tasks, carries wake-ups."""
