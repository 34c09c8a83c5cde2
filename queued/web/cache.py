"""Reports that read many rows, each kept for a time proportional to what it cost."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# A report then takes a fortieth of the time, or three if PostgreSQL runs it on three cores.
KEPT_PER_SECOND_SPENT = 40
# A query that once hung must not freeze the page for an hour.
LONGEST_KEPT = 300


@dataclass(frozen=True)
class Report(Generic[T]):
    value: T
    taken: datetime
    expires: float


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.report: Report[Any] | None = None


class Cache:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._slot = lru_cache(maxsize=32)(lambda key: _Slot())

    def get(self, key: Hashable, read: Callable[[], T]) -> Report[T]:
        """Those who ask while it is being read wait for that reading, and share it."""
        slot = self._slot(key)
        with slot.lock:
            if slot.report is None or self._clock() >= slot.report.expires:
                taken, start = datetime.now(UTC), self._clock()
                value = read()
                end = self._clock()
                kept = min((end - start) * KEPT_PER_SECOND_SPENT, LONGEST_KEPT)
                slot.report = Report(value, taken, end + kept)
            return slot.report

    def clear(self) -> None:
        self._slot.cache_clear()
