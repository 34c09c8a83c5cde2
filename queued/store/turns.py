"""The start of a processor's turn: the fence, and a glance at what needs attention."""

from typing import Any, NamedTuple

from sqlalchemy import bindparam, literal_column, select, update

from queued.model.errors import LeaseLost
from queued.store.constructs import clock, to_epoch
from queued.store.session import Session
from queued.store.statements import ME
from queued.store.tables import flag, pauses, q, turns
from queued.store.timers import HAS_DEADLINE


class QueueSnapshot(NamedTuple):
    now: float
    next_due: float | None
    next_deadline: float | None
    # For these, only whether there is any counts.
    stopping: object
    paused: object
    parked: object


def _first(column: Any, *conditions: Any) -> Any:
    one: Any = literal_column("1")
    return select(column).where(*conditions).order_by(column).limit(one).scalar_subquery()


_OPEN = (
    update(turns)
    .where(turns.c.holder == ME)
    .values(number=bindparam("number"))
    .returning(
        to_epoch(clock()),
        to_epoch(_first(q.run_at, q.run_at.is_not(None))),
        to_epoch(_first(q.deadline, HAS_DEADLINE)),
        _first(q.holder, flag(q.stopping)),
        _first(pauses.c.pattern),
        _first(q.run_category, flag(q.parked)),
    )
)
_TO_STOP = select(q.id, q.holder).where(flag(q.stopping))
_LAST = select(turns.c.number).where(turns.c.holder == ME).with_for_update()

_TAKEN_OVER = "this processor's lease ran out and another took over; what it had under way repeats"


def open_cycle(session: Session, me: int, number: int) -> QueueSnapshot:
    """A takeover deletes the row that this locks, so no write of the turn can come after one."""
    if row := session.row(_OPEN, me=me, number=number):
        return QueueSnapshot(*row)
    raise LeaseLost(_TAKEN_OVER)


def last_committed(session: Session, me: int) -> int:
    """Waits for a commit that is still under way, so the answer is final."""
    if row := session.row(_LAST, me=me):
        return int(row[0])
    raise LeaseLost(_TAKEN_OVER)


def to_stop(session: Session, me: int) -> set[int]:
    return {task_id for task_id, holder in session.rows(_TO_STOP) if holder == me}
