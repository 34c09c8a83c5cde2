"""The transaction of a turn, and what to do when its end is in doubt."""

from time import monotonic

from queued.model.errors import Conflict, DatabaseError
from queued.processor.dispatch.candidates import CandidateReader
from queued.processor.dispatch.contention import LOCKED_RETRY, LockContention
from queued.processor.dispatch.messages import CycleRequest, CycleResult
from queued.processor.dispatch.owned_lanes import OwnedLanes
from queued.processor.dispatch.planner import Plan, Planner
from queued.processor.dispatch.scheduler import Scheduler
from queued.store.backends.base import TransactionOptions
from queued.store.connection import DedicatedConnection
from queued.store.coordination import processors
from queued.store.coordination.processors import ProcessorInfo, QueueSnapshot
from queued.store.session import Session
from queued.store.tasks import claiming, recording
from queued.store.tasks.lifecycle import Transaction

# A turn that moved timers has not seen the next one.
_SECOND_GLANCE = 0.02


class Dispatcher:
    """Lives as long as one lease. Used by one thread at a time."""

    def __init__(
        self,
        link: DedicatedConnection,
        me: int,
        identity: ProcessorInfo,
        patience: TransactionOptions,
    ) -> None:
        self.me = me
        self._link = link
        self._identity = identity
        self._patience = patience
        self._caution = LockContention()
        self._clockwork = Scheduler(self._caution, has_chores=bool(identity.workers))
        self._planner = Planner(me, identity, self._caution.locked)
        self._holdings = OwnedLanes()
        self._number = 0
        self._broke_off = False
        self._in_doubt: tuple[CycleResult, OwnedLanes] | None = None

    @property
    def is_in_doubt(self) -> bool:
        return self._in_doubt is not None

    def turn(self, demand: CycleRequest) -> CycleResult:
        """After an error, ask again: the answer's `demand` says what has been stored."""
        try:
            return self._reconcile() or self._transact(demand)
        except DatabaseError as error:
            self._planner.scan.wake()
            self._clockwork.forget_ticks()
            if isinstance(error, Conflict):
                self._caution.extend()
            else:
                self._broke_off = True
            raise

    def _reconcile(self) -> CycleResult | None:
        if self._broke_off:
            with self._link.session() as session:
                # The server may not have noticed that the old connection is gone.
                self._link.database.backend.end_transactions(session, [self._patience.token or ""])
            self._broke_off = False
        if self._in_doubt is None:
            return None
        with self._link.transaction(self._patience) as session:
            committed = processors.last_committed(session, self.me) == self._number
        (answer, holdings), self._in_doubt = self._in_doubt, None
        if not committed:
            return None
        self._holdings, answer.late, answer.searching = holdings, True, True
        return answer

    def _transact(self, demand: CycleRequest) -> CycleResult:
        backend, holdings = self._link.database.backend, self._holdings.copy()
        self._number += 1
        with self._link.session() as session:
            backend.begin(session, self._patience)
            glance = processors.open_cycle(session, self.me, self._number)
            answer = CycleResult(demand, glance.now, glance.now - monotonic())
            if self._work(session, glance, holdings, answer):
                self._in_doubt = answer, holdings
                session.script("COMMIT")
            else:
                backend.end_idle(session)
        self._holdings, self._in_doubt = holdings, None
        return answer

    def _work(
        self, session: Session, glance: QueueSnapshot, holdings: OwnedLanes, answer: CycleResult
    ) -> bool:
        """False if it has changed nothing."""
        database, planner, demand = self._link.database, self._planner, answer.demand
        changes = Transaction(session, database.backend, demand.setup.rules, glance.now)
        careful = database.backend.capabilities.row_locks and self._caution.is_on
        recorded = self._record(changes, holdings, answer, careful)
        caught_up, timed = self._clockwork.see_to_timers(changes, glance, answer, careful)
        self._clockwork.fire_schedules(session, answer)
        made_work = bool(changes.endings or timed or answer.ticks or _has_sequel(demand))
        # Once all is quiet: a task may have added others, and no wake-up need have come.
        if demand.woken or made_work or (recorded and not holdings.busy):
            planner.scan.wake()
        if self._caution.retry_at <= glance.now:
            self._caution.locked.clear()
            planner.scan.wake()

        name = self._identity.name
        reader = CandidateReader(changes, name, any_parked=bool(glance.parked), careful=careful)
        plan = Plan(changes, glance, demand, holdings, reader)
        if caught_up:  # Or a task that is due could be overtaken.
            planner.choose(plan)
        session.catch_up()
        planner.let_go(plan)
        plan.batches = [[p._replace(cycle=self._number) for p in b] for b in plan.batches]
        parts = [part for batch in plan.batches for part in batch]
        claiming.claim(changes, self.me, name, self._number, parts)
        if glance.stopping or changes.stopping:
            answer.to_stop = processors.to_stop(session, self.me)
        if demand.peers and (made_work or plan.left_work):
            database.notify(session, self._identity.token)
        if reader.met_lock:
            self._caution.met(reader.locked, glance.now)
        self._conclude(plan, answer, again=plan.disturbed or not caught_up, timed=timed)
        seems_empty = demand.slots and not (answer.searching or holdings.busy or careful)
        if glance.parked and seems_empty and self._clockwork.review_parked(session, answer):
            reader.wrote = True
            planner.scan.wake()
        lanes_changed = holdings.pinned != self._holdings.pinned
        return any([recorded, parts, made_work, reader.wrote, plan.disturbed, lanes_changed])

    def _record(
        self, changes: Transaction, holdings: OwnedLanes, answer: CycleResult, careful: bool
    ) -> bool:
        reports = [*self._holdings.deferred_reports, *answer.demand.reports]
        notes = [*self._holdings.deferred_notes, *answer.demand.notes]
        if careful:
            reports, notes = self._caution.defer(changes.session, holdings, reports, notes)
        if not reports and not notes:
            return False
        self._planner.pace.learn(reports, changes.rules.services)
        answer.finished = recording.record(changes, self.me, reports, notes)
        holdings.free(reports)
        return True

    def _conclude(self, plan: Plan, answer: CycleResult, *, again: bool, timed: bool) -> None:
        planner, now = self._planner, answer.now
        careful = self._caution.is_on
        answer.batches, answer.endings = plan.batches, plan.changes.endings
        answer.deferring = bool(plan.holdings.deferred_reports or plan.holdings.deferred_notes)
        if again:
            planner.scan.wake()
            answer.due_by(now + (LOCKED_RETRY if careful else 0))
        if answer.deferring:
            answer.due_by(now + LOCKED_RETRY)
        answer.due_by(self._caution.retry_at)
        if timed or any(ending.status != "Complete" for ending in answer.endings):
            answer.due_by(now + (LOCKED_RETRY if careful else _SECOND_GLANCE))
        stuck = careful and again and not plan.batches
        reopens = planner.throttle.next_at
        answer.throttled = reopens is not None or planner.spread.next_at is not None
        is_open = reopens is not None and reopens <= now
        answer.searching = (is_open or not planner.scan.resting) and not stuck
        answer.due_by(None if is_open else reopens, planner.gate.opens_at, planner.spread.next_at)


def _has_sequel(demand: CycleRequest) -> bool:
    """Whether a parent's hook may be due, or a worker may have stored children by itself."""
    services = demand.setup.rules.services
    firsts = (report.claim.rows[0] for report in demand.reports)
    return any(h.parent_id or services.get(h.model, {}).get("transactional") for h in firsts)
