"""Remembers the work that the database refuses, so that cycles pass it by until a retry works."""

from collections.abc import Callable
from itertools import islice
from math import inf
from time import monotonic
from typing import NamedTuple

from queued.domain.batch import Lane
from queued.reports.types import Problem
from queued.store.processors.problems import MOST_PUBLISHED

RETRY_INTERVAL = 2.0
# One round of retries ends after this long, so that many stalls do not slow the rest down.
_ROUND_SECONDS = 0.2


class Stall(NamedTuple):
    """Describes one piece of refused work."""

    problem: Problem
    # It tries the work again, and returns whether the stall is over.
    retry: Callable[[], bool]
    # The lane that stays busy, if the work is to store a start.
    lane: Lane | None = None


class Stalls:
    """Holds the stalls, each under the id of its task or the name of its schedule."""

    def __init__(self) -> None:
        self.categories: set[str] = set()
        self.task_ids: set[int] = set()
        self.schedules: set[str] = set()
        self.lanes: set[Lane] = set()
        # On the monotonic clock.
        self.retry_at = inf
        self._stalls: dict[int | str, Stall] = {}
        self._untried: list[int | str] = []

    def problems(self) -> list[Problem]:
        return [stall.problem for stall in islice(self._stalls.values(), MOST_PUBLISHED)]

    def problem_of(self, task_id: int) -> Problem | None:
        return self._stalls[task_id].problem if task_id in self._stalls else None

    def add(self, subject: int | str, stall: Stall) -> None:
        self._stalls[subject] = stall
        self._index(subject, stall)
        self.retry_at = min(self.retry_at, monotonic() + RETRY_INTERVAL)

    def retry_if_due(self) -> bool:
        """Try the stalled work again, in turn. Return whether any of it has gone through."""
        began = monotonic()
        if began < self.retry_at:
            return False
        count = len(self._stalls)
        self._untried = self._untried or list(reversed(self._stalls))
        try:
            while self._untried and monotonic() < began + _ROUND_SECONDS:
                subject = self._untried.pop()
                if self._stalls[subject].retry():
                    del self._stalls[subject]
        finally:
            self._reindex()
            # While stalls end, the rest probably will too.
            pause = 0 if len(self._stalls) < count else RETRY_INTERVAL
            self.retry_at = monotonic() + pause if self._stalls else inf
        return len(self._stalls) < count

    def _reindex(self) -> None:
        for index in self.categories, self.task_ids, self.schedules, self.lanes:
            index.clear()
        for subject, stall in self._stalls.items():
            self._index(subject, stall)

    def _index(self, subject: int | str, stall: Stall) -> None:
        if isinstance(subject, str):
            self.schedules.add(subject)
            return
        self.task_ids.add(subject)
        if stall.lane:
            self.lanes.add(stall.lane)
        elif stall.problem.run_category:
            self.categories.add(stall.problem.run_category)
