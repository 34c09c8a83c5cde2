"""Wake-ups over the broker, in place of NOTIFY. One that is lost only means a wait for the poll."""

import logging
import os
import time
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from queued.config.rabbitmq import RabbitMQ
from queued.model.errors import ConfigError
from queued.rabbitmq.connection import Broker, Connection
from queued.rabbitmq.job import Job

# However busy a process is, it rings no more often than this.
_GAP = 0.02
_IDLE = 60
_LAST_RING = 0.5

_logger = logging.getLogger("queued")


def _declare(connection: Connection, settings: RabbitMQ) -> str:
    # Apart from the events, so that a subscriber to everything is not sent these.
    exchange = f"{settings.exchange.removeprefix('amq.')}.wake"
    connection.ensure("exchange_declare", exchange, exchange_type="fanout")
    return exchange


class Ringer(Job):
    failing, resumed = "cannot send wake-ups", "sending wake-ups again"

    def __init__(self, broker: Broker, log: Any, settings: RabbitMQ) -> None:
        super().__init__(broker, log)
        self._settings = settings
        self._due = False

    def ring(self) -> None:
        if not self._due:
            self._due = True
            self.interrupt()

    def serve(self, connection: Connection) -> None:
        exchange = _declare(connection, self._settings)
        self.working()
        while self._due or not self.stopping:
            if connection.wait(lambda: self._due or self.stopping, _IDLE) and self._due:
                self._due = False
                connection.channel.basic_publish(exchange, "", self.token)
                # The answer keeps rings from piling up behind a broker that has stopped reading.
                connection.call("exchange_declare", exchange, passive=True)
                connection.wait(lambda: self.stopping, _GAP)


class Listener(Job):
    failing, resumed = "cannot receive wake-ups", "receiving wake-ups again"

    def __init__(
        self, broker: Broker, log: Any, settings: RabbitMQ, own: Ringer, wake: Callable[[], None]
    ) -> None:
        super().__init__(broker, log)
        self._settings = settings
        self._own_ring = own.token.encode()
        self._wake = wake

    def serve(self, connection: Connection) -> None:
        exchange = _declare(connection, self._settings)
        queue = f"{exchange}.{self.token}"
        connection.call("queue_declare", queue, exclusive=True, arguments={"x-max-length": 1})
        connection.call("queue_bind", queue, exchange, "")
        connection.consume(queue, self._receive, auto_ack=True)
        self.working()
        self.log.info("listening for wake-ups over the broker")
        # Whatever was rung before now is lost.
        self._wake()
        while not self.stopping:
            connection.wait(lambda: self.stopping, _IDLE)

    def _receive(self, _delivery: object, _properties: object, body: bytes) -> None:
        if body != self._own_ring:
            self._wake()


class Bell:
    """A producer's way to wake the processors. It never raises, and is safe across fork."""

    def __init__(self, settings: RabbitMQ) -> None:
        self._settings = settings
        self._ringers: dict[int, Ringer] = {}
        self._broker: Broker | None = None
        try:
            self._broker = Broker(settings.url)
        except ConfigError as error:
            _logger.warning("processors will not be woken: %s", error)
        # Also at exit, so that a short script's last ring gets out.
        weakref.finalize(self, _finish, self._ringers)

    def ring(self) -> None:
        if self._broker is None:
            return
        if (ringer := self._ringers.get(os.getpid())) is None:
            new = Ringer(self._broker, _APPLICATION_LOG, self._settings)
            if (ringer := self._ringers.setdefault(os.getpid(), new)) is new:
                try:
                    ringer.start()
                except RuntimeError as error:  # The interpreter is ending, or out of threads.
                    _logger.info("processors will not be woken: %s", error)
        ringer.ring()

    def close(self) -> None:
        _finish(self._ringers)


def _finish(ringers: dict[int, Ringer]) -> None:
    if ringer := ringers.pop(os.getpid(), None):
        ringer.ask_to_stop(time.monotonic() + _LAST_RING)
        ringer.join()


def _note(event: str, **fields: str) -> None:
    _logger.info(": ".join([event, *fields.values()]))


# The processors warn of a broker's outage. A producer only mentions it.
_APPLICATION_LOG = SimpleNamespace(info=_note, warning=_note)
