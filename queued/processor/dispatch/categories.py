"""Finds the categories that have ready tasks, so that each gets its turn."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence

from queued.model.patterns import END, Span, after, matches, open_spans
from queued.model.rules import Rules

# Returns up to so many categories with a ready task, in order, from one name up to another.
ReadNames = Callable[[str, str, int], list[str]]

_SMALLEST_PAGE = 16
_PAGES_PER_CALL = 6


class CategoryFilter:
    """Knows the ranges of names in which this processor may start tasks now.

    It leaves out what `--category` excludes, paused prefixes, and closed windows. Names sort
    bytewise, so the search passes any of those with one seek.
    """

    def __init__(self) -> None:
        # When the next closed window opens.
        self.opens_at: float | None = None
        self._spans: list[Span] = []
        self._highs: list[str] = []
        self._basis: object = None

    @property
    def end(self) -> str:
        """Return the name that follows the last open range."""
        return self._highs[-1] if self._highs else ""

    def refresh(
        self, served: Sequence[str], rules: Rules, paused_prefixes: list[str], now: float
    ) -> bool:
        """Work the ranges out again if need be, and tell whether they have changed."""
        basis = (rules, paused_prefixes, now // 60)  # Windows open and close on the minute.
        if basis == self._basis:
            return False
        self._basis = basis
        openings = set()

        def is_open(name: str) -> bool:
            if served and not any(matches(pattern, name) for pattern in served):
                return False
            opening = rules.category(name).opens_at(now)
            openings.add(opening)
            return opening <= now and not any(matches(each, name) for each in paused_prefixes)

        before = self._spans
        self._spans = open_spans([*served, *paused_prefixes, *rules.categories], is_open)
        self._highs = [high for _, high in self._spans]
        self.opens_at = min((opening for opening in openings if opening > now), default=None)
        return self._spans != before

    def first_open(self, name: str) -> str:
        """Return the name itself if it is open, else the next one that is, else END."""
        index = bisect_right(self._highs, name)
        return max(name, self._spans[index][0]) if index < len(self._spans) else END

    def admits(self, name: str) -> bool:
        return self.first_open(name) == name


class CategoryCursor:
    """Goes round the categories that have ready tasks, in order of name, a page at a time.

    It rests once it has made a whole round that began after the last `wake`.
    """

    def __init__(self, category_filter: CategoryFilter) -> None:
        self._filter = category_filter
        self._page: deque[str] = deque()
        # Where the next page begins. None between two rounds.
        self._position: str | None = None
        self._round_is_due = True

    @property
    def is_resting(self) -> bool:
        return not self._page and self._position is None and not self._round_is_due

    def wake(self) -> None:
        self._round_is_due = True

    def put_back(self, names: Sequence[str]) -> None:
        """Give the first turns to categories that were found, and not served."""
        self._page.extendleft(reversed(names))

    def take(self, read: ReadNames, count: int, skip: Callable[[str], bool]) -> list[str]:
        """Return the next categories, up to `count`, passing those for which `skip` is true."""
        found: dict[str, None] = {}
        size = max(count + 1, _SMALLEST_PAGE)
        for _ in range(_PAGES_PER_CALL):
            while self._page and len(found) < count:
                name = self._page.popleft()
                if not skip(name) and self._filter.admits(name):
                    found[name] = None
            if len(found) == count or self.is_resting:
                break
            self._read_page(read, size)
            size *= 2
        return list(found)

    def _read_page(self, read: ReadNames, size: int) -> None:
        if self._position is None:
            self._position = ""
            self._round_is_due = False
        low = self._filter.first_open(self._position)
        names = read(low, self._filter.end, size) if low < self._filter.end else []
        self._page.extend(names)
        self._position = after(names[-1]) if len(names) == size else None
