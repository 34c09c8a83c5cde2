"""Defines the steps that a cycle takes before it chooses tasks to start.

A step finds some items, which are mostly the ids of tasks, and applies one change to them. If the
database refuses a cycle, `refusals` takes the same steps with fewer and fewer items.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from queued.domain import execution
from queued.errors import Refused
from queued.processor.dispatch.contention import LOCKED_RETRY
from queued.processor.dispatch.cycle import Applied, Cycle
from queued.processor.scheduler import Scheduler
from queued.reports.types import Problem
from queued.store.categories import limit_values
from queued.store.processors.snapshot import QueueSnapshot
from queued.store.tasks import lifecycle, takeovers, timers, transitions, waking
from queued.store.tasks.refusals import RefusedChange
from queued.store.tasks.waking import Delivery
from queued.store.transaction import Transaction

T = TypeVar("T")


class Step(Generic[T]):
    """Makes one kind of change. `apply` checks its items again, so any transaction will do."""

    # It names the change in an error, as in "making it ready was refused".
    what = "making it ready"
    # No task may start while it has more to do, because one of its own may have to go first.
    must_catch_up = False
    # Outside a cycle it is only tried, and rolled back.
    is_dry_run = False

    def due_at(self, snapshot: QueueSnapshot) -> float | None:
        """Return when it has something to do, if the snapshot tells: 0 for now, None for never."""
        return None

    def is_due(self, cycle: Cycle) -> bool:
        at = self.due_at(cycle.snapshot)
        return at is not None and at <= cycle.transaction.now

    def next_at(self, cycle: Cycle) -> float | None:
        """Return when it needs another cycle. If it is due still, it has met a lock or a stall."""
        now = cycle.transaction.now
        return now + LOCKED_RETRY if Step.is_due(self, cycle) else self.due_at(cycle.snapshot)

    def find(self, cycle: Cycle) -> Sequence[T]:
        raise NotImplementedError

    def apply(self, transaction: Transaction, items: Sequence[T]) -> Applied:
        raise NotImplementedError

    def split(self, items: Sequence[T]) -> Sequence[T]:
        """Divide items so that each is about one task."""
        return items

    def blame(self, item: Any, error: Refused) -> RefusedChange | Problem | None:
        """Say what was refused: a change of one task, or something else. None if that is all."""
        return RefusedChange(item, self.what, error)


class CheckKeys(Step[tuple[int, int | None]]):
    """Cancels the duplicates that plain INSERTs have stored, where no trigger can discard them.

    An item is a new task, which cannot start before this, and the holder of its unique_key if any.
    """

    what = "cancelling it as a duplicate"

    def is_due(self, cycle: Cycle) -> bool:
        return True

    def find(self, cycle: Cycle) -> list[tuple[int, int | None]]:
        checked = cycle.transaction.backend.check_unique_keys(cycle.transaction.session)
        return [pair for pair in checked.items() if pair[0] not in cycle.stalled.tasks]

    def apply(self, transaction: Transaction, items: Sequence[tuple[int, int | None]]) -> Applied:
        holders = {task_id: holder for task_id, holder in items if holder}
        applied = Applied(ready=[task_id for task_id, _ in items], has_more=True)
        for task in lifecycle.load(transaction, holders) if holders else ():
            if not task.final:
                why = f"its unique_key was held by task {holders[task.id]}"
                applied.changes += lifecycle.cancel(transaction, [task], why)
        return applied

    def blame(self, item: tuple[int, int | None], error: Refused) -> RefusedChange:
        return RefusedChange(item[0], self.what, error)


class TakeOverKeys(Step[int]):
    """Lets new debounced tasks take their keys over."""

    what = "taking over its unique_key"
    must_catch_up = True

    def due_at(self, snapshot: QueueSnapshot) -> float | None:
        return 0 if snapshot.pending_keys else None

    def find(self, cycle: Cycle) -> list[int]:
        pending = takeovers.pending(cycle.transaction.session, cycle.snapshot.pending_keys or 0)
        return [task_id for task_id in pending if task_id not in cycle.stalled.tasks]

    def apply(self, transaction: Transaction, items: Sequence[int]) -> Applied:
        settled, changes = takeovers.take_over(transaction, items)
        return Applied(changes=changes, ready=settled, has_more=len(settled) >= takeovers.PAGE)


class Expire(Step[int]):
    """Fails the waiting tasks whose deadline has passed."""

    what = "ending it at its deadline"
    must_catch_up = True

    def due_at(self, snapshot: QueueSnapshot) -> float | None:
        return snapshot.next_deadline

    def find(self, cycle: Cycle) -> list[int]:
        return _passed(cycle, timers.DEADLINE, cycle.snapshot.next_deadline)

    def apply(self, transaction: Transaction, items: Sequence[int]) -> Applied:
        changes = timers.expire(transaction, items)
        return Applied(changes=changes, has_more=len(items) == timers.DEADLINE.page)

    def blame(self, item: int, error: Refused) -> RefusedChange:
        store = partial(timers.expire, ids=[item])
        return RefusedChange(item, self.what, error, None, execution.deadline_passed(), store)


class DeliverSignals(Step[Delivery]):
    """Ends the waits for new signals, and makes their tasks ready."""

    def due_at(self, snapshot: QueueSnapshot) -> float | None:
        return 0 if snapshot.new_signals else None

    def find(self, cycle: Cycle) -> list[Delivery]:
        first = cycle.snapshot.new_signals or 0
        return waking.find(cycle.transaction.session, first, cycle.stalled.tasks)

    def apply(self, transaction: Transaction, items: Sequence[Delivery]) -> Applied:
        woken, has_more = waking.deliver(transaction, items)
        return Applied(ready=woken, has_more=has_more)

    def split(self, items: Sequence[Delivery]) -> list[Delivery]:
        return [d._replace(task_ids=[id_], is_last=False) for d in items for id_ in d.task_ids]

    def blame(self, item: Delivery, error: Refused) -> RefusedChange:
        return RefusedChange(item.task_ids[0], self.what, error)


class Promote(Step[int]):
    """Makes the tasks ready whose `run_at` has come."""

    must_catch_up = True

    def due_at(self, snapshot: QueueSnapshot) -> float | None:
        return snapshot.next_due

    def find(self, cycle: Cycle) -> list[int]:
        return _passed(cycle, timers.RUN_AT, cycle.snapshot.next_due)

    def apply(self, transaction: Transaction, items: Sequence[int]) -> Applied:
        transitions.promote(transaction, items, transaction.now)
        return Applied(ready=list(items), has_more=len(items) == timers.RUN_AT.page)


class FireSchedules(Step[str]):
    """Adds the tasks of the schedules whose tick has come. An item is a schedule's name."""

    def __init__(self) -> None:
        self.scheduler = Scheduler()

    def is_due(self, cycle: Cycle) -> bool:
        return not cycle.request.closing

    def next_at(self, cycle: Cycle) -> float | None:
        if cycle.request.closing:
            return None
        return self.scheduler.next_at(
            cycle.transaction, cycle.snapshot.next_tick, cycle.stalled.schedules
        )

    def find(self, cycle: Cycle) -> list[str]:
        settings, skipped = cycle.request.settings, cycle.stalled.schedules
        return self.scheduler.due(cycle.transaction, settings, cycle.snapshot.next_tick, skipped)

    def apply(self, transaction: Transaction, items: Sequence[str]) -> Applied:
        return Applied(ticks=self.scheduler.fire(transaction, items))

    def blame(self, item: str, error: Refused) -> Problem:
        message = f'cannot fire the schedule "{item}": its task was refused by {error}'
        return Problem("schedule", message)


class ReviewLimits(Step[str]):
    """Wakes the categories that wait for a limit or an allowance whose values have changed."""

    def due_at(self, snapshot: QueueSnapshot) -> float | None:
        return snapshot.next_limit_review

    def find(self, cycle: Cycle) -> list[str]:
        return limit_values.changed(cycle.transaction.session, cycle.transaction.now)

    def apply(self, transaction: Transaction, items: Sequence[str]) -> Applied:
        limit_values.review(transaction.session, items, transaction.now)
        return Applied(has_more=True)

    def blame(self, item: str, error: Refused) -> None:
        return None


def _passed(cycle: Cycle, timer: timers.Timer, first: float | None) -> list[int]:
    session, now = cycle.transaction.session, cycle.transaction.now
    skip_locked, stalled = cycle.contention.skip_locked, cycle.stalled.tasks
    return timers.passed(session, timer, first or 0, now, skip_locked, stalled)
