"""Runs one dispatch cycle, and finds out what became of one whose connection broke."""

from collections.abc import Set
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic
from typing import NamedTuple

from queued.domain.batch import Batch
from queued.domain.rules import Rules
from queued.errors import Conflict, DatabaseError, Refused
from queued.processor.dispatch.contention import LOCKED_RETRY, LockContention
from queued.processor.dispatch.isolator import CycleWork, Isolator
from queued.processor.dispatch.messages import CycleRequest, CycleResult
from queued.processor.dispatch.owned_lanes import OwnedLanes
from queued.processor.dispatch.planner import Cycle, Plan, Planner
from queued.processor.dispatch.rate_limiter import skip_closures
from queued.processor.dispatch.read_ahead import ReadAhead
from queued.processor.dispatch.scheduler import Scheduled, Scheduler
from queued.processor.dispatch.stalls import Stalls
from queued.processor.lease.heartbeat import DISPATCH, Lease
from queued.processor.results import Unstored
from queued.reports.types import Problem
from queued.store.database import DedicatedConnection
from queued.store.processors import leases
from queued.store.processors.leases import QueueSnapshot
from queued.store.session import Session
from queued.store.tasks import claiming
from queued.store.tasks.claiming import Claimant
from queued.store.tasks.recording import Recorded
from queued.store.tasks.refusals import Attempts
from queued.store.transaction import Transaction

# A refusal about a row that the cycle itself made has no task to blame until that row is stored.
_MOST_UNEXPLAINED = 3
_NO_PARKING_SECONDS = 60.0


class _Timing(NamedTuple):
    """Holds what the fence's reply says about time. See CycleResult."""

    clock_offset: float
    round_trip: float


class _Phases(NamedTuple):
    """Holds what each phase of a cycle has returned."""

    stored: Unstored
    recorded: Recorded
    scheduled: Scheduled
    plan: Plan
    # Those for the shared workers, and then each batch.
    claims: list[Batch]


class Dispatcher:
    """Runs the dispatch cycles of one lease. One thread at a time uses it."""

    def __init__(self, connection: DedicatedConnection, lease: Lease) -> None:
        self._connection = connection
        self._database = connection.database
        self._lease = lease
        self._options = lease.transaction_options(DISPATCH)
        self._contention = LockContention(self._database.backend.capabilities.row_locks)
        self._stalls = Stalls()
        self._contention.stalled = self._stalls.categories
        self._scheduler = Scheduler(self._contention, self._stalls)
        self._isolator = Isolator(lease.id, self._attempts, self._scheduler, self._stalls)
        self._rules = Rules()
        # How many cycles in a row were refused with no task or schedule to blame.
        self._unexplained = 0
        self._no_parking_until = 0.0
        self._planner = Planner(self._contention)
        # The lanes as of the last commit, and the number of the latest cycle.
        self._lanes = OwnedLanes(lease.id)
        self._cycle = 0
        self._connection_lost = False
        # A cycle whose COMMIT was sent, and not answered.
        self._in_doubt: tuple[CycleResult, OwnedLanes] | None = None

    @property
    def is_in_doubt(self) -> bool:
        return self._in_doubt is not None

    def problems(self) -> list[Problem]:
        """Describe the work that has stalled."""
        return self._stalls.problems() + self._contention.problems()

    def stall_of(self, task_id: int) -> Problem | None:
        return self._stalls.problem_of(task_id)

    def run_cycle(self, request: CycleRequest) -> CycleResult:
        """Store the request's results and claim new work.

        After a DatabaseError, call it again. The result may then be that of the earlier request,
        whose commit went through after all.
        """
        try:
            recovered = self._recover()
            if recovered:
                return recovered
            self._rules = request.settings.rules
            if self._stalls.retry_if_due():
                self._planner.search_again()
            return self._run_past_refusals(request)
        except DatabaseError as error:
            self._planner.note_rollback()
            self._scheduler.forget_ticks()
            if isinstance(error, Conflict):
                self._contention.note_conflict()
            else:
                self._connection_lost = True
            raise

    def _run_past_refusals(self, request: CycleRequest) -> CycleResult:
        """Run a cycle. If the database refuses it, deal with the cause, and run it again.

        That second run claims nothing, so a run of refused claims does not hold up any outcomes.
        """
        work = CycleWork(request, self._lanes.copy())
        while True:
            try:
                with self._connection.session() as session:
                    result = self._run(session, work)
                break
            except Refused:
                self._in_doubt = None  # A refused commit has certainly not happened.
                self._no_parking_until = monotonic() + _NO_PARKING_SECONDS
                self._planner.note_rollback()
                self._scheduler.forget_ticks()
                self._unexplained = 0 if self._isolator.isolate(work) else self._unexplained + 1
                if self._unexplained > _MOST_UNEXPLAINED:
                    raise
                work = CycleWork(replace(request, capacity=0, slots=0), self._lanes.copy())
        if work.request is request:
            self._unexplained = 0
            return result
        return replace(result, request=request, searching=True)

    def _run(self, session: Session, work: CycleWork) -> CycleResult:
        """Run the phases of one cycle, in one transaction, and note in `work` what it tries."""
        # 1. Fence: from here on, no other processor can take over until the transaction ends.
        request, lanes = work.request, work.lanes
        transaction, snapshot, read_ahead, timing = self._begin(session, request)

        # 2. Record: store the outcomes, which frees their lanes.
        stored = work.stored = self._contention.storable(session, request.unstored)
        results = stored.results.values()
        recorded = self._isolator.record(transaction, stored, lanes)
        self._planner.learn(results, transaction.rules)

        # 3. Schedule: promote due tasks, expire deadlines, fire schedules.
        scheduled = self._scheduler.run(transaction, snapshot, request, recorded, lanes)
        if request.skip_delay and skip_closures(transaction, snapshot.next_due):
            scheduled = scheduled._replace(promoted=True)
        made_work = scheduled.made_work or _may_have_made_work(recorded)
        known = {} if made_work or snapshot.parked else read_ahead.result()
        # When the last task ends, look once more: it may have added tasks without a wake-up.
        if request.woken or made_work or (results and not lanes.busy and not any(known.values())):
            self._planner.search_again()

        # 4. Plan: take lanes and choose their next tasks. None may overtake a task that is due.
        can_start = request if scheduled.caught_up else replace(request, capacity=0, slots=0)
        cycle = Cycle(
            transaction, snapshot, can_start, lanes, known, results, scheduled.promoted_ids
        )
        plan = work.plan = self._planner.plan(cycle)

        # 5. Claim: mark the chosen tasks as Processing.
        claimant = Claimant(self._lease.id, request.settings.name, self._cycle)
        chosen = [plan.shared, *plan.batches]
        claims = claiming.claim(transaction, claimant, chosen, check_now=self._contention.is_recent)
        if request.peers and (made_work or plan.released_work):
            self._database.notify(session, self._lease.token)

        # 6. Commit.
        phases = _Phases(stored, recorded, scheduled, plan, claims)
        result = self._result(cycle._replace(request=request), phases, timing)
        self._commit(transaction, result, lanes)
        return result

    def _result(self, cycle: Cycle, phases: _Phases, timing: _Timing) -> CycleResult:
        """Describe a cycle as it will be once it has committed."""
        stored, recorded, scheduled, plan, (shared, *batches) = phases
        next_at = _next_cycle_at(cycle.snapshot.now, cycle.request, stored, scheduled, plan)
        return CycleResult(
            request=cycle.request,
            clock_offset=timing.clock_offset,
            stored=stored,
            completed=recorded.completed,
            changes=[*recorded.changes, *scheduled.changes],
            ticks={**scheduled.ticks, **self._isolator.ticks},
            batches=batches,
            shared=shared,
            cancelled=self._cancelled(cycle, recorded, scheduled),
            promoted=scheduled.promoted,
            next_at=min(next_at - timing.clock_offset, self._stalls.retry_at),
            searching=plan.searching or (scheduled.unfinished and not cycle.owned.busy),
            starved=plan.starved,
            wants_slots=plan.wants_slots,
            throttled=plan.throttled,
            round_trip=timing.round_trip,
        )

    def _begin(
        self, session: Session, request: CycleRequest
    ) -> tuple[Transaction, QueueSnapshot, ReadAhead, _Timing]:
        """Begin the transaction, and write the cycle's number. A takeover raises LeaseLost."""
        backend = self._database.backend
        self._cycle += 1
        began = monotonic()
        backend.begin(session, self._options)
        read_ahead = self._planner.read_ahead(session, request)
        snapshot = leases.open_cycle(session, self._lease.id, self._cycle)
        answered = monotonic()
        may_park = self._no_parking_until <= answered
        transaction = Transaction(session, backend, self._rules, snapshot.now, may_park=may_park)
        return transaction, snapshot, read_ahead, _Timing(snapshot.now - answered, answered - began)

    def _attempts(self) -> Attempts:
        """Return how to run work outside a cycle, with the same fence against a takeover."""
        fence = partial(leases.last_committed, processor_id=self._lease.id)
        return Attempts(self._connection, self._options, self._rules, fence)

    def _cancelled(self, cycle: Cycle, recorded: Recorded, scheduled: Scheduled) -> Set[int]:
        """Return the running tasks that were cancelled, on request or by a relative's failure."""
        changes = [*recorded.changes, *scheduled.changes]
        if cycle.snapshot.stopping or any(
            change.status in ("Error", "Cancelled") for change in changes
        ):
            return leases.to_stop(cycle.transaction.session, self._lease.id)
        return frozenset()

    def _commit(self, transaction: Transaction, result: CycleResult, lanes: OwnedLanes) -> None:
        """End the transaction. What we believe about our lanes changes only once that is sure."""
        if transaction.has_written or lanes.held != self._lanes.held:
            self._in_doubt = result, lanes
            transaction.session.script("COMMIT")
            self._in_doubt = None
        else:
            transaction.backend.end_idle(transaction.session)
        self._lanes = lanes
        self._isolator.note_commit(result.request, result.stored)

    def _recover(self) -> CycleResult | None:
        """Return the result of the last cycle if its commit went through, unknown to us."""
        if self._connection_lost:
            with self._connection.session() as session:
                # The server may not have noticed that the old connection is gone.
                self._database.backend.end_transactions(session, [self._lease.token + DISPATCH])
            self._connection_lost = False
        if self._in_doubt is None:
            return None
        with self._connection.transaction(self._options) as session:
            committed = leases.last_committed(session, self._lease.id) == self._cycle
        result, lanes = self._in_doubt
        self._in_doubt = None
        if not committed:
            return None
        self._lanes = lanes
        self._isolator.note_commit(result.request, result.stored)
        return replace(result, recovered=True, searching=True)


def _may_have_made_work(recorded: Recorded) -> bool:
    """Tell whether a task may have become ready in a lane other than those that were freed."""
    return bool(recorded.changes) or any(row.parent_id for row, _ in recorded.completed)


def _next_cycle_at(
    now: float, request: CycleRequest, stored: Unstored, scheduled: Scheduled, plan: Plan
) -> float:
    """Return when time alone calls for another cycle, on the database's clock."""
    retry_at = inf if stored is request.unstored else now + LOCKED_RETRY
    return min(retry_at, scheduled.next_at, plan.next_at)
