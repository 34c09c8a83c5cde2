"""The ranges of category names in which this processor may start tasks now."""

from bisect import bisect_right
from collections.abc import Sequence

from queued.model.patterns import END, Span, matches, open_spans
from queued.model.rules import Rules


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
