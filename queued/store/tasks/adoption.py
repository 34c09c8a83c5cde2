"""Handles a task that was given its `parent_id` by a plain INSERT, and not by `add_child`."""

from queued.domain.execution import Outcome, OutcomeKind, TaskRow
from queued.store.statements import assign
from queued.store.tasks import lifecycle, trees
from queued.store.tasks.lifecycle import LockedTask
from queued.store.transaction import Transaction


def adopt_or_fail(transaction: Transaction, row: TaskRow) -> TaskRow | None:
    """Make the task a real child if its parent is sure to wait for it, and else fail it.

    A plain task completes without a look for children, so it cannot be given one from outside.
    Returns None if the task cannot start.
    """
    assert row.parent_id is not None
    session = transaction.session
    trees.lock_trees_of(session, [row.parent_id])
    locked = {task.id: task for task in lifecycle.load(transaction, [row.parent_id, row.id])}
    task, parent = locked.get(row.id), locked.get(row.parent_id)
    if task is None or task.status != row.status or task.holder is not None:
        return None
    if parent and parent is not task and _will_wait(transaction, parent):
        root_id, depth = parent.root_id or parent.id, parent.depth + 1
        assign(session, [row.id], root_id=root_id, depth=depth)
        return row._replace(root_id=root_id, depth=depth)
    # It is detached first, so that its failure does not reach a task that never added it.
    assign(session, [row.id], parent_id=None)
    message = (
        f"it was inserted with parent_id {row.parent_id}, but no such task is waiting for "
        "children; add a child with add_child in its parent's service, or leave parent_id out"
    )
    outcome = Outcome(OutcomeKind.FAILED_PERMANENTLY, error_type="InvalidParent", error=message)
    lifecycle.finalize(transaction, [task._replace(parent_id=None)], "Error", outcome)
    return None


def _will_wait(transaction: Transaction, parent: LockedTask) -> bool:
    """Tell whether a task is waiting for children, or will look for them before its hook."""
    if parent.final:
        return False
    if parent.executed:
        return parent.holder is None
    return lifecycle.policy_of(transaction, parent).has_completed
