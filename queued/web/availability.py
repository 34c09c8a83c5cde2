"""Finds out within seconds whether the database answers.

A frozen server never fails a statement. Requests would wait for it until they had used every
thread, so each first waits, for a limited time, for a probe that runs on a thread of its own.
"""

import threading
import time
from concurrent.futures import Future

from queued.client.base import producer_of
from queued.client.queue import Queue
from queued.errors import DatabaseError

_TIMEOUT = 4.0
# The first probe may have to create the tables.
_FIRST_TIMEOUT = 30.0
_MOST_STUCK = 16


class Availability:
    """Probes one queue's database. Concurrent requests share a probe."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._lock = threading.Lock()
        self._probes: list[Future[None]] = []
        self._give_up_at = 0.0
        self._timeout = _FIRST_TIMEOUT

    def check(self) -> None:
        """Raise the database's error, or one that says that it is silent."""
        if producer_of(self._queue).database.is_borrowed:
            # A framework's connection belongs to the request's thread, and so do its time limits.
            self._read()
            return
        probe, give_up_at = self._current_probe()
        try:
            probe.result(max(0, give_up_at - time.monotonic()))
        except TimeoutError:
            raise DatabaseError(
                f"the database has not answered for {self._timeout:g} seconds; "
                "it may be frozen, overloaded, locked or cut off"
            ) from None

    def _current_probe(self) -> tuple[Future[None], float]:
        with self._lock:
            now = time.monotonic()
            latest = self._probes[-1] if self._probes else None
            waiting = [probe for probe in self._probes if not probe.done()]
            # One that is overdue may be on a dead connection, while new connections work.
            if latest in waiting and (now < self._give_up_at or len(waiting) >= _MOST_STUCK):
                return waiting[-1], self._give_up_at
            probe: Future[None] = Future()
            self._probes = [*waiting, probe]
            self._give_up_at = now + self._timeout
            threading.Thread(target=self._run, args=[probe], name="probe", daemon=True).start()
            return probe, self._give_up_at

    def _read(self) -> None:
        self._queue.list(limit=1, newest_first=True, brief=True)

    def _run(self, probe: Future[None]) -> None:
        try:
            self._read()
        except Exception as error:
            probe.set_exception(error)
        else:
            self._timeout = _TIMEOUT
            probe.set_result(None)
