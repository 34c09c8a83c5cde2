"""Gives a request the queue, a cache of costly queries, and a probe of the database."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Generic, TypeVar

from flask import Flask, current_app

from queued.client.base import producer_of
from queued.client.queue import Queue
from queued.errors import DatabaseError

T = TypeVar("T")

# Cache each result for 40 times its query time, which limits the dashboard to about 2.5% of one
# connection.
KEPT_PER_SECOND_SPENT = 40
# A query that once hung must not freeze the page for an hour.
LONGEST_KEPT = 300

_TIMEOUT = 4.0
# The first probe may have to create the tables.
_FIRST_TIMEOUT = 30.0
_MOST_STUCK = 16


@dataclass(frozen=True)
class Cached(Generic[T]):
    """Holds a query's result, when it was read, and when it expires."""

    value: T
    taken: datetime
    expires: float


class _Slot:
    """Holds one key's result, and the lock under which it is read."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.report: Cached[Any] | None = None


class Cache:
    """Keeps the results of the latest queries, each for a time proportional to what it cost."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._slot = lru_cache(maxsize=32)(lambda key: _Slot())

    def get(self, key: Hashable, read: Callable[[], T]) -> Cached[T]:
        """Return the cached result, or call `read`. Concurrent callers share one call."""
        slot = self._slot(key)
        with slot.lock:
            if slot.report is None or self._clock() >= slot.report.expires:
                taken = datetime.now(UTC)
                start = self._clock()
                value = read()
                end = self._clock()
                kept = min((end - start) * KEPT_PER_SECOND_SPENT, LONGEST_KEPT)
                slot.report = Cached(value, taken, end + kept)
            return slot.report

    def clear(self) -> None:
        self._slot.cache_clear()


class Availability:
    """Finds out within seconds whether the database answers. Concurrent requests share a probe.

    A frozen server never fails a statement. Requests would wait for it until they had used every
    thread, so each first waits, for a limited time, for a probe that runs on a thread of its own.
    """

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


def attach(app: Flask, queue: Queue) -> None:
    app.extensions.update(queue=queue, cache=Cache(), availability=Availability(queue))


def queue() -> Queue:
    client: Queue = current_app.extensions["queue"]
    return client


def cache() -> Cache:
    reports: Cache = current_app.extensions["cache"]
    return reports


def check_database() -> None:
    """Raise a DatabaseError within seconds, unless the database answers."""
    current_app.extensions["availability"].check()


def cached(key: Hashable, read: Callable[[], T]) -> Cached[T]:
    return cache().get(key, read)
