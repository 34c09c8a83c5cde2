"""Applies `[limits]` in a cycle, with a few statements for all of the allowances that it uses."""

from collections import Counter
from collections.abc import Iterable, Mapping
from math import inf

from queued.domain.batch import LaneResult
from queued.domain.limit import IDLE, Limit, Usage
from queued.domain.rules import Rules
from queued.processor.dispatch.allowances import Allowance, Allowances
from queued.processor.dispatch.candidates import Candidates
from queued.processor.dispatch.messages import CycleRequest
from queued.processor.dispatch.owned_lanes import OwnedLanes
from queued.processor.dispatch.waiters import Waiters
from queued.store.categories import permits, rate_limits
from queued.store.transaction import Transaction

# An allowance opens this much after the task that closed it is due, so that none overtakes that.
_CLOSURE_MARGIN = 0.002
# Idle allowances are deleted a page at a time, and after so many polls at the earliest.
_IDLE_PAGE = 2000
_POLLS_BETWEEN_DELETES = 5
# How often, and for how long, a scarce permit is left for processors that serve other categories.
_OFFER_INTERVAL = 2.0
_OFFER_SECONDS = 0.2


class RateLimiter:
    """Gives out what each allowance has room for, first to those that have waited longest.

    A cycle calls `begin`, `lock`, `settle` and `end`, in that order.
    """

    def __init__(self) -> None:
        self.waiters = Waiters()
        self._rules = Rules()
        # The permits that this cycle's results have given back, by allowance.
        self._freed: Counter[str] = Counter()
        self._latest = Allowances()
        self._delete_at = inf
        self._offer_at = 0.0
        self._is_offering = False

    def note_rollback(self) -> None:
        """Forget what the latest cycle has concluded from starts that may not have been stored."""
        for name in self._latest.by_name:
            self.waiters.open(name)

    def begin(self, transaction: Transaction, request: CycleRequest, owned: OwnedLanes) -> None:
        """Find out which allowances have room again for a reason other than time."""
        rules, waiters = transaction.rules, self.waiters
        if rules is not self._rules:  # A reload may have raised a limit, or removed it.
            self._rules = rules
            waiters.open_all()
            self._delete_at = 0
        elif request.skip_delay:
            waiters.open_all()
        owned.match_permits_to_rules(transaction)
        if owned.permits or self._freed:
            ended = ((rules.limit(owned.permits.get(lane)), lane[0]) for lane in owned.idle)
            self._freed = Counter(limit.allowance(name) for limit, name in ended if limit)
            for name in self._freed.keys() & waiters.full.keys():
                waiters.open(name, self._freed[name])
        if request.woken and waiters.full:
            taken = permits.count(transaction.session, waiters.full.values(), owned.idle)
            for name, limit in list(waiters.full.items()):
                if (room := (limit.running or 0) - taken[name]) > 0:
                    waiters.open(name, room)
        self._is_offering = bool(self._freed) and self._is_time_to_offer(request, transaction.now)

    def lock(
        self,
        transaction: Transaction,
        owned: OwnedLanes,
        ready: Candidates,
        results: Iterable[LaneResult],
    ) -> Allowances:
        """Lock and read the allowances of the candidates, and close those that results ask for."""
        allowances = self._latest = Allowances()
        rules, session, now = transaction.rules, transaction.session, transaction.now
        if not rules.has_limits:
            return allowances
        closures = _closures(rules, allowances, results, now)
        needed = self._collect(rules, allowances, ready, now) | closures.keys()
        to_read = [allowances.by_name[name] for name in needed]
        rate_limits.lock(session, {a.name: a.limit for a in to_read if not a.is_exclusive})
        usages = rate_limits.read(session, needed)
        taken = permits.count(session, {a.limit for a in to_read if a.needs_permits}, owned.idle)
        for name in allowances.by_name.keys() - needed:
            allowances.by_name[name].usage = None
            allowances.by_name[name].is_closed = True
        for allowance in to_read:
            name, limit = allowance.name, allowance.limit
            usage = usages.get(name, IDLE)
            if closures and closures.get(name, 0) > usage.closed_until:
                usage = Usage(usage.starts, closures[name])
                allowances.closing.add(name)
            allowance.usage = usage
            allowance.is_closed = usage.closed_until > now
            allowance.starts_left = limit.starts_left(usage, now)
            if limit.running and not allowance.is_exclusive:
                allowance.permits_left = limit.running - taken[name]
                if self._is_offered(allowance):
                    allowance.permits_left -= 1
        return allowances

    def settle(self, transaction: Transaction, allowances: Allowances, seen: Iterable[str]) -> None:
        """Store the usage. Of the categories `seen`, those that got no start keep their place."""
        waiters, refused, now = self.waiters, allowances.refused, transaction.now
        _store(transaction, allowances)
        for name in seen if waiters else ():
            if name in allowances.served or name not in refused:
                waiters.remove(name)
        for name in sorted(refused, key=allowances.served.__contains__):
            waiters.add(name, refused[name], allowances.by_name[refused[name]].limit.name, now)
        for name, allowance in allowances.by_name.items() if waiters else ():
            if name in waiters and (usage := allowance.usage) is not None:
                self._note_room(allowance, usage, now)

    def end(self, transaction: Transaction, request: CycleRequest, owned: OwnedLanes) -> bool:
        """Store the permits, and delete idle allowances. True if a freed permit is unused."""
        owned.store_permits(transaction, self._latest.permits)
        if self._delete_at <= transaction.now:
            self._delete_idle(transaction, request.settings.processor.poll_interval)
        if not self._freed:
            return False
        by_use, granted = self._latest.by_use, self._latest.permits
        return bool(self._freed - Counter(by_use[granted[lane], lane[0]].name for lane in granted))

    def _collect(
        self, rules: Rules, allowances: Allowances, ready: Candidates, now: float
    ) -> set[str]:
        """Note the allowances of the candidates, and return those that may have room."""
        needed = set()
        for category, rows in ready.items():
            entry = rules.category(category)
            for model in {row.model for row in rows}:
                if limit := rules.limit(rules.policy(model, entry).limit):
                    name = _include(allowances, limit, category, entry.concurrency)
                    is_shut = now < self.waiters.opens_at(name) < inf
                    if not (is_shut and all(row.is_trial for row in rows)):
                        needed.add(name)
        return needed

    def _note_room(self, allowance: Allowance, usage: Usage, now: float) -> None:
        name = allowance.name
        if (next_start := allowance.limit.next_start(usage, now)) > now:
            self.waiters.shut(name, next_start, by_snooze=allowance.is_closed)
        elif allowance.permits_left >= 1:
            self.waiters.open(name)
        elif self._is_offering and name in self._freed:
            self.waiters.shut(name, now + _OFFER_SECONDS)
        else:
            self.waiters.note_full(name, allowance.limit)

    def _is_time_to_offer(self, request: CycleRequest, now: float) -> bool:
        """Tell whether to leave a freed permit alone for a moment.

        A processor gives a permit back and takes it again in one transaction. If it always did,
        the categories that only others serve would never get one.
        """
        if now < self._offer_at <= now + _OFFER_INTERVAL:
            return False
        self._offer_at = now + _OFFER_INTERVAL
        ours = set(request.settings.categories)
        return bool(ours) and any(set(peer.categories) != ours for peer in request.peers)

    def _is_offered(self, allowance: Allowance) -> bool:
        """Tell whether to offer one of the allowance's permits, which were all in use until now."""
        return self._is_offering and 0 < allowance.permits_left <= self._freed[allowance.name]

    def _delete_idle(self, transaction: Transaction, poll_interval: float) -> None:
        now = transaction.now
        next_idle = rate_limits.delete_idle(transaction.session, now, _IDLE_PAGE)
        if next_idle is None and not any("per" in each for each in self._rules.limits.values()):
            self._delete_at = inf
        elif next_idle is None or next_idle > now:
            self._delete_at = now + _POLLS_BETWEEN_DELETES * poll_interval


def skip_closures(transaction: Transaction, next_due: float | None) -> bool:
    """For tests: end the closures that the next delayed task would outwait. True if any ended."""
    until = inf if next_due is None else next_due + 2 * _CLOSURE_MARGIN
    return transaction.rules.has_limits and rate_limits.end_closures(transaction.session, until)


def _include(allowances: Allowances, limit: Limit, category: str, concurrency: int) -> str:
    """Note that a category uses a limit in this cycle, and return the name of its allowance."""
    name = limit.allowance(category)
    if name not in allowances.by_name:
        is_exclusive = limit.per == "category" and concurrency == 1
        allowances.by_name[name] = Allowance(name, limit, is_exclusive)
    allowances.by_use[limit.name, category] = allowances.by_name[name]
    return name


def _closures(
    rules: Rules, allowances: Allowances, results: Iterable[LaneResult], now: float
) -> Mapping[str, float]:
    """Return the allowances that `Snooze(limit=True)` closes, and until when."""
    closures: dict[str, float] = {}
    for _, started, outcomes, _, _ in results:
        # A snooze ends its claim, so only the last outcome can be one.
        if outcomes and outcomes[-1].closes_limit:
            category = started[-1].run_category
            if limit := rules.limit(rules.policy_for(started[-1]).limit):
                name = _include(allowances, limit, category, rules.category(category).concurrency)
                until = now + outcomes[-1].snooze + _CLOSURE_MARGIN
                closures[name] = max(until, closures.get(name, 0))
    return closures


def _store(transaction: Transaction, allowances: Allowances) -> None:
    """Add the cycle's starts to the usages, and write those that have changed."""
    changed = []
    started_at = None
    for name, allowance in allowances.by_name.items():
        usage, rate = allowance.usage, allowance.limit.rate
        if usage is None:
            continue
        if rate and allowance.started:
            # The clock is read again: the wait for a lock may have taken a while.
            started_at = started_at or transaction.session.now()
            usage = allowance.usage = Usage(
                rate.record(usage.starts, started_at, allowance.started)
            )
        elif name not in allowances.closing:
            continue
        changed.append((name, allowance.limit, usage))
    rate_limits.write(transaction.session, changed)
