"""Wakes the processors after a client's write: through the database, or else the broker."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from queued.errors import QueuedError
from queued.store.database import Database

if TYPE_CHECKING:
    from queued.config.settings import RabbitMQ
    from queued.rabbitmq.wakeups import BrokerNotifier

INTERVAL = 0.01


class ClientNotifier:
    """Chooses how a client wakes the processors."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._debouncer = NotifyDebouncer(self._notify)
        self._broker: BrokerNotifier | None = None

    def fall_back_on(self, broker: RabbitMQ) -> None:
        """Send wake-ups through the broker, if the database carries none."""
        if not self._database.notifier.can_listen:
            from queued.rabbitmq.wakeups import BrokerNotifier

            self._broker = BrokerNotifier(broker)

    @contextlib.contextmanager
    def adding_one(self) -> Iterator[str | None]:
        """Wake the processors for the add that the block commits.

        Yields the channel that its INSERT should notify, if any.
        """
        channel = self._database.notifier.channel
        if channel is None or self._debouncer.should_notify():
            yield channel
        else:
            yield None
            self._debouncer.defer()
        self.committed()

    def committed(self) -> None:
        """Send the wake-up that goes through the broker, where one does."""
        if self._broker:
            self._broker.notify()

    def close(self) -> None:
        self._debouncer.flush()
        if self._broker:
            self._broker.close()

    def _notify(self) -> None:
        with self._database.session() as session:
            self._database.notify(session)


class NotifyDebouncer:
    """Lets a burst of adds share one notification per interval, which a thread sends.

    On PostgreSQL a commit that notifies holds a lock of the whole server while it waits for the
    disk, so producers that all notify would wait for each other.
    """

    def __init__(self, send: Callable[[], None]) -> None:
        self._send = send
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._sender: threading.Thread | None = None
        self._is_pending = False
        self._last_add = self._last_sent = -math.inf
        self._pid = os.getpid()

    def should_notify(self) -> bool:
        """Tell whether the next add should notify by itself. If not, call `defer` after it."""
        if self._pid != os.getpid():
            self._reset()
        now = time.monotonic()
        follows_pause = now - self._last_add >= INTERVAL
        self._last_add = now
        if follows_pause:
            self._last_sent = now
        return follows_pause

    def defer(self) -> None:
        """Have a notification sent within one interval."""
        with self._lock:
            self._is_pending = True
            if self._sender is not None:
                return
            # Not a daemon, so that a script that adds and exits still sends the notification.
            sender = threading.Thread(target=self._flush_loop, name="queued-wakeups", daemon=False)
            # No thread starts while the interpreter shuts down. The next poll finds the task.
            with contextlib.suppress(RuntimeError):
                sender.start()
                self._sender = sender

    def flush(self) -> None:
        """Wait until a deferred notification has been sent."""
        if self._pid == os.getpid() and (sender := self._sender):
            # The thread ends two intervals after the last add, unless others go on adding.
            sender.join(1)

    def _flush_loop(self) -> None:
        while True:
            time.sleep(max(0, self._last_sent + INTERVAL - time.monotonic()))
            with self._lock:
                if not self._is_pending:
                    self._sender = None
                    return
                self._is_pending = False
            self._last_sent = time.monotonic()
            with contextlib.suppress(QueuedError):
                self._send()
