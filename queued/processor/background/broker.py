"""Starts and stops the daemon's use of RabbitMQ. Without `[rabbitmq]`, nothing is imported."""

from collections.abc import Callable
from threading import Thread
from typing import TYPE_CHECKING, Any

from queued.config.settings import Config
from queued.store.database import Database

if TYPE_CHECKING:
    from queued.rabbitmq.bridge import Bridge

_TIMEOUT = 5.0


class RabbitMQService:
    """Holds the Bridge if one is configured, and replaces it when a reload changes it."""

    def __init__(self, database: Database, log: Any, wake: Callable[[], None]) -> None:
        self._database = database
        self._log = log
        self._wake = wake
        self._settings: object = None
        self._bridge: Bridge | None = None
        self._is_started = self._is_catching_up = self._is_caught_up = False

    def configure(self, config: Config) -> None:
        if config.rabbitmq == self._settings:
            return
        new = None
        if config.rabbitmq:
            from queued.rabbitmq.bridge import Bridge

            new = Bridge(config, self._database, self._log, self._wake)
        old = self._bridge
        self._bridge = new
        self._settings = config.rabbitmq
        if self._is_started:
            Thread(target=_replace, args=(old, new), daemon=True).start()

    def start(self) -> None:
        self._is_started = True
        if self._bridge:
            self._bridge.start()

    def note_commit(self) -> None:
        if self._bridge:
            self._bridge.note_commit()

    def has_caught_up(self) -> bool:
        """Tell whether the waiting messages are tasks now. If not, a wake-up will follow."""
        if self._bridge and not self._is_catching_up:
            self._is_catching_up = True
            Thread(target=self._catch_up, args=[self._bridge], daemon=True).start()
        return self._is_caught_up or not self._bridge

    def stop(self) -> None:
        if self._bridge and self._is_started:
            self._bridge.stop(_TIMEOUT)

    def _catch_up(self, bridge: "Bridge") -> None:
        try:
            bridge.catch_up(_TIMEOUT)
        finally:
            # Wake the daemon twice: first to pick up the new tasks, then to see that the broker is
            # drained and exit.
            self._wake()
            self._is_caught_up = True
            self._wake()


def _replace(old: "Bridge | None", new: "Bridge | None") -> None:
    if old:
        old.stop(_TIMEOUT)
    if new:
        new.start()
