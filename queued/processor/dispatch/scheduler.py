"""The part of a turn that time alone calls for: timers, schedules, and a look at what is parked."""

from math import inf
from time import monotonic

from queued.processor.dispatch.contention import LOCKED_RETRY, LockContention
from queued.processor.dispatch.messages import CycleResult, DispatchSettings
from queued.store.coordination import blocking, schedules
from queued.store.coordination.processors import QueueSnapshot
from queued.store.session import Session
from queued.store.tasks import timers
from queued.store.tasks.lifecycle import Transaction

_REVIEW_INTERVAL = 2.0


class Scheduler:
    def __init__(self, caution: LockContention, *, has_chores: bool) -> None:
        self._caution = caution
        self._has_chores = has_chores
        self._setup: DispatchSettings | None = None
        self._next_ticks: dict[str, float] = {}
        self._review_at = 0.0
        self._review_cursor = ""

    def forget_ticks(self) -> None:
        """After a turn that failed: a schedule that it fired may not have been stored."""
        self._next_ticks = {}

    def see_to_timers(
        self, changes: Transaction, glance: QueueSnapshot, answer: CycleResult, careful: bool
    ) -> tuple[bool, bool]:
        """Whether all that were due are done with, and whether any were."""
        passes = []
        if glance.next_deadline is not None and glance.next_deadline <= glance.now:
            passes.append(timers.expire_overdue(changes, skip_locked=careful))
        else:
            answer.due_by(glance.next_deadline)
        due = min(filter(None, [glance.next_due, changes.next_due]), default=glance.next_due)
        if due is not None and (due <= glance.now or answer.demand.skip_delay):
            until = max(due, glance.now)
            passes.append(timers.promote_due(changes, skip_locked=careful, until=until))
            answer.promoted = True
        else:
            answer.due_by(due)
        if not all(each.found_any for each in passes):  # Someone else has them locked.
            answer.due_by(glance.now + LOCKED_RETRY)
            if careful:
                self._caution.extend()
        return all(each.caught_up for each in passes), any(each.found_any for each in passes)

    def fire_schedules(self, session: Session, answer: CycleResult) -> None:
        setup = answer.demand.setup
        if setup is not self._setup:
            self._setup, self._next_ticks = setup, {}
        for name in () if answer.demand.closing else sorted(setup.schedules):
            if self._next_ticks.get(name, 0) <= answer.now:
                session.catch_up()  # Its last task may have ended in this turn.
                tick = schedules.fire_if_due(session, name, setup.schedules[name], answer.now)
                answer.ticks[name], self._next_ticks[name] = tick, tick.next_at
            answer.due_by(self._next_ticks[name])

    def review_parked(self, session: Session, answer: CycleResult) -> bool:
        """A block may have gone by an edit of a row or a rule, so the queue only seems empty.

        True if it has freed any task.
        """
        if monotonic() < self._review_at:
            return False
        rules = answer.demand.setup.rules
        freed, cursor = blocking.parked_without_cause(session, rules, self._review_cursor)
        answer.searching = bool(freed or cursor)
        if freed:
            return bool(blocking.unpark(session, freed))
        self._review_cursor = cursor
        if not cursor:  # From here on, a daemon's chores see to it.
            self._review_at = inf if self._has_chores else monotonic() + _REVIEW_INTERVAL
        return False
