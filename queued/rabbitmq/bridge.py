"""All that a daemon does with the broker. Its threads keep the broker out of the tasks' way."""

import logging
import time
from collections.abc import Callable
from typing import Any

from queued.config.settings import Config
from queued.rabbitmq.connection import Broker
from queued.rabbitmq.intake import Intake
from queued.rabbitmq.job import Job
from queued.rabbitmq.sender import Sender
from queued.rabbitmq.wakeups import Listener, Ringer
from queued.store.database import Database


class Bridge:
    def __init__(
        self, config: Config, database: Database, log: Any, wake: Callable[[], None]
    ) -> None:
        settings = config.rabbitmq
        assert settings
        broker = Broker(settings.url)
        # pika would log a traceback for every attempt to connect. The jobs log each cause once.
        logging.getLogger("pika").propagate = False
        self._wake = wake
        self._sender = Sender(broker, log, settings, database, config.processor.poll_interval)
        self._intakes = [
            Intake(broker, log, entry, config, database, self._on_added)
            for entry in settings.consume
        ]
        self._jobs: list[Job] = [self._sender, *self._intakes]
        self._ringer: Ringer | None = None
        if database.is_postgres and not config.notify:
            self._ringer = Ringer(broker, log, settings)
            self._jobs += self._ringer, Listener(broker, log, settings, self._ringer, self._on_ring)

    def start(self) -> None:
        for job in self._jobs:
            job.start()

    def poke(self) -> None:
        """A commit may have left messages to send, or work for other processors."""
        self._sender.poke()
        self._ring()

    def catch_up(self, seconds: float) -> None:
        """Wait until the messages that wait in the broker have become tasks, or that fails."""
        until = time.monotonic() + seconds
        for intake in self._intakes:
            intake.ask_to_catch_up()
        for intake in self._intakes:
            intake.caught_up.wait(max(0, until - time.monotonic()))

    def stop(self, seconds: float) -> None:
        """Send what is left, for that long at most."""
        until = time.monotonic() + seconds
        for job in self._jobs:
            job.ask_to_stop(until)
        for job in self._jobs:
            job.join()

    def _ring(self) -> None:
        if self._ringer:
            self._ringer.ring()

    def _on_added(self) -> None:
        self._wake()
        self._ring()

    def _on_ring(self) -> None:
        self._wake()
        self._sender.poke()
