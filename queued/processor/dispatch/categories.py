"""The ranges of category names in which this processor may start tasks now."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import islice

from queued.model.patterns import END, Span, after, matches, open_spans
from queued.model.rules import Rules
from queued.store.coordination import lanes
from queued.store.session import Session


class CategoryFilter:
    def __init__(self, filters: Sequence[str]) -> None:
        self.spans: list[Span] = []
        # When the next closed window opens.
        self.opens_at: float | None = None
        self._filters = filters
        self._highs: list[str] = []
        self._basis: object = None

    def refresh(self, rules: Rules, paused_prefixes: list[str], now: float) -> bool:
        """True if the ranges have changed."""
        # Windows open and close on the minute.
        basis = (rules, paused_prefixes, now // 60)
        if basis == self._basis:
            return False
        self._basis, before = basis, self.spans
        openings = set()

        def is_open(name: str) -> bool:
            if self._filters and not any(matches(each, name) for each in self._filters):
                return False
            openings.add(opening := rules.category(name).opens_at(now))
            return opening <= now and not any(matches(each, name) for each in paused_prefixes)

        self.spans = open_spans([*self._filters, *paused_prefixes, *rules.categories], is_open)
        self._highs = [high for _, high in self.spans]
        self.opens_at = min((opening for opening in openings if opening > now), default=None)
        return self.spans != before

    @property
    def end(self) -> str:
        return self._highs[-1] if self._highs else ""

    def first_open(self, name: str) -> str:
        """The name itself if it is open, else the next one that is, else END."""
        index = bisect_right(self._highs, name)
        return max(name, self.spans[index][0]) if index < len(self.spans) else END

    def admits(self, name: str) -> bool:
        return self.first_open(name) == name


_QUERIES_PER_CALL = 6
_REMEMBERED = 2000
# So many are wanted at once only if each has a task or two.
_MANY = 200


class CategoryCursor:
    """Goes round once after each `wake`, from wherever it stands, and then rests."""

    def __init__(self) -> None:
        self._cursor = ""
        # Where each remaining stretch of the round ends.
        self._ends = [END]
        self._known: dict[str, None] = {}
        self._has_met_deep = False

    @property
    def resting(self) -> bool:
        return not (self._ends or self._known)

    def remember(self, name: str) -> None:
        """It has more work, which takes no round to find: behind dead rows, a round is slow."""
        if len(self._known) < _REMEMBERED:
            self._known[name] = None
        else:
            self.wake()

    def wake(self) -> None:
        self._ends = [END, self._cursor] if self._cursor else [END]

    def rewind(self, name: str) -> None:
        """Give a category that was found, but not served, the first turn."""
        self._cursor = name
        self.wake()

    def next(
        self,
        session: Session,
        gate: CategoryFilter,
        count: int,
        is_busy: Callable[[str], bool],
        spare: int,
    ) -> list[str]:
        """Up to `count` categories. `spare` is a guess at how many busy ones are in the way."""
        found = self._search(session, gate, count, is_busy, spare)
        for name in found:
            self._known.pop(name, None)
        for name in [] if self._ends else list(islice(self._known, count - len(found))):
            del self._known[name]
            found.append(name)
        return found

    def _search(
        self,
        session: Session,
        gate: CategoryFilter,
        count: int,
        is_busy: Callable[[str], bool],
        spare: int,
    ) -> list[str]:
        found: list[str] = []
        for _ in range(_QUERIES_PER_CALL):
            if not self._ends or len(found) >= count:
                break
            low, high = gate.first_open(self._cursor), min(self._ends[0], gate.end)
            asked = count - len(found) + spare + 1
            skipping = count < _MANY or self._has_met_deep
            names = []
            if low < high:
                names = lanes.ready_categories(session, low, high, asked, skipping=skipping)
            distinct = dict.fromkeys(names)
            self._has_met_deep = not skipping and len(distinct) * 2 < len(names)
            for name in distinct:
                if not is_busy(name) and gate.admits(name):
                    if len(found) == count:
                        return found
                    found.append(name)
                self._cursor = after(name)
            if len(names) < asked:
                self._cursor = ""
                del self._ends[0]
            spare = spare * 4 + 4
        return found
