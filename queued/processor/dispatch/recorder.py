"""Stores what the workers have reported, as the first step of a cycle."""

from collections.abc import Container, Sequence

from queued.domain import execution
from queued.domain.batch import LaneResult, MetaUpdate, StatusChange, TaskUpdate
from queued.domain.execution import Outcome, OutcomeKind
from queued.errors import Refused
from queued.processor.dispatch.contention import LOCKED_RETRY
from queued.processor.dispatch.cycle import Applied, Cycle, CycleResult
from queued.processor.dispatch.steps import Step
from queued.store.session import Session
from queued.store.tasks import recording
from queued.store.tasks.refusals import RefusedChange
from queued.store.transaction import Transaction

Report = LaneResult | TaskUpdate


class Recorder(Step[Report]):
    """Stores results and updates. After a refusal, it leaves out what has been dealt with."""

    def __init__(self, processor_id: int) -> None:
        self._processor_id = processor_id
        # True while the result buffer may hold results that were stored outside a cycle.
        self.must_check = False
        self._refused_updates: set[TaskUpdate] = set()
        # By task, the failure of the running start that has had an update refused.
        self._failures: dict[int, Outcome] = {}

    def is_due(self, cycle: Cycle) -> bool:
        return any(cycle.request.unstored)

    def next_at(self, cycle: Cycle) -> float | None:
        has_left_some = self.is_due(cycle) and cycle.stored is not cycle.request.unstored
        return cycle.transaction.now + LOCKED_RETRY if has_left_some else None

    def find(self, cycle: Cycle) -> list[Report]:
        session = cycle.transaction.session
        cycle.stored = cycle.contention.storable(session, cycle.request.unstored)
        results = list(cycle.stored.results.values())
        if cycle.stalled.lanes:
            results = self._still_open(session, results, cycle.stalled.tasks)
        updates = cycle.stored.updates.values()
        return [*(each for each in updates if each not in self._refused_updates), *results]

    def apply(self, transaction: Transaction, items: Sequence[Report]) -> Applied:
        results = [each for each in items if isinstance(each, LaneResult)]
        updates = [each for each in items if not isinstance(each, LaneResult)]
        if self.must_check or self._failures:
            results = self._still_open(transaction.session, results, ())
        return Applied(*recording.record(transaction, self._processor_id, results, updates))

    def split(self, items: Sequence[Report]) -> list[Report]:
        pieces: list[Report] = []
        for item in items:
            if not isinstance(item, LaneResult):
                pieces.append(item)
                continue
            ended = zip(item.started, item.outcomes, strict=True)
            pieces += (LaneResult(item.claim, [r], [o], []) for r, o in ended if not o.stored)
            pieces += (LaneResult(item.claim, [], [], [row]) for row in item.unstarted)
        return pieces

    def blame(self, item: Report, error: Refused) -> RefusedChange | None:
        if not isinstance(item, LaneResult):
            self._blame_update(item, error)
            return None
        (row,) = item.started or item.unstarted
        outcome = next(iter(item.outcomes), None)
        what = "its outcome" if outcome else "handing it back unstarted"

        def store(transaction: Transaction) -> list[StatusChange]:
            applied = self.apply(transaction, [item])
            return [recording.completion(*each) for each in applied.completed] + applied.changes

        holder = self._processor_id
        return RefusedChange(row.id, what, error, holder, outcome, store, item.claim.lane)

    def note_commit(self, result: CycleResult) -> None:
        """Forget what a cycle has committed, which now leaves the result buffer."""
        if result.stored == result.request.unstored:
            self.must_check = False
            self._refused_updates.clear()
        for each in result.stored.results.values() if self._failures else ():
            for row in each.started:
                self._failures.pop(row.id, None)

    def _blame_update(self, update: TaskUpdate, error: Refused) -> None:
        """Make the start that sent an update fail once it ends. Until then it is still running."""
        self._refused_updates.add(update)
        sender, what = update.task_id, "its progress"
        if isinstance(update, MetaUpdate):
            sender, what = update.set_by or update.task_id, "its update of meta_data"
        self._failures.setdefault(sender, execution.refused(what, error, final=False))

    def _still_open(
        self, session: Session, results: list[LaneResult], stalled: Container[int]
    ) -> list[LaneResult]:
        """Leave out the starts that are stored or stalled, and fail those with a refused update."""
        rows = (row for result in results for row in (*result.started, *result.unstarted))
        ids = [row.id for row in rows if row.id not in stalled]
        starts = recording.open_starts(session, self._processor_id, ids)
        remaining = []
        for claim, started, outcomes, unstarted, frees_lane in results:
            ended = {
                row: self._outcome_of(row.id, outcome)
                for row, outcome in zip(started, outcomes, strict=True)
                if outcome.stored or (row.id, claim.cycle) in starts
            }
            held = [row for row in unstarted if (row.id, claim.cycle) in starts]
            remaining.append(LaneResult(claim, [*ended], [*ended.values()], held, frees_lane))
        return remaining

    def _outcome_of(self, task_id: int, reported: Outcome) -> Outcome:
        failure = self._failures.get(task_id)
        has_gone_well = reported.kind in (OutcomeKind.RETURNED, *execution.POSTPONING)
        if failure and has_gone_well and not reported.stored:
            return failure._replace(duration=reported.duration)
        return reported
