"""Runs all that a daemon does with the broker, in threads, so that no task waits for it."""

import logging
import time
from collections.abc import Callable
from typing import Any

from queued.config.settings import Config
from queued.rabbitmq.connection import Broker, ReconnectingThread
from queued.rabbitmq.consumer import Consumer
from queued.rabbitmq.relay import OutboxRelay
from queued.rabbitmq.wakeups import WakeupConsumer, WakeupPublisher
from queued.store.database import Database


class Bridge:
    """Starts and stops the outbox relay, the consumers and the wake-up threads."""

    def __init__(
        self, config: Config, database: Database, log: Any, wake: Callable[[], None]
    ) -> None:
        settings = config.rabbitmq
        assert settings
        broker = Broker(settings.url)
        # pika would log a traceback for every attempt to connect. The threads log each cause once.
        logging.getLogger("pika").propagate = False
        self._wake = wake
        self._relay = OutboxRelay(
            broker, log, settings, database, config.processor.poll_interval, tracing=config.tracing
        )
        self._consumers = [
            Consumer(broker, log, entry, config, database, self._on_added)
            for entry in settings.consume
        ]
        self._threads: list[ReconnectingThread] = [self._relay, *self._consumers]
        self._publisher: WakeupPublisher | None = None
        if not database.notifier.can_listen:
            self._publisher = WakeupPublisher(broker, log, settings)
            self._threads += (
                self._publisher,
                WakeupConsumer(broker, log, settings, self._publisher, self._on_wakeup),
            )

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def note_commit(self) -> None:
        """Send what a commit may have left in the outbox, and wake the other processors."""
        self._relay.wake()
        self._notify_peers()

    def catch_up(self, seconds: float) -> None:
        """Wait until the messages that wait in the broker have become tasks, or that fails."""
        until = time.monotonic() + seconds
        for consumer in self._consumers:
            consumer.ask_to_catch_up()
        for consumer in self._consumers:
            consumer.caught_up.wait(max(0, until - time.monotonic()))

    def stop(self, seconds: float) -> None:
        """Send what is left, for at most `seconds`, and stop the threads."""
        until = time.monotonic() + seconds
        for thread in self._threads:
            thread.ask_to_stop(until)
        for thread in self._threads:
            thread.join()

    def _notify_peers(self) -> None:
        if self._publisher:
            self._publisher.notify()

    def _on_added(self) -> None:
        self._wake()
        self._notify_peers()

    def _on_wakeup(self) -> None:
        self._wake()
        self._relay.wake()
