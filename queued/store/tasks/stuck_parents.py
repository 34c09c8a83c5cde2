"""Finds the parents that wait although no child is unfinished, and moves them on.

A child that SQL deletes or finishes tells its parent nothing, and nor does a workflow that SQL
cancels start its undos. No index lists such parents, since every task would pay for one, so the
table is read a range of ids at a time.
"""

from sqlalchemy import bindparam, literal_column, select

from queued.domain.checkpoints import CALL
from queued.domain.execution import WAITING
from queued.store.expressions import equals_in_order, sql_literal, unindexed
from queued.store.session import Session
from queued.store.tables import UNFINISHED, q, queue
from queued.store.tasks import lifecycle, trees, undos
from queued.store.transaction import Transaction

_LOW = bindparam("low", type_=q.id.type)
_HIGH = bindparam("high", type_=q.id.type)
_LAST_ID = select(q.id).where(q.id <= _HIGH).order_by(q.id.desc()).limit(literal_column("1"))
_parent = queue.alias("parent")
_OPEN_CHILD = (
    select(q.id)
    .where(equals_in_order(q.parent_id, _parent.c.id).as_comparison(1, 2), UNFINISHED)
    .order_by(q.parent_id.desc(), q.id.desc())
    .limit(literal_column("1"))
    .scalar_subquery()
)
_IS_WAITING = (_parent.c.step == sql_literal(WAITING)) & (
    _parent.c.status == sql_literal("Processing")
)
_IS_CALLING = (_parent.c.wait_reason == sql_literal(CALL)) & _parent.c.run_at.is_not(None)
_UNDOING_BETWEEN = select(q.id).where(q.id.between(_LOW, _HIGH), unindexed(undos.HAS_UNDO_TO_ADD))
_WAITING_BETWEEN = select(_parent.c.id, _OPEN_CHILD).where(
    _parent.c.id.between(_LOW, _HIGH), unindexed(_IS_WAITING | _IS_CALLING)
)


def last_id(session: Session, at_most: int) -> int | None:
    """Return the highest id that a task has, up to a limit."""
    found: int | None = session.value(_LAST_ID, high=at_most)
    return found


def find(session: Session, low: int, high: int) -> list[int]:
    """Return the stuck parents in a range of ids, which includes both ends."""
    rows = session.rows(_WAITING_BETWEEN, low=low, high=high)
    undoing = session.values(_UNDOING_BETWEEN, low=low, high=high)
    rows += ((each, trees.unfinished_child(session, each)) for each in undoing)
    return sorted(parent_id for parent_id, child_id in rows if child_id is None)


def move_on(transaction: Transaction, parent_id: int) -> lifecycle.StatusChanges | None:
    """Do what the end of its last child would have done. Returns None if it is not stuck."""
    session = transaction.session
    trees.lock_trees_of(session, [parent_id])
    parents = lifecycle.load(transaction, [parent_id])
    if undos.add_next(transaction, [parent_id]):
        return []
    is_waiting = any(
        (each.step == WAITING or (each.wait_reason == CALL and each.run_at)) and not each.final
        for each in parents
    )
    if not is_waiting or trees.unfinished_child(session, parent_id) is not None:
        return None
    failed = trees.failed_child(session, parent_id)
    return lifecycle.update_parents(
        transaction, {parent_id: failed or 0}, failed=failed is not None
    )
