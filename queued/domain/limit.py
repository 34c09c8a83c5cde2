"""Describes an entry of `[limits]`, and decides what each of its allowances admits."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from queued.domain.clock import is_future
from queued.domain.rate import Rate, StartLog
from queued.domain.waiting import CLOSED_LIMIT, RATE_LIMIT, RUNNING_LIMIT, Block
from queued.parsing.patterns import family_prefix

# An allowance opens this much after the task that closed it is due, so that none overtakes that.
CLOSURE_MARGIN = 0.002
# How long room is kept for a category at the front of a line. Another host may have to come.
PROMISE_SECONDS = 0.2
_MOST_PROMISED = 100
# A full allowance is looked at this often, because a takeover frees permits outside any cycle.
_FULL_RECHECK = 2.0
# Stands between the limit and the owner in the name of an allowance.
_SEPARATOR = "\x1f"


class Usage(NamedTuple):
    """Holds what is stored about an allowance. An idle one needs nothing stored."""

    starts: StartLog
    # `Snooze(limit=True)` has closed it until then.
    closed_until: float = 0.0
    written_at: float = 0.0
    has_waiters: bool = False

    def corrected(self, now: float) -> "Usage":
        """Move the times back if they were written while the clock was fast, by as much."""
        if not is_future(self.written_at, now):
            return self
        error = self.written_at - now
        starts = [(at - error, count) for at, count in self.starts]
        return Usage(starts, max(0, self.closed_until - error), now, self.has_waiters)


IDLE = Usage([])


class Limit(NamedTuple):
    """Limits the starts in a period, the tasks at once, or both, for each of its allowances."""

    name: str
    rate: Rate | None = None
    running: int | None = None
    # "category" or "family" if each has an allowance of its own. Otherwise there is only one.
    per: str | None = None
    # The rate as the configuration spells it.
    rate_text: str = ""

    def allowance(self, category: str) -> str:
        """Name the allowance that a category uses."""
        if not self.per:
            return self.name
        owner = (family_prefix(category) or category) if self.per == "family" else category
        return f"{self.name}{_SEPARATOR}{owner}"

    def idle_at(self, usage: Usage) -> float:
        """Return when a usage stops making any difference, so that it can be deleted."""
        last_counts = usage.starts[-1][0] + self.rate.period if self.rate and usage.starts else 0
        return max(last_counts, usage.closed_until)


def limit_name(allowance: str) -> str:
    return allowance.partition(_SEPARATOR)[0]


class Allowance:
    """Gives out the room that one allowance has in one cycle.

    The categories that it refuses form a *line*, and new room is promised to the first of them. So
    a busy category cannot take all of it, on this host or another.
    """

    __slots__ = (
        "has_line",
        "limit",
        "name",
        "now",
        "permits",
        "promised",
        "started",
        "starts",
        "usage",
    )

    def __init__(self, name: str, limit: Limit, has_line: bool) -> None:
        self.name = name
        self.limit = limit
        # False if it belongs to a category with one lane, which has nobody to compete with.
        self.has_line = has_line
        self.usage = IDLE
        self.now = 0.0
        # What is left of the rate and of `running`, and how many trials this cycle has started.
        self.starts: float = inf
        self.permits: float = inf
        self.started = 0
        self.promised: list[str] = []

    def open(self, usage: Usage, running: int, now: float) -> None:
        """Work out the room, from what has started before and how many tasks are running."""
        self.usage = usage
        self.now = now
        if self.limit.rate:
            self.starts = self.limit.rate.allowance(usage.starts, now)
        if self.limit.running and self.has_line:
            self.permits = self.limit.running - running

    @property
    def room(self) -> int:
        """Return to how many categories of its line it can promise a start."""
        is_closed = self.usage.closed_until > self.now
        return 0 if is_closed else int(max(0, min(self.starts, self.permits, _MOST_PROMISED)))

    def promise(self, categories: Iterable[str]) -> None:
        self.promised = list(categories)

    def admits(self, category: str, is_trial: bool, needs_permit: bool) -> bool:
        """Tell whether a task may start. Only a trial counts towards the rate."""
        kept = len(self.promised) - (category in self.promised)
        return not (
            self.usage.closed_until > self.now
            or (is_trial and self.starts - kept < 1)
            or (needs_permit and self.permits - kept < 1)
        )

    def take(self, category: str, is_trial: bool, needs_permit: bool) -> bool:
        """Count a start, or return False if it admits none."""
        if not self.admits(category, is_trial, needs_permit):
            return False
        self.started += is_trial
        self.starts -= is_trial
        self.permits -= needs_permit
        if category in self.promised:
            self.promised.remove(category)
        return True

    def block(self, task_id: int) -> Block:
        """Say why it admits no more. Call it once this cycle's starts are in `usage`."""
        limit, whose = self.limit, self._owner()
        line = self.name if self.has_line else None
        if self.usage.closed_until > self.now:
            message = f'the limit "{limit.name}"{whose} was closed by a snooze, and opens at'
            return Block(CLOSED_LIMIT, message, task_id, self._next_start(), line)
        if limit.rate and (self.starts <= len(self.promised) or not limit.running):
            what = f'the rate limit "{limit.name}" ({limit.rate_text}){whose}'
            message = f"{what} allows the next start at"
            return Block(RATE_LIMIT, message, task_id, self._next_start(), line)
        what = f'the limit "{limit.name}" ({limit.running or 0:,} at once){whose}'
        message = f"{what} is full, and opens when a running task ends"
        return Block(RUNNING_LIMIT, message, task_id, None, line)

    def opens_at(self) -> float:
        """Return when its line must be looked at again, if no task under it ends before."""
        if self.promised:
            return self.now + PROMISE_SECONDS
        next_start = self._next_start()
        is_full = next_start <= self.now and self.permits < 1
        return self.now + _FULL_RECHECK if is_full else next_start

    def _next_start(self) -> float:
        rate = self.limit.rate
        by_rate = rate.next_start(self.usage.starts, self.now) if rate else self.now
        return max(by_rate, self.usage.closed_until)

    def _owner(self) -> str:
        per, owner = self.limit.per, self.name.partition(_SEPARATOR)[2]
        star = "*" if per == "family" and owner.endswith(":") else ""
        return f' for the {per} "{owner}{star}"' if per else ""
