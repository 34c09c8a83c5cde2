"""Caches the results of costly queries, each for a time proportional to what it cost."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Cache each result for 40 times its query time, which limits the dashboard to about 2.5% of one
# connection.
KEPT_PER_SECOND_SPENT = 40
# A query that once hung must not freeze the page for an hour.
LONGEST_KEPT = 300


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
    """Keeps the results of the most recently used queries."""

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
