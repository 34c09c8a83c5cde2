"""Runs one dispatch cycle, and finds out what became of one whose connection broke."""

from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from queued.errors import Conflict, DatabaseError, Refused
from queued.processor.dispatch.contention import LockContention
from queued.processor.dispatch.cycle import Applied, Cycle, CycleRequest, CycleResult, Outlook
from queued.processor.dispatch.owned_lanes import OwnedLanes
from queued.processor.dispatch.planner import Planner
from queued.processor.dispatch.rebalancer import OFFER_SUFFIX
from queued.processor.dispatch.recorder import Recorder
from queued.processor.dispatch.refusals import Refusals
from queued.processor.dispatch.steps import (
    CheckKeys,
    DeliverSignals,
    Expire,
    FireSchedules,
    Promote,
    ReviewLimits,
    Step,
    TakeOverKeys,
)
from queued.processor.dispatch.survey import Survey
from queued.processor.lease.heartbeat import DISPATCH, Lease
from queued.reports.types import Problem
from queued.store.categories import limit_values
from queued.store.database import DedicatedConnection
from queued.store.processors import leases, snapshot
from queued.store.session import Session
from queued.store.tasks import claiming
from queued.store.tasks.claiming import Claimant
from queued.store.tasks.refusals import Attempts
from queued.store.transaction import Transaction

# So many cycles in a row may be refused with nothing to blame, before that counts as an outage.
_MOST_UNEXPLAINED = 3


class Dispatcher:
    """Runs the dispatch cycles of one lease. One thread at a time uses it."""

    def __init__(self, connection: DedicatedConnection, lease: Lease) -> None:
        self._connection = connection
        self._database = connection.database
        self._lease = lease
        self._options = lease.transaction_options(DISPATCH)
        self._contention = LockContention(self._database.backend.capabilities.row_locks)
        self._recorder = Recorder(lease.id)
        self._schedules = FireSchedules()
        self._steps: list[Step[Any]] = [
            self._recorder,
            CheckKeys(),
            TakeOverKeys(),
            Expire(),
            DeliverSignals(),
            Promote(),
            self._schedules,
            ReviewLimits(),
        ]
        self._planner = Planner()
        self._horizons = snapshot.no_horizons()
        self._survey = Survey(self._horizons)
        self._refusals = Refusals(self._attempts)
        self._unexplained = 0
        # The lanes as of the last commit, and the latest cycle with its number.
        self._lanes = OwnedLanes(lease.id)
        self._cycle: Cycle | None = None
        self._number = 0
        self._round_trip = inf
        self._connection_lost = False
        # A cycle whose COMMIT was sent, and not answered.
        self._in_doubt: tuple[CycleResult, OwnedLanes] | None = None

    @property
    def is_in_doubt(self) -> bool:
        return self._in_doubt is not None

    def problems(self) -> list[Problem]:
        """Describe the work that has stalled."""
        return self._refusals.problems() + self._contention.problems()

    def run_cycle(self, request: CycleRequest) -> CycleResult:
        """Store the request's results and claim new work.

        After a DatabaseError, call it again. The result may then be that of the earlier request,
        whose commit went through after all.
        """
        try:
            return self._recover() or self._run_past_refusals(request)
        except DatabaseError as error:
            self._note_rollback()
            if isinstance(error, Conflict):
                self._contention.note_conflict()
            else:
                self._connection_lost = True
            raise

    def _run(self, session: Session, request: CycleRequest) -> CycleResult:
        """Run one cycle, in one transaction."""
        # 1. Fence: from here on, no other processor can take over until the transaction ends.
        self._number += 1
        sent = monotonic()
        self._database.backend.begin(session, self._options)
        read_ahead = self._planner.read_ahead(session, request, self._horizons)
        values = limit_values.read_soon(session, request.settings.rules.limits)
        cycle = self._cycle = self._fence(session, request, sent)
        cycle.limits = request.settings.rules.limits_with(values())
        self._survey.begin(session)

        # 2. Store the outcomes, which frees their lanes, and do what time calls for.
        is_behind = self._take_steps(cycle)
        cycle.lanes.free(cycle.stored.results.values(), cycle.stalled.lanes)

        # 3. Plan: take lanes, and choose their next tasks. None may overtake a task that is due.
        plan = self._planner.plan(cycle, {} if is_behind else request.room, read_ahead)

        # 4. Claim: mark the chosen tasks as Processing.
        check_now = self._contention.is_recent
        batches = claiming.claim(cycle.transaction, self._claimant(cycle), plan.batches, check_now)
        if request.peers and plan.has_work_for_peers:
            suffix = OFFER_SUFFIX if plan.has_offer else ""
            self._database.notify(session, self._lease.token + suffix)

        # 5. Commit.
        stopping = leases.to_stop(session, self._lease.id) if cycle.snapshot.stopping else set()
        outlook = self._outlook(cycle, plan.outlook)
        timing = cycle.transaction.now - cycle.began, cycle.round_trip, monotonic() - sent
        result = CycleResult(
            request, cycle.stored, cycle.applied, batches, stopping, outlook, *timing
        )
        self._commit(cycle, result)
        return result

    def _fence(self, session: Session, request: CycleRequest, sent: float) -> Cycle:
        """Write the cycle's number, and read the snapshot. A takeover raises LeaseLost."""
        seen = leases.open_cycle(session, self._lease.id, self._number, self._horizons)
        began = monotonic()
        self._round_trip = min(self._round_trip, began - sent)
        transaction = Transaction(session, session.backend, request.settings.rules, seen.now)
        lanes, stalled = self._lanes.copy(), self._refusals.stalled
        cycle = Cycle(
            transaction,
            seen,
            self._horizons,
            self._survey,
            request,
            lanes,
            self._contention,
            stalled,
            began,
            self._round_trip,
        )
        cycle.applied.add(self._refusals.applied)
        return cycle

    def _take_steps(self, cycle: Cycle) -> bool:
        """Take the steps that are due. Return whether one that must catch up has not."""
        is_behind = False
        for step in self._steps:
            if not step.is_due(cycle) or (is_behind and step.must_catch_up):
                continue
            if items := step.find(cycle):
                applied = step.apply(cycle.transaction, items)
                cycle.applied.add(applied)
                is_behind |= applied.has_more and step.must_catch_up
                if applied.has_moved:
                    cycle.snapshot = snapshot.read_again(cycle.transaction.session, cycle.horizons)
            elif step.must_catch_up and not cycle.stalled.tasks:
                self._contention.note_conflict()  # Someone else has its tasks locked.
        return is_behind

    def _outlook(self, cycle: Cycle, planned: Outlook) -> Outlook:
        """Add the steps' needs to the planner's. While one has work, the queue is not empty."""
        steps_at = min(cycle.monotonic(step.next_at(cycle)) for step in self._steps)
        has_more = cycle.applied.has_more or steps_at <= cycle.began
        next_at = min(
            cycle.began if has_more else steps_at, planned.next_at, self._refusals.retry_at
        )
        searching = planned.searching or (has_more and not cycle.lanes.busy)
        return Outlook(next_at, searching, planned.short, planned.throttled)

    def _commit(self, cycle: Cycle, result: CycleResult) -> None:
        """End the transaction. What we believe about our lanes changes only once that is sure."""
        transaction = cycle.transaction
        if transaction.has_written or cycle.lanes.held != self._lanes.held:
            self._in_doubt = result, cycle.lanes
            transaction.session.script("COMMIT")
            self._in_doubt = None
        else:
            transaction.backend.end_idle(transaction.session)
        self._note_commit(result, cycle.lanes)

    def _note_commit(self, result: CycleResult, lanes: OwnedLanes) -> None:
        self._lanes = lanes
        self._survey.note_commit()
        self._recorder.note_commit(result)
        self._refusals.applied = Applied()

    def _note_rollback(self) -> None:
        self._planner.note_rollback()
        self._schedules.scheduler.note_rollback()

    def _run_past_refusals(self, request: CycleRequest) -> CycleResult:
        """Run a cycle. If the database refuses it, deal with the cause, and run it again.

        That second run claims nothing, so a run of refused claims does not hold up any outcomes.
        """
        self._recorder.must_check |= bool(self._refusals.stalled.lanes)
        if self._refusals.retry_if_due():
            self._planner.search_again()
        attempt = request
        while True:
            try:
                with self._connection.session() as session:
                    result = self._run(session, attempt)
                break
            except Refused:
                if not self._isolate():
                    raise
                attempt = replace(request, room={})
        if attempt is request:
            self._unexplained = 0
            return result
        return replace(result, request=request, outlook=result.outlook._replace(searching=True))

    def _isolate(self) -> bool:
        """Deal with the refusal of the latest cycle. Return whether another try is worth it."""
        self._in_doubt = None  # A refused commit has certainly not happened.
        self._recorder.must_check = True
        self._note_rollback()
        cycle = self._cycle
        is_explained = cycle and self._refusals.isolate(cycle, self._steps, self._claimant(cycle))
        self._note_rollback()
        if not is_explained:
            self._planner.stop_parking()
        self._unexplained = 0 if is_explained else self._unexplained + 1
        return self._unexplained <= _MOST_UNEXPLAINED

    def _recover(self) -> CycleResult | None:
        """Return the result of the last cycle if its commit went through, unknown to us."""
        if self._connection_lost:
            with self._connection.session() as session:
                # The server may not have noticed that the old connection is gone.
                self._database.backend.end_transactions(session, [self._lease.token + DISPATCH])
            self._connection_lost = False
            self._round_trip = inf
            # After a failover, the numbers of transactions that were lost are given out again.
            self._horizons = snapshot.no_horizons()
            self._survey = Survey(self._horizons)
        if self._in_doubt is None:
            return None
        with self._connection.transaction(self._options) as session:
            committed = leases.last_committed(session, self._lease.id) == self._number
        result, lanes = self._in_doubt
        self._in_doubt = None
        if not committed:
            return None
        self._note_commit(result, lanes)
        return replace(result, recovered=True, outlook=result.outlook._replace(searching=True))

    def _claimant(self, cycle: Cycle) -> Claimant:
        return Claimant(self._lease.id, cycle.request.settings.name, self._number)

    def _attempts(self) -> Attempts:
        """Return how to run work outside a cycle, with the same fence against a takeover."""
        assert self._cycle
        fence = partial(leases.last_committed, processor_id=self._lease.id)
        return Attempts(self._connection, self._options, self._cycle.transaction.rules, fence)
