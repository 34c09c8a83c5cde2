"""Does the work of a refused cycle piece by piece, so that only the task at fault fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from queued.domain import execution
from queued.domain.batch import Lane, LaneResult, MetaUpdate, TaskUpdate
from queued.domain.execution import Outcome, OutcomeKind, TaskRow
from queued.errors import Refused
from queued.processor.dispatch.messages import CycleRequest
from queued.processor.dispatch.owned_lanes import OwnedLanes
from queued.processor.dispatch.planner import Plan
from queued.processor.dispatch.scheduler import Scheduler
from queued.processor.dispatch.stalls import Stall, Stalls
from queued.processor.results import Unstored
from queued.reports.types import Problem
from queued.store.categories import blocking
from queued.store.schedules import Tick
from queued.store.session import Session
from queued.store.statements import assign
from queued.store.tasks import claiming, recording, refusals, takeovers, timers, transitions, waking
from queued.store.tasks.claiming import Claimant
from queued.store.tasks.recording import Recorded
from queued.store.tasks.refusals import Attempts, Changes, RefusedChange, isolate
from queued.store.transaction import Transaction


@dataclass
class CycleWork:
    """Holds what a cycle has taken on so far, in case the database refuses it."""

    request: CycleRequest
    lanes: OwnedLanes
    stored: Unstored = field(default_factory=lambda: Unstored({}, {}))
    plan: Plan | None = None


class Isolator:
    """Finds what a cycle was refused for, and keeps later cycles from repeating what it has done.

    The task at fault fails with the database's message. If that is refused too, see `stalls`.
    """

    def __init__(
        self,
        processor_id: int,
        attempts: Callable[[], Attempts],
        scheduler: Scheduler,
        stalls: Stalls,
    ) -> None:
        self._processor_id = processor_id
        self._attempts = attempts
        self._scheduler = scheduler
        self._stalls = stalls
        # What has been committed here, until a cycle's result reports it.
        self._recorded = Recorded([], [])
        self.ticks: dict[str, Tick] = {}
        # True while the result buffer may hold results that have been stored here.
        self._has_stored = False
        # The serial numbers of the updates that have been stored or refused here.
        self._done_updates: set[int] = set()
        # The failure of each start, as its task and cycle, that has had an update refused.
        self._failures: dict[tuple[int, int], Outcome] = {}
        # The results that free the lanes of stalled starts: as committed, and as in this cycle.
        self._withheld: list[LaneResult] = []
        self._next_withheld: list[LaneResult] = []

    # In every cycle

    def record(self, transaction: Transaction, stored: Unstored, lanes: OwnedLanes) -> Recorded:
        """Store what is left of the results and updates, and free their lanes."""
        results = list(stored.results.values())
        updates = [each for key, each in stored.updates.items() if key not in self._done_updates]
        if self._has_stored or self._failures:
            results = self._still_open(transaction.session, results)
        recorded = recording.record(transaction, self._processor_id, results, updates)
        results += self._withheld
        stalled = self._stalls.lanes
        self._next_withheld = [r for r in results if r.claim.lane in stalled] if stalled else []
        lanes.free(r for r in results if r.claim.lane not in stalled)
        earlier = self._recorded
        return Recorded(earlier.completed + recorded.completed, earlier.changes + recorded.changes)

    def note_commit(self, request: CycleRequest, stored: Unstored) -> None:
        """Forget what a cycle has committed and reported."""
        self._recorded = Recorded([], [])
        self.ticks = {}
        self._withheld = self._next_withheld
        if stored is request.unstored:
            self._has_stored = False
            self._done_updates.clear()
        for result in stored.results.values() if self._failures else ():
            for row in result.started:
                self._failures.pop((row.id, result.claim.cycle), None)

    # After a refusal

    def isolate(self, work: CycleWork) -> bool:
        """Go through a refused cycle's phases. Return whether any had something to blame."""
        request = work.request
        blamed = self._store_updates(work.stored)
        blamed += self._store_results(work.stored)
        blamed += self._dry_run_takeovers()
        blamed += self._run_timers(request)
        blamed += self._dry_run_waking()
        blamed += self._fire_schedules(request)
        blamed += self._dry_run_unparking(work)
        blamed += self._dry_run_claims(work)
        return blamed > 0

    def _store_updates(self, stored: Unstored) -> int:
        def write(keys: Sequence[int]) -> None:
            updates = [stored.updates[key] for key in keys]
            self._attempts().commit(lambda t: recording.write_updates(t.session, updates))

        refused = isolate([key for key in stored.updates if key not in self._done_updates], write)
        for key, error in refused:
            self._blame_update(stored.updates[key], error)
        self._done_updates.update(stored.updates)
        return len(refused)

    def _blame_update(self, update: TaskUpdate, error: Refused) -> None:
        """Make the start that sent an update fail once it ends. Until then it is still running."""
        is_meta = isinstance(update, MetaUpdate)
        sender = (isinstance(update, MetaUpdate) and update.set_by) or update.task_id
        what = "its update of meta_data" if is_meta else "its progress"
        for start in self._attempts().dry_run(
            lambda t: recording.open_starts(t.session, self._processor_id, [sender])
        ):
            self._failures.setdefault(start, execution.refused(what, error, final=False))

    def _store_results(self, stored: Unstored) -> int:
        results = list(stored.results.values())
        if not results:
            return 0
        still_open = self._attempts().dry_run(lambda t: self._still_open(t.session, results))
        self._has_stored = True
        refused = isolate(
            [piece for each in still_open for piece in _one_by_one(each)], self._store
        )
        for piece, error in refused:
            (row,) = piece.started or piece.unstarted
            outcome = next(iter(piece.outcomes), None)
            what = "its outcome" if outcome else "handing it back unstarted"
            store = partial(self._store_for_changes, piece)
            change = RefusedChange(row.id, what, error, self._processor_id, outcome, store)
            self._fail(change, partial(self._store, [piece]), piece.claim.lane)
        return len(refused)

    def _store(self, pieces: Sequence[LaneResult]) -> None:
        recorded = self._attempts().commit(partial(self._record_open, pieces))
        self._recorded.completed.extend(recorded.completed)
        self._recorded.changes.extend(recorded.changes)

    def _record_open(self, pieces: Sequence[LaneResult], transaction: Transaction) -> Recorded:
        """Record those of the pieces that are still open: a commit's reply may have been lost."""
        ids = [row.id for piece in pieces for row in piece.started or piece.unstarted]
        starts = recording.open_starts(transaction.session, self._processor_id, ids)
        still_open = [
            piece
            for piece, task_id in zip(pieces, ids, strict=True)
            if (task_id, piece.claim.cycle) in starts
        ]
        return recording.record(transaction, self._processor_id, still_open, [])

    def _store_for_changes(self, piece: LaneResult, transaction: Transaction) -> Changes:
        completed, changes = self._record_open([piece], transaction)
        return [recording.completion(row, outcome) for row, outcome in completed] + changes

    def _dry_run_takeovers(self) -> int:
        def take_over(ids: Sequence[int]) -> None:
            self._attempts().dry_run(partial(takeovers.take_over, ids=ids))

        pending = self._attempts().dry_run(lambda t: takeovers.pending(t.session))
        refused = isolate([i for i in pending if i not in self._stalls.task_ids], take_over)
        return self._fail_each(refused, "taking over its unique_key", take_over)

    def _run_timers(self, request: CycleRequest) -> int:
        attempts, skipped = self._attempts(), self._stalls.task_ids

        def expire(ids: Sequence[int]) -> None:
            self._recorded.changes.extend(self._attempts().commit(partial(timers.expire, ids=ids)))

        overdue = attempts.dry_run(lambda t: timers.overdue(t, skip_locked=True, skipped=skipped))
        unexpired = isolate(overdue, expire)
        for task_id, error in unexpired:
            store = partial(timers.expire, ids=[task_id])
            outcome = execution.deadline_passed()
            change = RefusedChange(
                task_id, "ending it at its deadline", error, None, outcome, store
            )
            self._fail(change, partial(expire, [task_id]))

        def time_to_promote(transaction: Transaction) -> float:
            next_due = timers.next_timers(transaction.session, skipped).next_due
            return max(next_due or 0, transaction.now) if request.skip_delay else transaction.now

        def promote(ids: Sequence[int]) -> None:
            self._attempts().commit(partial(transitions.promote, ids=ids, until=until))

        until = attempts.dry_run(time_to_promote)
        due = attempts.dry_run(lambda t: timers.due(t, until, skip_locked=True, skipped=skipped))
        return len(unexpired) + self._fail_each(isolate(due, promote), "making it ready", promote)

    def _dry_run_waking(self) -> int:
        def wake(ids: Sequence[int]) -> None:
            self._attempts().dry_run(partial(transitions.wake, ids=ids))

        signalled = self._attempts().dry_run(lambda t: waking.signalled_tasks(t.session))
        refused = isolate(sorted(signalled - self._stalls.task_ids), wake)
        return self._fail_each(refused, "making it ready", wake)

    def _fire_schedules(self, request: CycleRequest) -> int:
        count = 0
        for name in (
            [] if request.closing else sorted(self._scheduler.firing - self._stalls.schedules)
        ):
            if error := self._fire(name):
                message = f'cannot fire the schedule "{name}": its task was refused by {error}'
                retry = partial(lambda each: self._fire(each) is None, name)
                self._stalls.add(name, Stall(Problem("schedule", message), retry))
                count += 1
        return count

    def _fire(self, name: str) -> Refused | None:
        try:
            self.ticks |= self._attempts().commit(partial(self._scheduler.fire, names=[name]))
        except Refused as error:
            self._scheduler.forget_ticks()
            return error
        return None

    def _dry_run_unparking(self, work: CycleWork) -> int:
        def unpark(ids: Sequence[int]) -> None:
            self._attempts().dry_run(lambda t: assign(t.session, ids, parked=False))

        names = (self._scheduler.unparking | _idle_categories(work)) - self._stalls.categories
        parked = self._attempts().dry_run(lambda t: blocking.parked_in(t.session, names))
        return self._fail_each(isolate(parked, unpark), "making it ready", unpark)

    def _dry_run_claims(self, work: CycleWork) -> int:
        """Try the claims that were planned or, if it came to no plan, reading the candidates."""
        settings, plan = work.request.settings, work.plan
        claimant = Claimant(self._processor_id, settings.name, 0) if plan else None
        if plan:
            chosen = (pair for batch in (plan.shared, *plan.batches) for pair in batch)
            ids = [row.id for _, rows in chosen for row in rows]
        else:
            names, depth = _idle_categories(work), settings.processor.batch_size
            ids = self._attempts().dry_run(lambda t: claiming.first_ready(t.session, names, depth))
        accepted: list[int] = []

        def claim(some: Sequence[int]) -> None:
            self._attempts().dry_run(partial(claiming.claim_by_id, ids=some, claimant=claimant))

        def claim_with_earlier(some: Sequence[int]) -> None:
            # A unique index can refuse two claims together, and neither alone.
            claim([*accepted, *some])
            accepted.extend(some)

        refused = isolate([i for i in ids if i not in self._stalls.task_ids], claim_with_earlier)
        return self._fail_each(refused, "its start", claim)

    def _fail_each(
        self, refused: list[tuple[int, Refused]], what: str, redo: Callable[[Sequence[int]], None]
    ) -> int:
        for task_id, error in refused:
            self._fail(RefusedChange(task_id, what, error), partial(redo, [task_id]))
        return len(refused)

    def _fail(
        self, change: RefusedChange, redo: Callable[[], None], lane: Lane | None = None
    ) -> None:
        """Fail a task, or else stall it until `redo`, or failing it, is no longer refused."""
        if not self._has_failed(change):
            problem = refusals.describe_stall(self._attempts(), change)
            self._stalls.add(
                change.task_id, Stall(problem, partial(self._retry, change, redo), lane)
            )

    def _has_failed(self, change: RefusedChange) -> bool:
        changes = refusals.fail(self._attempts(), change)
        self._recorded.changes.extend(changes or [])
        return changes is not None

    def _retry(self, change: RefusedChange, redo: Callable[[], None]) -> bool:
        # This is asked first. Otherwise a repair just after `redo` would fail the task needlessly.
        can_fail = refusals.can_fail(self._attempts(), change)
        try:
            redo()
        except Refused as error:
            return can_fail and self._has_failed(change._replace(error=error))
        return True

    def _still_open(self, session: Session, results: list[LaneResult]) -> list[LaneResult]:
        """Leave out the starts that are stored or stalled, and fail those with a refused update."""
        ids = [row.id for result in results for row in (*result.started, *result.unstarted)]
        starts = recording.open_starts(
            session, self._processor_id, set(ids) - self._stalls.task_ids
        )
        remaining = []
        for result in results:
            cycle = result.claim.cycle
            ended: list[tuple[TaskRow, Outcome]] = [
                (row, self._outcome_of(row.id, cycle, outcome))
                for row, outcome in zip(result.started, result.outcomes, strict=True)
                if outcome.stored or (row.id, cycle) in starts
            ]
            remaining.append(
                result._replace(
                    started=[row for row, _ in ended],
                    outcomes=[outcome for _, outcome in ended],
                    unstarted=[row for row in result.unstarted if (row.id, cycle) in starts],
                )
            )
        return remaining

    def _outcome_of(self, task_id: int, cycle: int, reported: Outcome) -> Outcome:
        failure = self._failures.get((task_id, cycle))
        has_gone_well = reported.kind in (OutcomeKind.RETURNED, *execution.POSTPONING)
        if failure and has_gone_well and not reported.stored:
            return failure._replace(duration=reported.duration)
        return reported


def _one_by_one(result: LaneResult) -> list[LaneResult]:
    """Split a result into one for each task that the processor has to store."""
    claim = result.claim
    ended = zip(result.started, result.outcomes, strict=True)
    pieces = [
        LaneResult(claim, [row], [outcome], []) for row, outcome in ended if not outcome.stored
    ]
    return pieces + [LaneResult(claim, [], [], [row]) for row in result.unstarted]


def _idle_categories(work: CycleWork) -> set[str]:
    """Return the categories that a cycle was reading, if it was refused before it had a plan."""
    return set() if work.plan else {name for name, _ in work.lanes.idle}
