"""Replaying tasks on request, with a fresh set of trials."""

from collections.abc import Iterable, Sequence

from sqlalchemy import case, exists, false, null, true, update

from queued.model.trial import WAITING
from queued.store import trees
from queued.store.constructs import json_list, sql_literal, unindexed
from queued.store.control import BulkOperation, BulkResult
from queued.store.statements import IDS, assign
from queued.store.tables import NOW, UNFINISHED, flag, q, queue
from queued.store.transitions import LockedTask, Transaction

_DESCENDANTS = trees.descendants(q.id, q.parent_id, q.status)
_REPLAY = (
    update(queue)
    .where(IDS)
    .values(
        status=sql_literal("Pending"),
        run_at=null(),
        finished=null(),
        due=NOW,
        deadline=case((q.deadline > NOW, q.deadline)),
        trials_before=q.number_of_trials,
        # One that only waited for its next trial has never let go of its unique_key.
        replayed=case((UNFINISHED, q.replayed), else_=true()),
        # A cleanup that is under way ends first.
        step=case((q.holder.is_not(None), q.step)),
    )
)
_child = queue.alias("child")
_HAS_FAILED_CHILD = exists().where(
    _child.c.parent_id == q.id,
    unindexed(
        (_child.c.status == sql_literal("Cancelled"))
        | ((_child.c.status == sql_literal("Error")) & _child.c.run_at.is_(None))
    ),
)
_FORGIVE = (
    update(queue)
    .where(IDS, unindexed(flag(q.child_failed) & UNFINISHED), ~_HAS_FAILED_CHILD)
    .values(child_failed=false())
)


def _replay(changes: Transaction, selected: Sequence[LockedTask], write: bool) -> BulkResult:
    session = changes.session
    executed = [state.id for state in selected if state.executed]
    family = session.rows(_DESCENDANTS, ids=json_list(executed)) if executed else []
    parent_of = {task_id: parent_id for task_id, parent_id, _ in family}
    unsuccessful = (task_id for task_id, _, status in family if status != "Complete")
    below = changes.load(_with_ancestors(unsuccessful, parent_of))
    states = {s.id: s for s in (*selected, *below) if s.final or s.status == "Error"}
    if write and states:
        session.run(_REPLAY, ids=json_list(states), now=changes.now)
        parents = {state.parent_id for state in states.values() if state.parent_id is not None}
        session.run(_FORGIVE, ids=json_list(parents))
        _resume_executed(changes, states.values(), set(parent_of.values()))
    return BulkResult(list(states), released={s.run_category for s in states.values() if s.holds})


def _with_ancestors(ids: Iterable[int], parent_of: dict[int, int]) -> set[int]:
    """A Complete task between a replayed parent and a failed descendant has to wait again."""
    found: set[int] = set()
    for task_id in ids:
        while task_id in parent_of and task_id not in found:
            found.add(task_id)
            task_id = parent_of[task_id]
    return found


def _resume_executed(changes: Transaction, states: Iterable[LockedTask], parents: set[int]) -> None:
    """Main code that has succeeded is repeated only if nothing else is left to do."""
    session = changes.session
    again, waiting = [], []
    for state in (state for state in states if state.executed):
        if state.id not in parents:
            if state.status == "Complete" or not state.has_completed:
                again.append(state.id)
        elif state.holder is None and trees.unfinished_child(session, state.id) is not None:
            waiting.append(state)
    assign(session, again, executed=False, result=None)
    assign(session, [s.id for s in waiting], status="Processing", step=WAITING, holds=False)
    changes.release(waiting)


REPLAY = BulkOperation(
    ~UNFINISHED | (q.status == sql_literal("Error")) | (q.step == sql_literal(WAITING)), _replay
)
