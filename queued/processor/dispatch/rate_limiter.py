"""Applies the rate limits, and remembers which categories wait for each."""

from collections.abc import Iterable
from itertools import islice

from queued.model.rate import StartLog
from queued.model.rules import Rules
from queued.store.coordination import rate_limits
from queued.store.transaction import Transaction

# When more categories than this wait for a limit, the search reads them again only at this rate.
_MANY_WAITERS = 100
_READS_PER_SECOND = 100


class Allowances:
    """Counts the starts that one cycle makes under each limit, up to what the limit allows."""

    def __init__(self, allowed: dict[str, int], logs: dict[str, StartLog]) -> None:
        # The recent starts of the limits whose rows this cycle has locked.
        self.logs = logs
        self.used = dict.fromkeys(allowed, 0)
        # The categories that got a start, and the limit that refused one to each of the others.
        self.served: set[str] = set()
        self.refused: dict[str, str] = {}
        self._allowed = allowed

    def take(self, limit: str, category: str) -> bool:
        """Use up one start, or return False if the limit allows no more."""
        if limit not in self._allowed:
            return True
        if self.used[limit] >= self._allowed[limit]:
            self.refused[category] = limit
            return False
        self.used[limit] += 1
        self.served.add(category)
        return True


class RateLimiter:
    """Gives out the starts that each limit allows, first to those that have waited longest."""

    def __init__(self) -> None:
        # For each limit, the categories that wait for it, and when each was last refused.
        self._waiters: dict[str, dict[str, float]] = {}
        self._reopens: dict[str, float] = {}
        self._rules: Rules | None = None

    @property
    def next_at(self) -> float | None:
        """Return when a waiting category may start a task, or None if none waits."""
        awaited = (limit for limit, waiters in self._waiters.items() if waiters)
        return min((self._reopens.get(limit, 0) for limit in awaited), default=None)

    def due(self, rules: Rules, now: float, count: int) -> list[str]:
        """Return the categories that have waited longest for a limit that has room again."""
        if rules is not self._rules:  # A reload may have raised a rate, or removed a limit.
            self._rules = rules
            self._reopens = {}
        reopened = (limit for limit in self._waiters if self._reopens.get(limit, 0) <= now)
        return list(islice((name for limit in reopened for name in self._waiters[limit]), count))

    def was_just_refused(self, category: str, now: float) -> bool:
        """Tell whether the search should pass a category, as one of very many that wait."""
        for waiters in self._waiters.values():
            if category in waiters and len(waiters) > _MANY_WAITERS:
                return now < waiters[category] + len(waiters) / _READS_PER_SECOND
        return False

    def lock(self, transaction: Transaction, limits: Iterable[str]) -> Allowances:
        """Lock those of the limits that may have room, and return what each allows now."""
        allowed = dict.fromkeys(sorted(limits), 0)
        logs = {}
        for limit in allowed:
            if self._reopens.get(limit, 0) <= transaction.now:
                logs[limit] = rate_limits.lock(transaction.session, limit)
                allowed[limit] = transaction.rules.rate(limit).allowance(
                    logs[limit], transaction.now
                )
        return Allowances(allowed, logs)

    def settle(self, transaction: Transaction, allowances: Allowances, seen: Iterable[str]) -> None:
        """Store the starts. Of the categories `seen`, those that got none keep their place."""
        session = transaction.session
        for limit, log in allowances.logs.items():
            rate = transaction.rules.rate(limit)
            if allowances.used[limit]:
                # The clock is read again: the wait for a lock may have taken a while.
                log = rate.record(log, session.now(), allowances.used[limit])
                rate_limits.write(session, limit, log)
            self._reopens[limit] = rate.next_start(log, transaction.now)
        for limit, waiters in self._waiters.items():
            for name in seen if waiters else ():
                if name in allowances.served or allowances.refused.get(name) != limit:
                    waiters.pop(name, None)
        for name in sorted(allowances.refused, key=allowances.served.__contains__):
            self._waiters.setdefault(allowances.refused[name], {})[name] = transaction.now
