"""The transaction of a turn, and what to do when its end is in doubt."""

from math import inf
from time import monotonic

from queued.model.batch import Note, Report
from queued.model.errors import Conflict, DatabaseError
from queued.processor.dispatch.holdings import Holdings
from queued.processor.dispatch.lines import LineReader
from queued.processor.dispatch.planning import Plan, Planner
from queued.processor.dispatch.turn import Answer, Demand, Setup
from queued.store import blocks, claiming, recording, schedules, timers, turns
from queued.store.backend import Patience
from queued.store.link import Link
from queued.store.processors import Identity
from queued.store.session import Session
from queued.store.transitions import Transitions
from queued.store.turns import Glance

# After a conflict, turns go round locked rows for this long, rather than wait for them.
_CAREFUL_SECONDS = 5.0
_LOCKED_RETRY = 0.2
# Many locked categories are tried less often, yet before turns cease to be careful.
_LOCKED_PER_SECOND = 1000
_LONGEST_LOCKED_RETRY = 3.0
_REVIEW_INTERVAL = 2.0
# A turn that moved timers has not seen the next one.
_SECOND_GLANCE = 0.02


class Dispatcher:
    """Lives as long as one lease. Used by one thread at a time."""

    def __init__(self, link: Link, me: int, identity: Identity, patience: Patience) -> None:
        self.me = me
        self._link = link
        self._identity = identity
        self._patience = patience
        self._planner = Planner(me, identity)
        self._holdings = Holdings()
        self._number = 0
        self._setup: Setup | None = None
        self._next_ticks: dict[str, float] = {}
        self._careful_until = self._locked_since = self._review_at = 0.0
        self._review_cursor = ""
        self._broke_off = False
        self._in_doubt: tuple[Answer, Holdings] | None = None

    @property
    def is_in_doubt(self) -> bool:
        return self._in_doubt is not None

    def turn(self, demand: Demand) -> Answer:
        """After an error, ask again: the answer's `demand` says what has been stored."""
        try:
            return self._reconcile() or self._transact(demand)
        except DatabaseError as error:
            self._planner.scan.wake()
            self._next_ticks = {}
            if isinstance(error, Conflict):
                self._be_careful()
            else:
                self._broke_off = True
            raise

    def _reconcile(self) -> Answer | None:
        if self._broke_off:
            with self._link.session() as session:
                # The server may not have noticed that the old connection is gone.
                self._link.database.backend.end_transactions(session, [self._patience.token or ""])
            self._broke_off = False
        if self._in_doubt is None:
            return None
        with self._link.transaction(self._patience) as session:
            committed = turns.last_committed(session, self.me) == self._number
        (answer, holdings), self._in_doubt = self._in_doubt, None
        if not committed:
            return None
        self._holdings, answer.late, answer.searching = holdings, True, True
        return answer

    def _transact(self, demand: Demand) -> Answer:
        backend, holdings = self._link.database.backend, self._holdings.copy()
        self._number += 1
        with self._link.session() as session:
            backend.begin(session, self._patience)
            glance = turns.open_turn(session, self.me, self._number)
            answer = Answer(demand, glance.now, glance.now - monotonic())
            if self._work(session, glance, holdings, answer):
                self._in_doubt = answer, holdings
                session.script("COMMIT")
            else:
                backend.end_idle(session)
        self._holdings, self._in_doubt = holdings, None
        return answer

    def _work(self, session: Session, glance: Glance, holdings: Holdings, answer: Answer) -> bool:
        """False if it has changed nothing."""
        database, planner, demand = self._link.database, self._planner, answer.demand
        changes = Transitions(session, database.backend, demand.setup.rules, glance.now)
        careful = session.is_postgres and monotonic() < self._careful_until
        recorded = self._record(changes, holdings, answer, careful)
        caught_up, timed = self._see_to_timers(changes, glance, answer, careful)
        self._fire_schedules(session, answer)
        made_work = bool(changes.endings or timed or answer.ticks or _has_sequel(demand))
        # Once all is quiet: a task may have added others, and no wake-up need have come.
        if demand.woken or made_work or (recorded and not holdings.busy):
            planner.scan.wake()
        if self._locked_retry_at() <= glance.now:
            planner.locked.clear()
            planner.scan.wake()

        name = self._identity.name
        reader = LineReader(changes, name, any_parked=bool(glance.parked), careful=careful)
        plan = Plan(changes, glance, demand, holdings, reader)
        if caught_up:  # Or a task that is due could be overtaken.
            planner.choose(plan)
        parts = [part for batch in plan.batches for part in batch]
        claiming.claim(changes, self.me, name, self._number, parts)
        if glance.stopping or changes.stopping:
            answer.to_stop = turns.to_stop(session, self.me)
        planner.let_go(plan)
        if demand.peers and (made_work or plan.left_work):
            database.notify(session, self._identity.token)
        if reader.met_lock:
            self._be_careful()
            self._locked_since = self._locked_since if planner.locked else glance.now
            planner.locked |= reader.locked
        self._conclude(plan, answer, again=plan.disturbed or not caught_up, timed=timed)
        if glance.parked and demand.slots and not (answer.searching or holdings.busy or careful):
            reader.wrote |= self._review_parked(session, answer)
        lanes_changed = holdings.pinned != self._holdings.pinned
        return any([recorded, parts, made_work, reader.wrote, plan.disturbed, lanes_changed])

    def _record(
        self, changes: Transitions, holdings: Holdings, answer: Answer, careful: bool
    ) -> bool:
        reports = [*self._holdings.deferred_reports, *answer.demand.reports]
        notes = [*self._holdings.deferred_notes, *answer.demand.notes]
        if careful and (locked := recording.locked_by_others(changes.session, reports, notes)):
            self._be_careful()
            reports, notes = _defer(holdings, reports, notes, locked)
        if not reports and not notes:
            return False
        self._planner.pace.learn(reports, changes.rules.services)
        answer.finished = recording.record(changes, self.me, reports, notes)
        holdings.free(reports)
        return True

    def _see_to_timers(
        self, changes: Transitions, glance: Glance, answer: Answer, careful: bool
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
            answer.due_by(glance.now + _LOCKED_RETRY)
            if careful:
                self._be_careful()
        return all(each.caught_up for each in passes), any(each.found_any for each in passes)

    def _review_parked(self, session: Session, answer: Answer) -> bool:
        """A block may have gone by an edit of a row or a rule, so the queue only seems empty."""
        if monotonic() < self._review_at:
            return False
        rules = answer.demand.setup.rules
        freed, cursor = blocks.parked_without_cause(session, rules, self._review_cursor)
        answer.searching = bool(freed or cursor)
        if freed:
            self._planner.scan.wake()
            return bool(blocks.unpark(session, freed))
        self._review_cursor = cursor
        if not cursor:  # From here on, a daemon's chores see to it.
            self._review_at = inf if self._identity.workers else monotonic() + _REVIEW_INTERVAL
        return False

    def _locked_retry_at(self) -> float:
        if not (count := len(self._planner.locked)):
            return inf
        pause = min(max(count / _LOCKED_PER_SECOND, _LOCKED_RETRY), _LONGEST_LOCKED_RETRY)
        return self._locked_since + pause

    def _fire_schedules(self, session: Session, answer: Answer) -> None:
        setup = answer.demand.setup
        if setup is not self._setup:
            self._setup, self._next_ticks = setup, {}
        for name in () if answer.demand.closing else sorted(setup.schedules):
            if self._next_ticks.get(name, 0) <= answer.now:
                tick = schedules.fire_if_due(session, name, setup.schedules[name], answer.now)
                answer.ticks[name], self._next_ticks[name] = tick, tick.next_at
            answer.due_by(self._next_ticks[name])

    def _conclude(self, plan: Plan, answer: Answer, *, again: bool, timed: bool) -> None:
        planner, now = self._planner, answer.now
        careful = monotonic() < self._careful_until
        answer.batches, answer.endings = plan.batches, plan.changes.endings
        answer.deferring = bool(plan.holdings.deferred_reports or plan.holdings.deferred_notes)
        if again:
            planner.scan.wake()
            answer.due_by(now + (_LOCKED_RETRY if careful else 0))
        if answer.deferring:
            answer.due_by(now + _LOCKED_RETRY)
        answer.due_by(self._locked_retry_at())
        if timed or any(
            ending.status in ("Error", "Pending", "Processing") for ending in answer.endings
        ):
            answer.due_by(now + (_LOCKED_RETRY if careful else _SECOND_GLANCE))
        stuck = careful and again and not plan.batches
        reopens = planner.throttle.next_at
        answer.throttled = reopens is not None or planner.spread.next_at is not None
        is_open = reopens is not None and reopens <= now
        answer.searching = (is_open or not planner.scan.resting) and not stuck
        answer.due_by(None if is_open else reopens, planner.gate.opens_at, planner.spread.next_at)

    def _be_careful(self) -> None:
        self._careful_until = monotonic() + _CAREFUL_SECONDS


def _has_sequel(demand: Demand) -> bool:
    """Whether a parent's hook may be due, or a worker may have stored children by itself."""
    services = demand.setup.rules.services
    firsts = (report.part.heads[0] for report in demand.reports)
    return any(h.parent_id or services.get(h.model, {}).get("transactional") for h in firsts)


def _defer(
    holdings: Holdings, reports: list[Report], notes: list[Note], locked: set[int]
) -> tuple[list[Report], list[Note]]:
    """Keep back what touches a locked row, with the rest of its lane. Returns what can go."""
    stuck = {report.part.lane for report in reports if locked & recording.touched(report)}
    holdings.deferred_reports = [report for report in reports if report.part.lane in stuck]
    holdings.deferred_notes = [note for note in notes if note.task_id in locked]
    return (
        [report for report in reports if report.part.lane not in stuck],
        [note for note in notes if note.task_id not in locked],
    )
