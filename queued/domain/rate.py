"""Decides when a rate limit allows a task to start."""

from functools import cache
from typing import NamedTuple

from queued.errors import InvalidInput
from queued.parsing.times import AmbiguousDuration, parse_duration

# Recent starts, oldest first, as (instant, how many).
StartLog = list[tuple[float, int]]

# A task starts a moment after it is claimed, so its start is recorded that much later.
_START_LAG = 0.02
_MAX_ENTRIES = 100


class Rate(NamedTuple):
    """Allows at most `starts_allowed` starts in any sliding window of `period` seconds."""

    starts_allowed: int
    period: float

    def recent(self, starts: StartLog, now: float) -> StartLog:
        return [(at, count) for at, count in starts if at > now - self.period]

    def allowance(self, starts: StartLog, now: float) -> int:
        return max(0, self.starts_allowed - sum(count for _, count in self.recent(starts, now)))

    def next_start(self, starts: StartLog, now: float) -> float:
        return now if self.allowance(starts, now) else self.recent(starts, now)[0][0] + self.period

    def record(self, starts: StartLog, now: float, count: int) -> StartLog:
        """Return the log with `count` more starts.

        Starts that are close together share an entry, which keeps the log short. It is dated by the
        later one, so the limit is never exceeded.
        """
        recent = self.recent(starts, now)
        at = now + _START_LAG
        grain = self.period / _MAX_ENTRIES
        if recent and recent[-1][0] // grain >= at // grain:
            last_at, last_count = recent.pop()
            at = max(at, last_at)
            count = count + last_count
        return [*recent, (at, count)]

    def refund(self, starts: StartLog, claimed_at: float, count: int) -> StartLog:
        """Return the log without `count` starts that were claimed then, and never happened.

        They are in the first entry after their claim, or in a later one. Taking them from an
        earlier entry than their own only keeps the limit closed a little longer.
        """
        kept = []
        for at, recorded in starts:
            taken = min(count, recorded) if at >= claimed_at else 0
            count -= taken
            if recorded > taken:
                kept.append((at, recorded - taken))
        return kept


@cache
def parse_rate(text: str) -> Rate:
    count, _, period = (part.strip() for part in text.partition("/"))
    try:
        rate = Rate(int(count), parse_duration(period if period[:1].isdigit() else f"1 {period}"))
    except AmbiguousDuration as error:
        raise InvalidInput(f'"{text}" is not a rate: its period {error}') from None
    except ValueError:
        rate = Rate(0, 0)
    if not period or rate.starts_allowed < 1 or not rate.period:
        raise InvalidInput(f'"{text}" is not a rate; write one like "5/s", "100/h" or "20/10m"')
    return rate
