"""The other side: a plain pika client that subscribes to events and sends messages."""

import base64
import json
from typing import NamedTuple

import pika

from tests.support.waiting import wait_until


class Received(NamedTuple):
    routing_key: str
    properties: pika.BasicProperties
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


def first_copies(messages):
    """What a subscriber that drops repeats would see. A repeat must equal its original."""
    firsts = {}
    for message in messages:
        assert firsts.setdefault(message.properties.message_id, message).raw == message.raw
    return list(firsts.values())


class Peer:
    def __init__(self, url, name):
        self.url = url
        self.exchange = name
        self.inbox = f"{name}.in"
        self.settings = {"url": url, "exchange": name}
        self._queues = {self.inbox}

    def __enter__(self):
        self.connect()
        return self

    def __exit__(self, *_):
        # So that a restart of the broker has little to recover.
        if self.channel.is_open:
            for queue in self._queues:
                self.channel.queue_delete(queue)
        self.connection.abort()

    def connect(self):
        self.connection = pika.Connection(pika.URLParameters(self.url), timeout=60)
        self.channel = self.connection.channel()
        self._published = self._confirmed = 0
        self.channel.confirm_delivery(self._on_confirm)

    def declare(self, name=None, **arguments):
        """A durable queue: by default, the one that the tests have queued read."""
        queue = f"{self.exchange}.{name}" if name else self.inbox
        self.channel.queue_declare(queue, durable=True, arguments=arguments)
        self._queues.add(queue)
        return queue

    def bind(self, pattern="#", name="events", **arguments):
        self.channel.exchange_declare(self.exchange, "topic", durable=True)
        queue = self.declare(name, **arguments)
        self.channel.queue_bind(queue, self.exchange, pattern)
        return queue

    def read(self, queue):
        """A list that grows as the queue's messages arrive."""
        received = []

        def receive(_channel, delivery, properties, body):
            received.append(Received(delivery.routing_key, properties, body))

        self.channel.basic_consume(queue, receive, auto_ack=True)
        return received

    def subscribe(self, pattern="#"):
        return self.read(self.bind(pattern))

    def state(self, queue=None):
        return self.channel.queue_declare(queue or self.inbox, passive=True).method

    def send(self, *messages, exchange="", routing_key=None):
        """Each is a message_id and a body. Returns once the broker has them all."""
        for message_id, body in messages:
            raw = body if isinstance(body, bytes) else json.dumps(body)
            properties = pika.BasicProperties(message_id=message_id, delivery_mode=2)
            self.channel.basic_publish(exchange, routing_key or self.inbox, raw, properties)
        self._published += len(messages)
        wait_until(lambda: self._confirmed >= self._published, "the broker to confirm")

    def send_numbered(self, numbers):
        self.send(*((f"m{n}", {"n": n}) for n in numbers))

    def _on_confirm(self, frame):
        self._confirmed = max(self._confirmed, frame.method.delivery_tag)


def consume(project, peer, **settings):
    project.configure(rabbitmq={"consume": [{"queue": peer.inbox, "model": "echo", **settings}]})


def payloads(project):
    return [json.loads(text) for (text,) in project.sql("SELECT payload FROM queue ORDER BY id")]


def count(project, where="true"):
    return project.sql(f"SELECT count(*) FROM queue WHERE {where}")[0][0]


def unsent(project):
    return project.queue.status().unsent_messages


def kept_body(project, task):
    """The body, or the part of it, that the failed task of a bad message holds."""
    text = project.queue.document(task.id)
    return base64.b64decode(json.loads(text)) if "in base64" in task.error else text.encode()
