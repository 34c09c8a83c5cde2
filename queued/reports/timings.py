"""Defines the reports of how many tasks have run, and how long they took."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

# The buckets' upper bounds, in seconds. One more bucket takes all that is longer.
BOUNDS = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0),
)
BUCKETS = len(BOUNDS) + 1


@dataclass(frozen=True)
class Histogram:
    """Counts durations in fixed buckets, which give percentiles, and holds their sum."""

    counts: Sequence[int]
    seconds: float

    @classmethod
    def of(cls, durations: Sequence[float]) -> "Histogram":
        ordered = sorted(durations)
        edges = [0, *(bisect_right(ordered, bound) for bound in BOUNDS), len(ordered)]
        return cls([high - low for low, high in pairwise(edges)], sum(ordered))

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float:
        return self.seconds / max(1, self.count)

    def percentile(self, percent: float) -> float | None:
        """Estimate a percentile as Prometheus does: evenly spread within its bucket."""
        left = self.count * percent / 100
        if not left:
            return None
        for (low, high), count in zip(pairwise((0, *BOUNDS)), self.counts, strict=False):
            if left <= count:
                return low + (high - low) * left / count
            left -= count
        return BOUNDS[-1]


@dataclass(frozen=True)
class ServiceTimings:
    """Says how long one service's tasks ran and waited, and how many of their runs failed."""

    model: str
    failed: int
    run: Histogram
    # From when a task was due until its first start.
    wait: Histogram

    @property
    def failure_rate(self) -> float:
        return self.failed / max(1, self.run.count)


@dataclass(frozen=True)
class Activity:
    """Sums the outcomes of one stretch of time. Times are totals, in seconds."""

    at: datetime
    completed: int
    failed: int
    duration: float
    # How long tasks waited for their first start, over a sample of `waits` tasks.
    waited: float
    waits: int
    final_errors: int = 0
