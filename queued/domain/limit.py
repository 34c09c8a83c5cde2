"""Describes an entry of `[limits]`, and the allowances into which it is divided."""

from math import inf
from typing import NamedTuple

from queued.domain.rate import Rate, StartLog
from queued.parsing.patterns import family_prefix

# Stands between the limit and the owner in the name of an allowance.
_SEPARATOR = "\x1f"


class Usage(NamedTuple):
    """Holds what is stored about an allowance. An idle one needs nothing stored."""

    starts: StartLog
    # `Snooze(limit=True)` has closed it until then.
    closed_until: float = 0.0


IDLE = Usage([])


class Limit(NamedTuple):
    """Limits the starts in a period, the tasks at once, or both, for each of its allowances."""

    name: str
    rate: Rate | None = None
    running: int | None = None
    # "category" or "family" if each has an allowance of its own. Otherwise there is only one.
    per: str | None = None

    def owner(self, category: str) -> str:
        """Return the category or the family's prefix whose allowance it uses, or else ""."""
        if self.per == "family":
            return family_prefix(category) or category
        return category if self.per else ""

    def allowance(self, category: str) -> str:
        """Name the allowance that a category uses."""
        return f"{self.name}{_SEPARATOR}{self.owner(category)}" if self.per else self.name

    def starts_left(self, usage: Usage, now: float) -> float:
        return self.rate.allowance(usage.starts, now) if self.rate else inf

    def next_start(self, usage: Usage, now: float) -> float:
        """Return when an allowance is open, and its rate allows a start."""
        by_rate = self.rate.next_start(usage.starts, now) if self.rate else now
        return max(by_rate, usage.closed_until)

    def idle_at(self, usage: Usage) -> float:
        """Return when a usage stops making any difference, so that it can be deleted."""
        last_counts = usage.starts[-1][0] + self.rate.period if self.rate and usage.starts else 0
        return max(last_counts, usage.closed_until)
