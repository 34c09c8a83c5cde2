"""Adds the undo tasks of workflows that have failed or were cancelled, one at a time.

Each end of a task in such a workflow's tree asks again whether all its descendants have stopped,
and if so, adds the last undo that has no task yet. Callers lock the tree first.
"""

import json
from collections.abc import Collection, Iterable

from sqlalchemy import exists, select, update

from queued.domain.checkpoints import UNDO
from queued.store.expressions import json_list, sql_literal, unindexed
from queued.store.session import Session
from queued.store.statements import IDS, assign
from queued.store.tables import HAS_FAILED, checkpoints, flag, q
from queued.store.tasks import adding, trees
from queued.store.tasks.records import HAS_KEY, KEY, OF_TASKS, c, given, key_of
from queued.store.transaction import Transaction

_IS_UNDO = unindexed(c.kind == sql_literal(UNDO))
_IS_TO_COME = _IS_UNDO & unindexed(c.child_id.is_(None))
# For any query of tasks: it has ended without success, and has an undo that is yet to be added.
HAS_UNDO_TO_ADD = flag(q.is_workflow) & HAS_FAILED & exists().where(c.task_id == q.id, _IS_TO_COME)
_DUE = select(q.id).where(IDS, unindexed(HAS_UNDO_TO_ADD)).order_by(q.depth.desc(), q.id)
_LAST = (
    select(*(c[name] for name in KEY), c.value)
    .where(OF_TASKS, _IS_TO_COME)
    .order_by(c.number.desc())
    .limit(1)
)
_MARK_ADDED = update(checkpoints).where(HAS_KEY).values(given("child_id", "last_child_id"))
_UNDONE = select(c.task_id).where(OF_TASKS, _IS_UNDO, unindexed(c.child_id.is_not(None)))


def add_next(transaction: Transaction, ids: Collection[int]) -> bool:
    """Add the next undo task of each of these that is due for one. Tell whether there was any."""
    session, has_added = transaction.session, False
    if transaction.fallback.skips_failure_tasks:
        return False
    # The deepest go first, so that a workflow waits for the undos of those that it has called.
    for task_id in due(session, ids):
        if not trees.open_descendants(session, [task_id], with_undos=True):
            _add_last(session, task_id)
            has_added = True
    return has_added


def add_next_above(transaction: Transaction, ids: Iterable[int]) -> None:
    """Do as `add_next` for these tasks and their ancestors, as a descendant has just ended."""
    add_next(transaction, trees.with_ancestors(transaction.session, ids))


def due(session: Session, ids: Collection[int]) -> list[int]:
    """List those of the tasks that have failed, and have an undo that is yet to be added."""
    return session.values(_DUE, ids=json_list(ids)) if ids else []


def undone(session: Session, ids: Collection[int]) -> set[int]:
    """Return those of the tasks for which an undo has been added."""
    return set(session.values(_UNDONE, ids=json_list(ids))) if ids else set()


def _add_last(session: Session, task_id: int) -> None:
    *key, value = session.rows(_LAST, ids=json_list([task_id]))[0]
    parent = trees.parents(session, [task_id])[task_id]
    (child,) = adding.add_all(session, [trees.child_of(parent, json.loads(value) | {"role": UNDO})])
    session.post(_MARK_ADDED, **key_of(*key), child_id=child, last_child_id=child)
    # An ancestor that holds the category must know to let the undo pass.
    if parent.root_id:
        assign(session, trees.with_ancestors(session, [task_id]), is_workflow=True)
