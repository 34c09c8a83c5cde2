"""Describes an entry of `[limits]`, and decides what each of its allowances admits."""

from collections.abc import Iterable
from math import ceil, inf
from typing import NamedTuple

from queued.domain.clock import is_future
from queued.domain.rate import Rate, StartLog, parse_rate
from queued.domain.waiting import CLOSED_LIMIT, RATE_LIMIT, RUNNING_LIMIT, Block
from queued.parsing.patterns import family_prefix

# An allowance opens this much after the task that closed it is due, so that none overtakes that.
CLOSURE_MARGIN = 0.002
# How long room is kept for a category at the front of a line. Another host may have to come.
PROMISE_SECONDS = 0.2
_MOST_PROMISED, _MOST_PROMISED_FOR_CHUNKS = 100, 2000
# A full allowance is looked at this often, because a takeover frees permits outside any cycle.
_FULL_RECHECK = 2.0
# Stands between the limit and the owner in the name of an allowance, and between permits.
SEPARATOR = "\x1f"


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


class LimitValues(NamedTuple):
    """Holds what was set at run time for a limit, or for one of its allowances."""

    rate: str | None = None
    running: int | None = None
    counts_running: bool | None = None


class Limit(NamedTuple):
    """Limits the starts in a period, the tasks at once, or both, for each of its allowances."""

    name: str
    rate: Rate | None = None
    running: int | None = None
    # "category" or "family" if each has an allowance of its own. Otherwise there is only one.
    per: str | None = None
    # The rate as the configuration spells it.
    rate_text: str = ""
    # Its lanes get permits, because it or one of its allowances has had `running`.
    counts_running: bool = False
    # One start may take tasks from so many categories.
    largest_chunk: int = 1

    def with_values(self, values: "LimitValues | None") -> "Limit":
        """Return it as it is with the values that were set at run time."""
        if values is None:
            return self
        return self._replace(
            rate=parse_rate(values.rate) if values.rate else self.rate,
            rate_text=values.rate or self.rate_text,
            running=values.running or self.running,
            counts_running=self.counts_running or bool(values.counts_running),
        )

    def allowance(self, category: str) -> str:
        """Name the allowance that a category uses."""
        if not self.per:
            return self.name
        owner = (family_prefix(category) or category) if self.per == "family" else category
        return f"{self.name}{SEPARATOR}{owner}"

    def idle_at(self, usage: Usage) -> float:
        """Return when a usage stops making any difference, so that it can be deleted."""
        last_counts = usage.starts[-1][0] + self.rate.period if self.rate and usage.starts else 0
        return max(last_counts, usage.closed_until)


def limit_name(allowance: str) -> str:
    return allowance.partition(SEPARATOR)[0]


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
        self.promised: dict[str, None] = {}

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
        starts = 0 if is_closed else int(max(0, min(self.starts, self.permits, _MOST_PROMISED)))
        return min(starts * self.limit.largest_chunk, _MOST_PROMISED_FOR_CHUNKS)

    def promise(self, categories: Iterable[str]) -> None:
        self.promised = dict.fromkeys(categories)

    def admits(self, category: str, is_trial: bool, needs_permit: bool) -> bool:
        """Tell whether a task may start. Only a trial counts towards the rate."""
        # Any of those with a promise may have a start, since several may share it in a chunk.
        has_promise = category in self.promised
        kept = 0 if has_promise else ceil(len(self.promised) / self.limit.largest_chunk)
        return not (
            self.usage.closed_until > self.now
            or (is_trial and self.starts - kept < 1)
            or (needs_permit and self.permits - kept < 1)
        )

    def take(self, categories: Iterable[str], is_trial: bool, needs_permit: bool) -> None:
        """Count a start that it has admitted."""
        self.started += is_trial
        self.starts -= is_trial
        self.permits -= needs_permit
        for name in categories if self.promised else ():
            self.promised.pop(name, None)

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
        per, owner = self.limit.per, self.name.partition(SEPARATOR)[2]
        star = "*" if per == "family" and owner.endswith(":") else ""
        return f' for the {per} "{owner}{star}"' if per else ""
