"""Works out in which categories a processor may start tasks, as ranges of names."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from queued.domain.rules import Rules
from queued.parsing.patterns import END, Span, matches, open_spans


@dataclass(frozen=True)
class NameRanges:
    """Holds ranges of names, in order. Names sort bytewise, so one seek passes a gap."""

    spans: list[Span]

    @cached_property
    def _highs(self) -> list[str]:
        return [high for _, high in self.spans]

    @cached_property
    def _is_everything(self) -> bool:
        return self.spans == [("", END)]

    @property
    def end(self) -> str:
        """Return the name that follows the last range."""
        return self.spans[-1][1] if self.spans else ""

    def first_from(self, name: str) -> str:
        """Return the name itself if it is in a range, else the next one that is, else END."""
        index = bisect_right(self._highs, name)
        return max(name, self.spans[index][0]) if index < len(self.spans) else END

    def among(self, names: Iterable[str]) -> Iterable[str]:
        """Return those of the names that are in a range."""
        return names if self._is_everything else filter(self.__contains__, names)

    def __contains__(self, name: str) -> bool:
        return self._is_everything or self.first_from(name) == name


class CategoryFilter:
    """Leaves out what `--category` excludes, paused prefixes, and closed windows."""

    def __init__(self) -> None:
        self.open = NameRanges([])
        # The same names by rank, the highest first.
        self.by_rank: dict[int, NameRanges] = {}
        # When the next closed window opens.
        self.opens_at: float | None = None
        self._basis: object = None

    def refresh(
        self, served: Sequence[str], rules: Rules, paused_prefixes: list[str], now: float
    ) -> bool:
        """Work the ranges out again if need be, and tell whether they have changed."""
        basis = (rules, paused_prefixes, now // 60)  # Windows open and close on the minute.
        if basis == self._basis:
            return False
        self._basis = basis
        patterns = [*served, *paused_prefixes, *rules.categories]
        openings = set()

        def is_open(name: str) -> bool:
            if served and not any(matches(pattern, name) for pattern in served):
                return False
            opening = rules.category(name).opens_at(now)
            openings.add(opening)
            return opening <= now and not any(matches(each, name) for each in paused_prefixes)

        def is_open_at(rank: int, name: str) -> bool:
            return name in self.open and rules.category(name).rank == rank

        before = self.by_rank
        self.open = NameRanges(open_spans(patterns, is_open))
        self.by_rank = {
            rank: NameRanges(open_spans(patterns, partial(is_open_at, rank)))
            for rank in rules.ranks
        }
        self.opens_at = min((opening for opening in openings if opening > now), default=None)
        return self.by_rank != before
