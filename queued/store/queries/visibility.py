"""Tells whether an application's open transaction keeps a task from ever ending in its eyes."""

from sqlalchemy import bindparam, exists, func, select

from queued.store.backends.base import OpenSession
from queued.store.session import Session
from queued.store.tables import checkpoints, edits, q, signals

_IS_SIGNALLED = exists().where(
    checkpoints.c.task_id == q.id, checkpoints.c.awaits == signals.c.name
)
_EDITS = select(func.count()).where(edits.c.task_id == q.id).scalar_subquery()
# An add, a retry, an edit or a signal changes at least one of these, and so does any progress.
_VERSION = select(
    q.status, q.run_at, q.claim, q.revision, q.number_of_trials, _EDITS, _IS_SIGNALLED
).where(q.id == bindparam("task"))


def is_cut_off(inside: Session, outside: OpenSession, task_id: int) -> bool:
    """Tell whether a transaction holds the task back, or sees only an old version of it."""
    if not inside.backend.capabilities.row_locks:
        return True  # It has the one write lock, or else a snapshot.
    seen = inside.row(_VERSION, task=task_id)
    with outside() as session:
        committed = session.row(_VERSION, task=task_id)
    # The task may just have moved on between the two reads.
    return committed != seen and inside.row(_VERSION, task=task_id) == seen
