"""Rate limits, and the line of categories that wait for each."""

from collections.abc import Iterable
from itertools import islice

from queued.model.rate import StartLog
from queued.model.rules import Rules
from queued.store.coordination import rate_limits
from queued.store.session import Session

# The categories in a long line are read again only this fast, or every search would read them all.
_LONG_LINE = 100
_LOOKS_PER_SECOND = 500


class RateLimiter:
    def __init__(self) -> None:
        # For each limit, who waits, and when each was last refused.
        self._lines: dict[str, dict[str, float]] = {}
        self._rules: Rules | None = None
        self._reopens: dict[str, float] = {}
        # For the turn that is under way.
        self._starts: dict[str, StartLog] = {}
        self._allowed: dict[str, int] = {}
        self._used: dict[str, int] = {}
        self._served: set[str] = set()
        self._refused: dict[str, str] = {}

    @property
    def next_at(self) -> float | None:
        """When a waiting category may start a task. None if none waits."""
        waits = (self._reopens.get(limit, 0) for limit, line in self._lines.items() if line)
        return min(waits, default=None)

    def due(self, now: float, count: int) -> list[str]:
        """The categories that have waited longest for a limit that has room again."""
        lines = (line for limit, line in self._lines.items() if self._reopens.get(limit, 0) <= now)
        return list(islice((name for line in lines for name in line), count))

    def was_just_refused(self, category: str, now: float) -> bool:
        for line in self._lines.values():
            if category in line and len(line) > _LONG_LINE:
                return now < line[category] + len(line) / _LOOKS_PER_SECOND
        return False

    def open(self, session: Session, rules: Rules, now: float, wanted: Iterable[str]) -> None:
        if rules is not self._rules:  # A reload may have raised a rate, or removed a limit.
            self._rules, self._reopens = rules, {}
        self._starts, self._allowed, self._used = {}, {}, {}
        self._served, self._refused = set(), {}
        for limit in sorted(wanted):
            self._allowed[limit] = self._used[limit] = 0
            if self._reopens.get(limit, 0) <= now:
                self._starts[limit] = rate_limits.lock(session, limit)
                self._allowed[limit] = rules.rate(limit).allowance(self._starts[limit], now)

    def take(self, limit: str, category: str) -> bool:
        if limit not in self._allowed:
            return True
        if self._used[limit] >= self._allowed[limit]:
            self._refused[category] = limit
            return False
        self._used[limit] += 1
        self._served.add(category)
        return True

    def close(self, session: Session, rules: Rules, now: float, seen: Iterable[str]) -> None:
        """Book the starts. Of the categories `seen`, those that got none keep their place."""
        for limit, starts in self._starts.items():
            rate = rules.rate(limit)
            if used := self._used[limit]:
                # Read again: waiting for the lock, or for rows, may have taken a while.
                starts = rate.record(starts, session.now(), used)
                rate_limits.write(session, limit, starts)
            self._reopens[limit] = rate.next_start(starts, now)
        for limit, line in self._lines.items():
            for name in seen if line else ():
                if name in self._served or self._refused.get(name) != limit:
                    line.pop(name, None)
        for name in sorted(self._refused, key=self._served.__contains__):
            self._lines.setdefault(self._refused[name], {})[name] = now
