"""How a task goes from one status to the next, with all that follows for its tree.

Callers lock the trees first: see `trees.lock_roots`.
"""

import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Text, bindparam, case, false, func, insert, null, select, true, update

from queued.model import execution
from queued.model.batch import StatusChange
from queued.model.execution import (
    CHILDREN_HOOK,
    CLEANUP,
    RUN,
    WAITING,
    Outcome,
    OutcomeKind,
)
from queued.model.new_task import new_task
from queued.model.retry import RetryDecision, decide_retry
from queued.model.rules import Policy, Rules
from queued.model.task import is_final
from queued.model.values import storable
from queued.store import outbox
from queued.store.backends.base import Backend
from queued.store.coordination import blocking
from queued.store.expressions import json_list, sql_literal, statement_time, unindexed
from queued.store.session import Session
from queued.store.statements import IDS, assign
from queued.store.tables import NOW, UNFINISHED, flag, processors, q, queue, trials
from queued.store.tasks import adding, trees

ON_FAILURE_CATEGORY = "on_failure"


class LockedTask(NamedTuple):
    """The columns that transitions depend on."""

    id: int
    model: str
    run_category: str
    status: str
    step: str | None
    run_at: float | None
    number_of_trials: int
    trials_before: int | None
    max_executions: int | None
    priority: int
    parent_id: int | None
    root_id: int | None
    place: int | None
    depth: int
    executed: bool
    has_completed: bool
    cleanup_starts: int | None
    break_on_child_fail: bool
    holds: bool
    holder: int | None
    claim: int | None
    stopping: bool

    @property
    def final(self) -> bool:
        return is_final(self.status, self.run_at)

    @property
    def running(self) -> bool:
        """Whether a trial or the hook after the children is under way. A cleanup is not."""
        return self.holder is not None and self.step != CLEANUP


_COLUMNS = [q[name] for name in LockedTask._fields]
_LOAD = select(*_COLUMNS).where(IDS).order_by(q.id).with_for_update(key_share=True)
_OPEN_DESCENDANTS = trees.descendants(q.id).where(unindexed(UNFINISHED))
_OPEN_OR_HOLDING = trees.descendants(q.id).where(unindexed(UNFINISHED | flag(q.holds)))
_ERROR_TYPE, _ERROR = bindparam("error_type", type_=Text), bindparam("error", type_=Text)
_HOLDER_NAME = select(processors.c.name).where(processors.c.id == q.holder).scalar_subquery()
_REMEMBER = insert(trials).from_select(
    ["task_id", "trial", "step", "processor_id", "started", "ended", "error_type", "error"],
    select(
        q.id,
        q.number_of_trials,
        func.coalesce(q.step, sql_literal(RUN)),
        # A cleanup leaves `processor_id` and `last_processed` as the task's last start set them.
        func.coalesce(_HOLDER_NAME, q.processor_id),
        case((q.step == sql_literal(CLEANUP), null()), else_=q.last_processed),
        NOW,
        _ERROR_TYPE,
        _ERROR,
    ).where(IDS),
)
_FINALIZE = (
    update(queue)
    .where(IDS)
    .values(
        status=bindparam("status"),
        # Outcomes that are stored together share one time, so that none seems to overtake.
        # Only a task that is younger than that time needs a later one.
        finished=case((q.created > NOW, statement_time()), else_=NOW),
        run_at=null(),
        holder=null(),
        stopping=false(),
        parked=false(),
        holds=false(),
        step=case((flag(q.has_cleanup) & q.first_processed.is_not(None), sql_literal(CLEANUP))),
        cleanup_starts=null(),
        error_type=func.coalesce(_ERROR_TYPE, q.error_type),
        error=func.coalesce(_ERROR, q.error),
    )
)
_MARK_PARENTS = update(queue).where(IDS, ~flag(q.child_failed)).values(child_failed=true())


class Transaction:
    """The changes of one transaction."""

    def __init__(self, session: Session, backend: Backend, rules: Rules, now: float) -> None:
        self.session = session
        self.backend = backend
        self.rules = rules
        self.now = now
        self.endings: list[StatusChange] = []
        # The earliest run_at that was set.
        self.next_due: float | None = None
        # Running tasks that were asked to stop, and held categories that were let go.
        self.stopping: list[int] = []
        self.released: set[str] = set()

    def load(self, ids: Iterable[int]) -> list[LockedTask]:
        return [LockedTask(*row) for row in self.session.rows(_LOAD, ids=json_list(ids))]

    def close(
        self, states: Sequence[LockedTask], outcome: Outcome, *, counted: bool = True
    ) -> None:
        """End the open start of each task. `counted` says whether it was a trial."""
        if outcome.kind == OutcomeKind.SNOOZED:
            (state,) = states
            outcome = _unless_too_late(state, outcome)
        if outcome.kind not in (OutcomeKind.RETURNED, OutcomeKind.SNOOZED):
            ids = json_list(state.id for state in states)
            self.session.run(_REMEMBER, ids=ids, now=self.now, **_error_columns(outcome))
        postponed: dict[RetryDecision, list[LockedTask]] = defaultdict(list)
        ended: list[tuple[LockedTask, str]] = []
        for state in states:
            if state.step == CLEANUP:
                self._close_cleanup(state, outcome)
            elif outcome.kind == OutcomeKind.RETURNED:
                self._succeed(state, outcome)
            elif is_final(*(following := self._next_after(state, outcome))):
                ended.append((state, following.status))
            else:
                postponed[following].append(state)
        for following, group in postponed.items():
            self._postpone(group, following, outcome, counted)
        # Last, so that a cascade finds the others at rest and can cancel them.
        for state, status in ended:
            self.finalize([state], status, outcome)

    def finalize(self, states: Sequence[LockedTask], status: str, outcome: Outcome) -> None:
        if not states:
            return
        ids = [state.id for state in states]
        errors = _error_columns(outcome)
        self.session.run(_FINALIZE, ids=json_list(ids), status=status, now=self.now, **errors)
        self._note(states, status, outcome)
        if status == "Error":
            self._hold(states)
            self._add_failure_tasks(states, errors)
        else:
            self.release(states)
        if status != "Complete":
            self._cancel_descendants(states)
        self.children_ended({s.parent_id: s.id for s in states}, failed=status != "Complete")

    def cancel(self, states: Sequence[LockedTask], why: str) -> None:
        """Cancel tasks that are unfinished or in error. Those that run are asked to stop."""
        running = [state.id for state in states if state.running and not state.final]
        failed = [state for state in states if state.final and state.status == "Error"]
        if running:
            assign(self.session, running, stopping=True)
            self.stopping += running
        if failed:
            assign(self.session, [state.id for state in failed], status="Cancelled", holds=False)
            self._note(failed, "Cancelled", execution.cancelled(why))
            self.release(failed)
        waiting = [state for state in states if not state.final and not state.running]
        self.finalize(waiting, "Cancelled", execution.cancelled(why))

    def open_descendants(
        self, states: Iterable[LockedTask], *, holding: bool = False
    ) -> list[LockedTask]:
        parents = [state.id for state in states if state.executed]
        query = _OPEN_OR_HOLDING if holding else _OPEN_DESCENDANTS
        return self.load(self.session.values(query, ids=json_list(parents))) if parents else []

    def children_ended(self, child_by_parent: dict[int | None, int], *, failed: bool) -> None:
        parent_ids = [parent_id for parent_id in child_by_parent if parent_id is not None]
        if not parent_ids:
            return
        if failed:
            self.session.run(_MARK_PARENTS, ids=json_list(parent_ids))
        parents, endings = self.load(parent_ids), len(self.endings)
        # Deepest first, so that a parent fails for its own child before an ancestor cancels it.
        for parent in sorted(parents, key=lambda parent: -parent.depth):
            if len(self.endings) > endings and not parent.final:
                # What happened to an earlier parent may have ended this one.
                (parent,) = self.load([parent.id])
            if parent.final or parent.holder is not None:
                continue
            if failed and parent.break_on_child_fail:
                self.finalize([parent], "Error", execution.child_failed(child_by_parent[parent.id]))
            elif parent.step == WAITING:
                self.settle(parent)

    def settle(self, parent: LockedTask) -> None:
        """Move a waiting parent on, if its last child is final."""
        if trees.unfinished_child(self.session, parent.id) is not None:
            return
        if parent.has_completed:
            assign(self.session, [parent.id], step=CHILDREN_HOOK)
        else:
            self.finalize([parent], "Complete", Outcome(OutcomeKind.RETURNED))

    def policy(self, state: LockedTask) -> Policy:
        policy = self.rules.policy(state.model, self.rules.category(state.run_category))
        if state.max_executions is None:
            return policy
        return policy._replace(max_executions=state.max_executions)

    def emit(self, events: Iterable[outbox.Event]) -> None:
        if wanted := self.rules.events:
            chosen = (event for event in events if outbox.ROUTING_KEYS.get(event.status) in wanted)
            outbox.add_events(self.session, chosen, self.now)

    def _succeed(self, state: LockedTask, outcome: Outcome) -> None:
        children, messages = outcome.effects or ([], [])
        # Children that the hook itself adds are waited for, but do not bring it round again.
        has_completed = state.step is None and self.policy(state).has_completed
        outbox.add(self.session, messages)
        result = {} if outcome.result is None else {"result": outcome.result}
        if not children and not has_completed:
            assign(self.session, [state.id], executed=True, **result)
            self.finalize([state], "Complete", outcome)
            return
        adding.add_all(self.session, self.backend, (_child_of(state, child) for child in children))
        assign(
            self.session,
            [state.id],
            status="Processing",
            executed=True,
            step=WAITING if children else CHILDREN_HOOK,
            has_completed=has_completed,
            holder=None,
            holds=False,
            **result,
        )
        self.release([state])
        for child in children:
            if "delay" in child or "run_at" in child:
                self._expect(child.get("run_at", self.now + child.get("delay", 0)))
        self._note([state], "Processing", outcome)
        if state.stopping:
            # The success stands, so that a retry does not repeat it; what was to follow does not.
            self.finalize(self.load([state.id]), "Cancelled", execution.cancelled())

    def _next_after(self, state: LockedTask, outcome: Outcome) -> RetryDecision:
        if state.stopping:
            return RetryDecision("Cancelled")
        used = state.number_of_trials - (state.trials_before or 0)
        return decide_retry(outcome, used, self.policy(state), random.random())

    def _postpone(
        self, states: list[LockedTask], following: RetryDecision, outcome: Outcome, counted: bool
    ) -> None:
        run_at = None if following.delay is None else self.now + following.delay
        values: dict[str, Any] = {"step": None, **_error_columns(outcome)}
        if outcome.kind == OutcomeKind.SNOOZED:
            (state,) = states
            values = {"number_of_trials": state.number_of_trials - counted}
            values["step"] = None if counted else CHILDREN_HOOK
        ids = [state.id for state in states]
        assign(self.session, ids, status=following.status, run_at=run_at, holder=None, **values)
        if run_at is not None:
            self._expect(run_at)
            self._hold(states)
        self._note(states, following.status, outcome, following.delay)

    def _expect(self, run_at: float) -> None:
        self.next_due = run_at if self.next_due is None else min(run_at, self.next_due)

    def _close_cleanup(self, state: LockedTask, outcome: Outcome) -> None:
        cut_short = outcome.kind in (OutcomeKind.INTERRUPTED, OutcomeKind.DIED)
        again = cut_short and state.final and (state.cleanup_starts or 0) < execution.CLEANUP_STARTS
        assign(self.session, [state.id], holder=None, step=CLEANUP if again else None)
        if outcome.effects:
            outbox.add(self.session, outcome.effects[1])
        self.endings.append(_ending(state, CLEANUP, state.status, outcome, None))

    def _cancel_descendants(self, states: Sequence[LockedTask]) -> None:
        if open_ones := [s for s in self.open_descendants(states) if not s.stopping]:
            self.cancel(open_ones, "an ancestor failed or was cancelled")

    def _hold(self, states: Iterable[LockedTask]) -> None:
        category = self.rules.category
        if ids := [state.id for state in states if category(state.run_category).on_error == "hold"]:
            assign(self.session, ids, holds=True)

    def release(self, states: Iterable[LockedTask]) -> None:
        categories = {state.run_category for state in states if state.holds}
        blocking.unpark(self.session, categories)
        self.released |= categories

    def _add_failure_tasks(
        self, states: Iterable[LockedTask], errors: dict[str, str | None]
    ) -> None:
        tasks = [
            new_task(
                {
                    "model": handler,
                    "run_category": ON_FAILURE_CATEGORY,
                    "payload": {"id": s.id, "model": s.model, "run_category": s.run_category}
                    | errors,
                }
            )
            for s in states
            if (handler := self.policy(s).on_failure) not in (None, s.model)
            and s.run_category != ON_FAILURE_CATEGORY
        ]
        adding.add_all(self.session, self.backend, tasks)

    def _note(
        self,
        states: Collection[LockedTask],
        status: str,
        outcome: Outcome,
        delay: float | None = None,
    ) -> None:
        for state in states:
            step = CHILDREN_HOOK if state.step == CHILDREN_HOOK else RUN
            self.endings.append(_ending(state, step, status, outcome, delay))
        self.emit(
            outbox.Event(
                s.id,
                s.model,
                s.run_category,
                status,
                s.number_of_trials,
                delay is None,
                outcome.error_type,
            )
            for s in states
        )


def _unless_too_late(state: LockedTask, snooze: Outcome) -> Outcome:
    if state.step == CLEANUP:
        message = "cleanup cannot snooze: its task is final; add a task for the work that must wait"
        return Outcome(
            OutcomeKind.FAILED_PERMANENTLY, snooze.duration, error_type="Snooze", error=message
        )
    return execution.cancelled(duration=snooze.duration) if state.stopping else snooze


def _ending(
    state: LockedTask, step: str, status: str, outcome: Outcome, delay: float | None
) -> StatusChange:
    return StatusChange(
        state.id,
        state.model,
        state.run_category,
        state.number_of_trials,
        step,
        status,
        outcome._replace(effects=None),
        delay,
    )


def _error_columns(outcome: Outcome) -> dict[str, str | None]:
    if outcome.error_type is None:
        return {"error_type": None, "error": None}
    return {"error_type": storable(outcome.error_type), "error": storable(outcome.error or "")}


def _child_of(parent: LockedTask, child: dict[str, Any]) -> dict[str, Any]:
    child = {"run_category": parent.run_category, "priority": parent.priority, **child}
    child |= {"parent_id": parent.id, "root_id": parent.root_id or parent.id}
    child["depth"] = parent.depth + 1
    if child["run_category"] == parent.run_category:
        child["place"] = parent.place or parent.id
    return child
