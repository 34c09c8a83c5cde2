"""Remembers which categories wait for each allowance, and when that may have room again."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from math import inf

from queued.domain.limit import Limit

# When more categories than this wait, the search reads them again only at this rate.
# Without that, the benchmarks `throttled` and `tenants-waiting` use 29% and 55% of a core.
_MANY_WAITERS = 100
_READS_PER_SECOND = 100
# While an allowance has room, the number of its waiters that are tried grows by this factor.
_GROWTH = 4
_MOST_RECHECKED = 10_000


@dataclass(slots=True)
class _WaitingList:
    """Holds the categories that wait for one allowance, the longest waiting first."""

    limit: str
    # When each was last refused.
    categories: dict[str, float] = field(default_factory=dict)
    # Infinite while it waits for a running task to end.
    opens_at: float = 0.0
    # How many of them to try next.
    to_try: int = _GROWTH


class Waiters:
    """Keeps a line for each allowance that has refused a start. No call costs a pass over all."""

    def __init__(self) -> None:
        # The allowances that have no permit left, with their limits.
        self.full: dict[str, Limit] = {}
        self._lines: dict[str, _WaitingList] = {}
        self._allowance_of: dict[str, str] = {}
        # A heap of opening times. An entry that differs from its line's is out of date.
        self._openings: list[tuple[float, str]] = []
        self._open: OrderedDict[str, _WaitingList] = OrderedDict()
        self._closed: set[str] = set()
        # Categories, waiting or not, in which another task may have come first.
        self._to_recheck: OrderedDict[str, None] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __contains__(self, allowance: str) -> bool:
        return allowance in self._lines

    @property
    def are_many(self) -> bool:
        """Tell whether the search is slow among them, and passes those that were just refused."""
        return len(self._allowance_of) > _MANY_WAITERS

    @property
    def all_wait_for_closures(self) -> bool:
        return len(self._closed) == len(self._lines)

    @property
    def next_at(self) -> float | None:
        """Return when time alone gives an allowance room, or 0 if one may have room already."""
        if self._open or self._to_recheck:
            return 0
        while self._openings:
            opens_at, allowance = self._openings[0]
            if self.opens_at(allowance) == opens_at:
                return opens_at
            heapq.heappop(self._openings)
        return None

    def opens_at(self, allowance: str) -> float:
        line = self._lines.get(allowance)
        return line.opens_at if line else 0

    def due(self, now: float, count: int) -> list[str]:
        """Return the first waiters of the allowances that may have room, which take turns.

        The categories to recheck fill the rest of the count, and always get one place.
        """
        while self._openings and self._openings[0][0] <= now:
            opens_at, allowance = heapq.heappop(self._openings)
            if self.opens_at(allowance) == opens_at:
                self.open(allowance)
        chosen = list(islice(self._open.items(), count))
        names: list[str] = []
        for allowance, line in chosen:
            names += islice(line.categories, min(line.to_try, count // len(chosen)))
            line.to_try = min(line.to_try * _GROWTH, count)
            self._open.move_to_end(allowance)
        if self._to_recheck and count:
            room = min(len(self._to_recheck), max(1, count - len(names)))
            names += [self._to_recheck.popitem(last=False)[0] for _ in range(room)]
        return names

    def was_just_refused(self, category: str, now: float) -> bool:
        """Tell whether the search should pass a category, as one of very many that wait.

        It is still read now and then, because SQL may have made another task its first.
        """
        count = len(self._allowance_of)
        if count <= _MANY_WAITERS or (allowance := self._allowance_of.get(category)) is None:
            return False
        return now < self._lines[allowance].categories[category] + count / _READS_PER_SECOND

    def note_new_task(self, category: str, limit: str | None) -> None:
        """Have a category read again if it has a new task that may go before the one that waits."""
        if allowance := self._allowance_of.get(category):
            line = self._lines[allowance]
            if line.limit != limit:
                line.categories[category] = -inf

    def recheck(self, categories: Iterable[str]) -> None:
        """Have categories read again at once. One that waits keeps its place in its line."""
        for category in categories:
            self.note_new_task(category, None)
            if len(self._to_recheck) < _MOST_RECHECKED:
                self._to_recheck[category] = None

    def add(self, category: str, allowance: str, limit: str, now: float) -> None:
        """Put a category at the end of a line, unless it is in that line already."""
        if self._allowance_of.get(category) != allowance:
            self.remove(category)
            self._allowance_of[category] = allowance
        if allowance not in self._lines:
            self._lines[allowance] = self._open[allowance] = _WaitingList(limit)
        self._lines[allowance].categories[category] = now

    def remove(self, category: str) -> None:
        if (allowance := self._allowance_of.pop(category, None)) is None:
            return
        line = self._lines[allowance]
        del line.categories[category]
        if not line.categories:
            self._forget_state(allowance)
            del self._lines[allowance]

    def open(self, allowance: str, room: int = _GROWTH) -> None:
        """Note that an allowance may have room, probably for so many tasks."""
        line = self._lines.get(allowance)
        if line and allowance not in self._open:
            self._forget_state(allowance)
            self._open[allowance] = line
            line.opens_at = 0
            line.to_try = room

    def open_all(self) -> None:
        for allowance in self._lines:
            self.open(allowance)

    def shut(self, allowance: str, until: float, *, by_snooze: bool = False) -> None:
        """Note that an allowance has no room until then."""
        line = self._lines[allowance]
        self._forget_state(allowance)
        if until != line.opens_at:
            heapq.heappush(self._openings, (until, allowance))
        line.opens_at = until
        if by_snooze:
            self._closed.add(allowance)

    def note_full(self, allowance: str, limit: Limit) -> None:
        """Note that an allowance has no room until a running task ends."""
        self._forget_state(allowance)
        self._lines[allowance].opens_at = inf
        self.full[allowance] = limit

    def _forget_state(self, allowance: str) -> None:
        self._open.pop(allowance, None)
        self.full.pop(allowance, None)
        self._closed.discard(allowance)
