"""Applies `[limits]` in one cycle, with a few statements for all of the allowances that it uses."""

from collections.abc import Iterable
from math import inf

from queued.domain.batch import Lane, LaneResult
from queued.domain.execution import TaskRow
from queued.domain.limit import CLOSURE_MARGIN, IDLE, Allowance, Usage, limit_name
from queued.domain.waiting import Block
from queued.processor.dispatch.cycle import Cycle
from queued.store.categories import allowances, blocks
from queued.store.categories.fronts import Rows


class Limiter:
    """Locks and reads allowances, gives out their room, and stores what was used."""

    def __init__(self, cycle: Cycle, fronts: Rows) -> None:
        """Open the allowances that the fronts need, that results affect, or whose line is due."""
        # The lanes that got a permit, and of which limit.
        self.permits: dict[Lane, str] = {}
        # When a line is next due, on the database's clock.
        self.next_at = cycle.snapshot.next_opening
        self._transaction = cycle.transaction
        self._rules = cycle.transaction.rules
        self._by_name: dict[str, Allowance] = {}
        # The same, by limit and category.
        self._by_use: dict[tuple[str, str], Allowance] = {}
        # The usages as they were read, and the allowances that have more waiters than were read.
        self._stored: dict[str, Usage] = {}
        self._with_waiters: set[str] = set()
        self._include_due_lines()
        if self._rules.has_limits:
            self._open(cycle, fronts)

    def take(self, limit: str, lane: Lane, is_trial: bool) -> bool:
        """Count one more task in a lane, or return False if the limit allows no more.

        The tasks of one lane run in turn, on one permit.
        """
        allowance = self._by_use.get((limit, lane[0]))
        if allowance is None:
            return True
        needs_permit = allowance.permits < inf and lane not in self.permits
        is_taken = allowance.take(lane[0], is_trial, needs_permit)
        if is_taken and needs_permit:
            self.permits[lane] = limit
        return is_taken

    def close(self, left: Iterable[TaskRow]) -> tuple[dict[str, Block], list[str]]:
        """Store the usage, given the first task of each category that got no start.

        It returns the blocks of those that a limit refuses, and the categories that have a promise.
        """
        if not self._by_name:
            return {}, []
        self._record_starts()
        refused = {}
        for row in left:
            name, allowance = row.run_category, self._allowance_of(row)
            if allowance and not allowance.admits(name, row.is_trial, True):
                refused[name] = allowance.block(row.id)
                self._with_waiters.add(allowance.name)
        changed = []
        for name, allowance in self._by_name.items():
            if allowance.has_line:
                has_waiters = bool(allowance.promised) or name in self._with_waiters
                allowance.usage = allowance.usage._replace(has_waiters=has_waiters)
            if allowance.usage.has_waiters:
                self.next_at = min(self.next_at or inf, allowance.opens_at())
            if allowance.usage.has_waiters or allowance.usage != self._stored.get(name, IDLE):
                changed.append(allowance)
        allowances.write(self._transaction.session, changed)
        return refused, [name for each in self._by_name.values() for name in each.promised]

    def _include_due_lines(self) -> None:
        session, now = self._transaction.session, self._transaction.now
        if self.next_at is None or self.next_at > now:
            return
        names, self.next_at = allowances.opening(session, now)
        if len(names) == allowances.PAGE:
            self.next_at = now
        for name in names:
            if limit := self._rules.limit(limit_name(name)):
                self._by_name[name] = Allowance(name, limit, has_line=True)
        if without_limit := set(names) - self._by_name.keys():
            allowances.end_lines(session, without_limit)

    def _open(self, cycle: Cycle, fronts: Rows) -> None:
        rules, session, now = self._rules, self._transaction.session, self._transaction.now
        for name, rows in fronts.items():
            for model in {row.model for row in rows}:
                self._include(rules.policy_in(model, name).limit, name)
        for lane in cycle.lanes.idle.keys() & cycle.lanes.permits.keys():
            self._include(cycle.lanes.permits[lane], lane[0])
        results = [each for each in cycle.stored.results.values() if _affects_usage(each)]
        for result in results:
            for row in *result.started[-1:], *result.unstarted:
                self._include(rules.policy_for(row).limit, row.run_category)
        if not self._by_name:
            return
        # To own the one lane of an allowance that has no line is as good as a lock.
        contested = [each for each in self._by_name.values() if each.has_line]
        allowances.lock(session, contested)
        self._stored = allowances.read(session, self._by_name)
        usages = {name: usage.corrected(now) for name, usage in self._stored.items()}
        for result in results:
            self._apply_result(result, usages)
        counted = {each.limit for each in contested if each.limit.running}
        running = allowances.count_permits(session, counted, cycle.lanes.idle)
        for name, allowance in self._by_name.items():
            allowance.open(usages.get(name, IDLE), running.get(name, 0), now)
        for allowance in contested:
            if allowance.usage.has_waiters:
                self._promise_room(allowance)

    def _include(self, name: str | None, category: str) -> None:
        limit = self._rules.limit(name)
        if limit is None or (limit.name, category) in self._by_use:
            return
        key = limit.allowance(category)
        if key not in self._by_name:
            is_alone = limit.per == "category" and self._rules.category(category).concurrency == 1
            self._by_name[key] = Allowance(key, limit, has_line=not is_alone)
        self._by_use[limit.name, category] = self._by_name[key]

    def _apply_result(self, result: LaneResult, usages: dict[str, Usage]) -> None:
        """Give back the starts that did not happen, and close the allowance if a snooze asks."""
        claim, started, outcomes, unstarted, _ = result
        for row in unstarted:
            allowance = self._allowance_of(row)
            if allowance and row.is_trial and (rate := allowance.limit.rate):
                usage = usages.get(allowance.name, IDLE)
                starts = rate.refund(usage.starts, claim.claimed_at, 1)
                usages[allowance.name] = usage._replace(starts=starts)
        # A snooze ends its claim, so only the last outcome can be one.
        if (
            outcomes
            and outcomes[-1].closes_limit
            and (allowance := self._allowance_of(started[-1]))
        ):
            usage = usages.get(allowance.name, IDLE)
            until = self._transaction.now + outcomes[-1].snooze + CLOSURE_MARGIN
            usages[allowance.name] = usage._replace(closed_until=max(until, usage.closed_until))

    def _allowance_of(self, row: TaskRow) -> Allowance | None:
        return self._by_use.get((self._rules.policy_for(row).limit or "", row.run_category))

    def _promise_room(self, allowance: Allowance) -> None:
        session, room = self._transaction.session, allowance.room
        first = blocks.first_in_line(session, allowance.name, room, allowance.now) if room else []
        allowance.promise(first)
        if len(first) == room:
            self._with_waiters.add(allowance.name)

    def _record_starts(self) -> None:
        started_at = None
        for allowance in self._by_name.values():
            if allowance.started and (rate := allowance.limit.rate):
                # The clock is read again: the wait for a lock may have taken a while.
                started_at = started_at or self._transaction.session.now()
                starts, *rest = allowance.usage
                allowance.usage = Usage._make(
                    (rate.record(starts, started_at, allowance.started), *rest)
                )


def _affects_usage(result: LaneResult) -> bool:
    return bool(result.unstarted or (result.outcomes and result.outcomes[-1].closes_limit))
