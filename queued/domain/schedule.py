"""Describes a schedule, and computes its ticks."""

from datetime import datetime
from itertools import islice
from typing import NamedTuple
from zoneinfo import ZoneInfo

from queued.errors import InvalidInput
from queued.parsing.cron import meaning, ticks

# If the clock steps back by no more than this, a schedule waits, so that no tick repeats.
CLOCK_STEP = 3 * 3600.0


class Timing(NamedTuple):
    """Holds a cron line and its zone."""

    cron: str
    timezone: str

    def next_tick(self, after: float) -> float:
        """Return the first tick after an instant. Raises InvalidInput if there is none."""
        found = self._ticks(after, 1)
        if not found:
            raise InvalidInput(f'"{self.cron}" in {self.timezone} gives no tick on this host')
        return found[0].timestamp()

    def corrected(self, next_at: float, now: float) -> float:
        """Return a stored next tick or, if only a fast clock can have given it, the true one."""
        latest = self._ticks(now + CLOCK_STEP, 1) if next_at > now + CLOCK_STEP else []
        return self.next_tick(now) if latest and next_at > latest[0].timestamp() else next_at

    def upcoming(self, next_at: float | None, now: float, count: int) -> list[datetime]:
        """List `count` ticks, from the stored `next_at` if there is one. Missed ticks are one."""
        later = self._ticks(max(now, next_at or now), count)
        if next_at is None or not later:
            return later
        return [datetime.fromtimestamp(next_at, ZoneInfo(self.timezone)), *later][:count]

    def has_same_ticks(self, other: "Timing") -> bool:
        """Tell whether two are the same, however their lines are spelt."""
        if self == other:
            return True
        try:
            return self.timezone == other.timezone and meaning(self.cron) == meaning(other.cron)
        except InvalidInput:
            return False

    def _ticks(self, after: float, count: int) -> list[datetime]:
        try:
            return list(islice(ticks(self.cron, self.timezone, after), count))
        except (KeyError, ValueError, OSError, InvalidInput):
            # The host that stored it may know a zone that this one does not.
            return []


class NewSchedule(NamedTuple):
    """Holds a checked schedule, from `Queue.schedule` or the file. The payload is JSON text."""

    name: str
    cron: str
    timezone: str
    model: str
    payload: str
    run_category: str
