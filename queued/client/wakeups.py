"""Waking the processors after an add, without a NOTIFY per task.

On PostgreSQL a commit that notifies holds a lock of the whole server while it waits for the disk,
so producers that all notify take turns. Only an add that follows a pause notifies by itself; for
those that follow it closely, a thread sends one bare notification per interval.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable

from queued.model.errors import QueuedError

INTERVAL = 0.01


class Wakeups:
    def __init__(self, send: Callable[[], None]) -> None:
        self._send = send
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._sender: threading.Thread | None = None
        self._owed = False
        self._last_add = self._last_sent = -math.inf
        self._pid = os.getpid()

    def claim(self) -> bool:
        """Whether the add that is about to run should notify. If not, call `owe` after it."""
        if self._pid != os.getpid():
            self._reset()
        now = time.monotonic()
        follows_pause, self._last_add = now - self._last_add >= INTERVAL, now
        if follows_pause:
            self._last_sent = now
        return follows_pause

    def owe(self) -> None:
        with self._lock:
            self._owed = True
            if self._sender is not None:
                return
            # Not a daemon, so a script that adds and exits still sends what it owes.
            sender = threading.Thread(target=self._pay, name="queued-wakeups", daemon=False)
            # No thread starts while the interpreter shuts down. The next poll finds the task.
            with contextlib.suppress(RuntimeError):
                sender.start()
                self._sender = sender

    def flush(self) -> None:
        if self._pid == os.getpid() and (sender := self._sender):
            # It ends two intervals after the last add, unless others go on adding.
            sender.join(1)

    def _pay(self) -> None:
        while True:
            time.sleep(max(0, self._last_sent + INTERVAL - time.monotonic()))
            with self._lock:
                if not self._owed:
                    self._sender = None
                    return
                self._owed = False
            self._last_sent = time.monotonic()
            with contextlib.suppress(QueuedError):
                self._send()
