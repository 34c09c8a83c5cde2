"""Decides when the pool starts more workers."""

from math import inf
from typing import NamedTuple

_SATURATION_SECONDS = 0.03
_GROWTH_FACTOR = 4
# For each of `shared_workers`, this many retired ones may still be finishing their tasks.
_RETIRED_PER_WORKER = 2


class Demand(NamedTuple):
    """Says for which kinds of worker the latest dispatch cycle left tasks waiting."""

    ordinary: bool = False
    shared: bool = False


def shared_workers_to_start(active: int, retired: int, size: int) -> int:
    """Return how many shared workers to add when no slot is free. Their number doubles."""
    room = min(size - active, size * (1 + _RETIRED_PER_WORKER) - active - retired)
    return max(0, min(max(1, active), room))


class GrowthRule:
    """Decides when to start more ordinary workers: when none has been to spare for a while.

    The first two start without delay, so that one runs while the other waits for the database.
    """

    def __init__(self) -> None:
        self.not_before = 0.0
        self._decided_at = 0.0
        self._is_saturated = False
        # It rises while no worker is to spare, and falls towards 0 while one is.
        self._saturated_seconds = 0.0

    def decide(self, now: float, workers: int, is_short: bool, size: int) -> tuple[int, float]:
        """Return how many workers to start now, and when to decide again."""
        elapsed = now - self._decided_at
        self._decided_at = now
        change = elapsed if self._is_saturated else -elapsed
        self._saturated_seconds = max(0, self._saturated_seconds + change)
        self._is_saturated = is_short and workers < size
        if not self._is_saturated:
            return 0, inf
        wait = _SATURATION_SECONDS - self._saturated_seconds if workers >= 2 else 0
        start_at = max(now + wait, self.not_before)
        if start_at > now:
            return 0, start_at
        self._saturated_seconds = 0
        self._is_saturated = False
        wanted = workers * _GROWTH_FACTOR if workers >= 2 else workers + 1
        return min(size, wanted) - workers, inf
