"""Does the part of a cycle that time alone calls for."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from queued.domain.batch import StatusChange
from queued.domain.checkpoints import FOREVER
from queued.processor import scheduler
from queued.processor.dispatch.contention import LOCKED_RETRY, LockContention
from queued.processor.dispatch.messages import CycleRequest
from queued.processor.dispatch.owned_lanes import OwnedLanes
from queued.processor.dispatch.stalls import Stalls
from queued.processor.settings import Settings
from queued.store.categories import blocking
from queued.store.processors.leases import QueueSnapshot
from queued.store.schedules import Tick
from queued.store.tasks import duplicates, takeovers, timers, waking
from queued.store.tasks.recording import Recorded
from queued.store.tasks.timers import SweepResult, Timers
from queued.store.tasks.waking import Delivery
from queued.store.transaction import Transaction

# The longest pause between two reviews of the parked tasks, and the pause between two pages.
_REVIEW_INTERVAL = 2.0
_PAGE_INTERVAL = 0.1

_NOTHING_DUE = SweepResult(found_any=False, caught_up=True, changes=[])
_NO_SIGNALS = Delivery()


class Scheduled(NamedTuple):
    """Says what the scheduler did in one cycle."""

    changes: list[StatusChange]
    ticks: Mapping[str, Tick]
    promoted: bool
    promoted_ids: Sequence[int]
    # Whether any task may have become ready.
    made_work: bool
    # False while there are more due or overdue tasks than one cycle takes.
    caught_up: bool
    # Ticks are due, or a first review of parked tasks, a check of keys or a delivery of signals is
    # not over. So the queue may only seem empty.
    unfinished: bool
    # When it next has something to do, on the database's clock.
    next_at: float


class Scheduler:
    """Wakes and promotes tasks, expires deadlines, fires schedules and reviews parked tasks."""

    def __init__(self, contention: LockContention, stalls: Stalls) -> None:
        # What it last tried, in case the database refuses that: schedules, and categories.
        self.firing: set[str] = set()
        self.unparking: set[str] = set()
        self._stalls = stalls
        self._contention = contention
        self._schedules = scheduler.Scheduler()
        self._review_at = 0.0
        self._review_cursor = ""
        self._has_reviewed_all = False

    def forget_ticks(self) -> None:
        """Read the schedules again after a failed cycle, whose ticks may not have been stored."""
        self._schedules.note_rollback()

    def fire(self, transaction: Transaction, names: Sequence[str]) -> dict[str, Tick]:
        """Fire those of these schedules that are due."""
        return self._schedules.fire(transaction, names)

    def run(
        self,
        transaction: Transaction,
        snapshot: QueueSnapshot,
        request: CycleRequest,
        recorded: Recorded,
        lanes: OwnedLanes,
    ) -> Scheduled:
        session, stalled = transaction.session, self._stalls.task_ids
        upcoming = Timers(snapshot.next_due, snapshot.next_deadline)
        checked = duplicates.cancel_duplicates(transaction)
        taken = _NOTHING_DUE
        if snapshot.pending_keys:
            taken = takeovers.take_over_pending(transaction, stalled)
        # A retry, a delayed child or a merged task may be due before any other task.
        if recorded.changes or taken.changes or stalled:
            upcoming = timers.next_timers(session, stalled)
        if not taken.caught_up:  # The tasks that are due may all be pending.
            upcoming = Timers(None, None)
        expired = self._expire(transaction, upcoming.next_deadline)
        delivery = waking.deliver(transaction, stalled) if snapshot.new_signals else _NO_SIGNALS
        if delivery.woke_any and (upcoming.next_due or inf) <= transaction.now:
            upcoming = timers.next_timers(session, stalled)
        skip_delay = request.skip_delay and not delivery.woke_any
        promoted = self._promote(transaction, upcoming.next_due, skip_delay)
        moved = expired.found_any or promoted.found_any
        if moved:
            upcoming = timers.next_timers(session, stalled)
        timer_at = min((at for at in upcoming if at is not None), default=inf)
        if timer_at <= transaction.now and not moved:  # Someone else has those tasks locked.
            self._contention.note_conflict()
            timer_at = transaction.now + LOCKED_RETRY
        if snapshot.pending_keys and not taken.found_any:  # A lock is in the way.
            timer_at = min(timer_at, transaction.now + LOCKED_RETRY)
        has_settled_keys = checked.found_any or taken.found_any
        if has_settled_keys:  # There may be more.
            timer_at = transaction.now
        if delivery.has_more or delivery.met_locks:
            timer_at = min(timer_at, transaction.now + (0 if delivery.has_more else LOCKED_RETRY))
        ticks, tick_at = self._fire_schedules(transaction, request, snapshot.next_tick)
        can_review = bool(snapshot.parked) and not self._contention.skip_locked
        unparked = can_review and self._review_parked(transaction, request.settings, lanes)
        return Scheduled(
            changes=[*checked.changes, *taken.changes, *expired.changes],
            ticks=ticks,
            promoted=promoted.found_any or delivery.woke_any,
            promoted_ids=[*promoted.made_ready, *delivery.woken],
            made_work=has_settled_keys or delivery.woke_any or moved or unparked or bool(ticks),
            caught_up=taken.caught_up and expired.caught_up and promoted.caught_up,
            unfinished=has_settled_keys
            or delivery.has_more
            or tick_at <= transaction.now
            or (can_review and not self._has_reviewed_all),
            next_at=min(timer_at, tick_at, self._review_at if can_review else inf),
        )

    def _expire(self, transaction: Transaction, next_deadline: float | None) -> SweepResult:
        if next_deadline is None or next_deadline > transaction.now:
            return _NOTHING_DUE
        return timers.expire_overdue(
            transaction, skip_locked=self._contention.skip_locked, skipped=self._stalls.task_ids
        )

    def _promote(
        self, transaction: Transaction, next_due: float | None, skip_delay: bool
    ) -> SweepResult:
        # Not even a test skips a wait that has no timeout.
        if next_due is None or next_due > (FOREVER - 1 if skip_delay else transaction.now):
            return _NOTHING_DUE
        until = max(next_due, transaction.now)
        return timers.promote_due(
            transaction,
            until,
            skip_locked=self._contention.skip_locked,
            skipped=self._stalls.task_ids,
        )

    def _fire_schedules(
        self, transaction: Transaction, request: CycleRequest, next_tick: float | None
    ) -> tuple[dict[str, Tick], float]:
        """Fire one batch of schedules. Returns their ticks, and when to go on."""
        if request.closing:
            return {}, inf
        stalled = self._stalls.schedules
        names = self._schedules.due(transaction, request.settings, next_tick, stalled)
        self.firing = set(names)
        ticks = self._schedules.fire(transaction, names)
        return ticks, self._schedules.next_at(transaction, next_tick, stalled)

    def _review_parked(
        self, transaction: Transaction, settings: Settings, lanes: OwnedLanes
    ) -> bool:
        """Unpark one page of the tasks whose block was lifted with SQL, or by a new rule.

        Returns whether it found any. With nothing running, the first review takes no pauses, so
        that a short run does not end before it.
        """
        session, now = transaction.session, transaction.now
        interval = min(_REVIEW_INTERVAL, settings.processor.poll_interval)
        is_urgent = not self._has_reviewed_all and not lanes.busy
        # A review that is further off than the interval means that the clock has stepped back.
        if not is_urgent and now < self._review_at <= now + _REVIEW_INTERVAL:
            return False
        freed, cursor = blocking.parked_without_cause(session, settings.rules, self._review_cursor)
        self.unparking = freed - self._stalls.categories
        blocking.unpark(session, self.unparking)
        self._review_cursor = cursor
        self._review_at = now + (_PAGE_INTERVAL if cursor else interval)
        self._has_reviewed_all |= not cursor
        return bool(self.unparking)
