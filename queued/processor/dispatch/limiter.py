"""Applies `[limits]` in one cycle, with a few statements for all of the allowances that it uses."""

from collections.abc import Iterable, Sequence
from math import inf

from queued.domain.batch import Lane, LaneResult
from queued.domain.execution import Outcome, TaskRow
from queued.domain.limit import CLOSURE_MARGIN, IDLE, Allowance, Usage, limit_name
from queued.domain.waiting import Block
from queued.processor.dispatch.cycle import Cycle
from queued.store.categories import allowances, blocks, limit_values
from queued.store.categories.fronts import Rows


class Limiter:
    """Locks and reads allowances, gives out their room, and stores what was used."""

    def __init__(self, cycle: Cycle, fronts: Rows) -> None:
        """Open the allowances that the fronts need, that results affect, or whose line is due."""
        # The lanes that got permits, and of which limits.
        self.permits: dict[Lane, tuple[str, ...]] = {}
        self._limits = cycle.limits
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

    def take(
        self, limits: Sequence[str], lane: Lane, is_trial: bool, others: Sequence[str] = ()
    ) -> bool:
        """Count one more start in a lane, or return False and count none if a limit refuses it.

        The tasks of one lane run in turn, on one permit. A chunk also serves `others`.
        """
        used, needs_permit = self._used(limits, lane[0]), lane not in self.permits
        if not all(each.admits(lane[0], is_trial, needs_permit) for each in used):
            return False
        for each in used:
            each.take([lane[0], *others], is_trial, needs_permit)
        if counted := tuple(each.limit.name for each in used if self._counts_running(each)):
            self.permits[lane] = counted
        return True

    def names(self, limits: Sequence[str], category: str) -> tuple[str, ...]:
        """Name the allowances that a category uses of these limits."""
        return tuple(each.name for each in self._used(limits, category))

    def have_permits(self, limits: Iterable[str]) -> bool:
        return any(name in self._limits and self._limits[name].counts_running for name in limits)

    @staticmethod
    def _counts_running(allowance: Allowance) -> bool:
        return allowance.limit.counts_running and allowance.has_line

    def _used(self, limits: Sequence[str], category: str) -> list[Allowance]:
        return [each for name in limits if (each := self._by_use.get((name, category)))]

    def close(self, left: Iterable[TaskRow]) -> tuple[dict[str, Block], list[str]]:
        """Store the usage, given the first task of each category that got no start.

        It returns the blocks of those that a limit refuses, and the categories that have a promise.
        """
        if not self._by_name:
            return {}, []
        self._record_starts()
        refused = {}
        for row in left:
            name, used = row.run_category, self._allowances_of(row)
            if refusing := [each for each in used if not each.admits(name, row.is_trial, True)]:
                allowance = max(refusing, key=Allowance.opens_at)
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
            if limit := self._limits.get(limit_name(name)):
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
        results = [
            each
            for each in cycle.stored.results.values()
            if _unused_starts(each) or _closing_snoozes(each)
        ]
        for result in results:
            for row in *result.started[-1:], *result.unstarted:
                self._include(rules.policy_for(row).limit, row.run_category)
        if not self._by_name:
            return
        # To own the one lane of an allowance that has no line is as good as a lock.
        contested = [each for each in self._by_name.values() if each.has_line]
        allowances.lock(session, contested)
        values = limit_values.read_soon(session, self._by_name.keys() - self._limits.keys())
        self._stored = allowances.read(session, self._by_name)
        for name, own in values().items():
            self._by_name[name].limit = self._by_name[name].limit.with_values(own)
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

    def _include(self, names: Iterable[str], category: str) -> None:
        for limit in filter(None, map(self._limits.get, names)):
            key = limit.allowance(category)
            if key not in self._by_name:
                has_one_lane = self._rules.category(category).concurrency == 1
                is_alone = limit.per == "category" and has_one_lane
                self._by_name[key] = Allowance(key, limit, has_line=not is_alone)
            self._by_use[limit.name, category] = self._by_name[key]

    def _apply_result(self, result: LaneResult, usages: dict[str, Usage]) -> None:
        """Give back the starts that did not happen, and close what a snooze asks to close."""
        for row in _unused_starts(result):
            for allowance in self._allowances_of(row) if row.is_trial else ():
                if rate := allowance.limit.rate:
                    usage = usages.get(allowance.name, IDLE)
                    starts = rate.refund(usage.starts, result.claim.claimed_at, 1)
                    usages[allowance.name] = usage._replace(starts=starts)
        for row, snooze in _closing_snoozes(result):
            until = self._transaction.now + snooze.snooze + CLOSURE_MARGIN
            for each in self._allowances_of(row):
                if snooze.closes_limit in (True, each.limit.name):
                    usage = usages.get(each.name, IDLE)
                    usages[each.name] = usage._replace(closed_until=max(until, usage.closed_until))

    def _allowances_of(self, row: TaskRow) -> list[Allowance]:
        return self._used(self._rules.policy_for(row).limit, row.run_category)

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


def _unused_starts(result: LaneResult) -> list[TaskRow]:
    """Return the tasks whose start a rate has counted in vain. A chunk's is used by its call."""
    return [] if result.claim.leader else result.unstarted


def _closing_snoozes(result: LaneResult) -> list[tuple[TaskRow, Outcome]]:
    # A snooze ends its claim, so outside a chunk only the last outcome can be one.
    first = 0 if result.claim.leader else -1
    ended = zip(result.started[first:], result.outcomes[first:], strict=True)
    return [(row, outcome) for row, outcome in ended if outcome.closes_limit]
