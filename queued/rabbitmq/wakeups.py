"""Carries wake-ups over the broker, in place of NOTIFY.

A lost one only means waiting for a poll.
"""

import logging
import os
import time
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from queued.config.settings import RabbitMQ
from queued.errors import ConfigError
from queued.rabbitmq.connection import Broker, Connection, ReconnectingThread

# However busy a process is, it publishes at most one wake-up in this many seconds.
_MIN_INTERVAL = 0.02
_IDLE = 60
_FLUSH_TIMEOUT = 0.5

_logger = logging.getLogger("queued")


def _declare(connection: Connection, settings: RabbitMQ) -> str:
    # Wake-ups have their own exchange, so that a subscriber to all events does not receive them.
    exchange = f"{settings.exchange.removeprefix('amq.')}.wake"
    connection.ensure("exchange_declare", exchange, exchange_type="fanout")
    return exchange


class WakeupPublisher(ReconnectingThread):
    """Publishes wake-ups, and merges those that come close together."""

    failure_event = "cannot send wake-ups"
    recovery_event = "sending wake-ups again"

    def __init__(self, broker: Broker, log: Any, settings: RabbitMQ) -> None:
        super().__init__(broker, log)
        self._settings = settings
        self._due = False

    def notify(self) -> None:
        if not self._due:
            self._due = True
            self.interrupt()

    def serve(self, connection: Connection) -> None:
        exchange = _declare(connection, self._settings)
        self.on_success()
        while self._due or not self.stopping:
            if connection.wait(lambda: self._due or self.stopping, _IDLE) and self._due:
                self._due = False
                connection.channel.basic_publish(exchange, "", self.token)
                # Wait for a reply, so that wake-ups do not pile up if the broker stops reading.
                connection.call("exchange_declare", exchange, passive=True)
                connection.wait(lambda: self.stopping, _MIN_INTERVAL)


class WakeupConsumer(ReconnectingThread):
    """Wakes this processor when any other process publishes a wake-up."""

    failure_event = "cannot receive wake-ups"
    recovery_event = "receiving wake-ups again"

    def __init__(
        self,
        broker: Broker,
        log: Any,
        settings: RabbitMQ,
        own: WakeupPublisher,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(broker, log)
        self._settings = settings
        self._own_token = own.token.encode()
        self._wake = wake

    def serve(self, connection: Connection) -> None:
        exchange = _declare(connection, self._settings)
        queue = f"{exchange}.{self.token}"
        connection.call("queue_declare", queue, exclusive=True, arguments={"x-max-length": 1})
        connection.call("queue_bind", queue, exchange, "")
        connection.consume(queue, self._receive, auto_ack=True)
        self.on_success()
        self.log.info("listening for wake-ups over the broker")
        # Wake-ups that were published before now are lost, so look for tasks once.
        self._wake()
        while not self.stopping:
            connection.wait(lambda: self.stopping, _IDLE)

    def _receive(self, _delivery: object, _properties: object, body: bytes) -> None:
        if body != self._own_token:
            self._wake()


class BrokerNotifier:
    """Wakes the processors on behalf of a client. It never raises, and is safe across fork."""

    def __init__(self, settings: RabbitMQ) -> None:
        self._settings = settings
        self._publishers: dict[int, WakeupPublisher] = {}
        self._broker: Broker | None = None
        try:
            self._broker = Broker(settings.url)
        except ConfigError as error:
            _logger.warning("processors will not be woken: %s", error)
        # This also runs at exit, so that a short script's last wake-up is sent.
        weakref.finalize(self, _stop_publisher, self._publishers)

    def notify(self) -> None:
        if self._broker is None:
            return
        if (publisher := self._publishers.get(os.getpid())) is None:
            new = WakeupPublisher(self._broker, _APPLICATION_LOG, self._settings)
            if (publisher := self._publishers.setdefault(os.getpid(), new)) is new:
                try:
                    publisher.start()
                except RuntimeError as error:  # The interpreter is ending, or out of threads.
                    _logger.info("processors will not be woken: %s", error)
        publisher.notify()

    def close(self) -> None:
        _stop_publisher(self._publishers)


def _stop_publisher(publishers: dict[int, WakeupPublisher]) -> None:
    if publisher := publishers.pop(os.getpid(), None):
        publisher.ask_to_stop(time.monotonic() + _FLUSH_TIMEOUT)
        publisher.join()


def _log_info(event: str, **fields: str) -> None:
    _logger.info(": ".join([event, *fields.values()]))


# A client logs a broker's outage at the info level only: the processors already warn of it.
_APPLICATION_LOG = SimpleNamespace(info=_log_info, warning=_log_info)
