"""Promotes the tasks that have become due, and fails those whose deadline has passed."""

from typing import Any, NamedTuple

from sqlalchemy import literal_column, select

from queued.model import execution
from queued.model.batch import StatusChange
from queued.store.expressions import to_epoch
from queued.store.session import Session
from queued.store.tables import NOW, UNFINISHED, q
from queued.store.tasks import lifecycle, transitions, trees
from queued.store.transaction import Transaction

_PROMOTE_CHUNK = 5000
_EXPIRE_CHUNK = 500

HAS_DEADLINE = q.deadline.is_not(None) & q.holder.is_(None) & UNFINISHED
_DUE = (
    select(q.id)
    .where(q.run_at.is_not(None), q.run_at <= NOW)
    .order_by(q.run_at, q.id)
    .limit(_PROMOTE_CHUNK)
)
_DUE_AND_AVAILABLE = _DUE.with_for_update(key_share=True, skip_locked=True)
_OVERDUE = (
    select(q.id).where(HAS_DEADLINE, q.deadline <= NOW).order_by(q.deadline).limit(_EXPIRE_CHUNK)
)
_OVERDUE_AND_AVAILABLE = _OVERDUE.with_for_update(key_share=True, skip_locked=True)


def _earliest(column: Any, condition: Any) -> Any:
    first = select(column).where(condition).order_by(column).limit(literal_column("1"))
    return to_epoch(first.scalar_subquery())


_NEXT_TIMERS = select(
    _earliest(q.run_at, q.run_at.is_not(None)), _earliest(q.deadline, HAS_DEADLINE)
)


class Timers(NamedTuple):
    """Holds the earliest `run_at` and the earliest deadline of any waiting task."""

    next_due: float | None
    next_deadline: float | None


class SweepResult(NamedTuple):
    """Says how far one call got with the tasks whose time has come."""

    found_any: bool
    # False if there are more than one call takes.
    caught_up: bool
    changes: list[StatusChange]


def next_timers(session: Session) -> Timers:
    return Timers(*session.rows(_NEXT_TIMERS)[0])


def promote_due(transaction: Transaction, until: float, *, skip_locked: bool) -> SweepResult:
    """Make the tasks ready that are due by `until`."""
    ids = transaction.session.values(_DUE_AND_AVAILABLE if skip_locked else _DUE, now=until)
    transitions.promote(transaction, ids, until)
    return SweepResult(bool(ids), len(ids) < _PROMOTE_CHUNK, [])


def expire_overdue(transaction: Transaction, *, skip_locked: bool) -> SweepResult:
    """Fail the waiting tasks whose deadline has passed."""
    session = transaction.session
    ids = session.values(_OVERDUE_AND_AVAILABLE if skip_locked else _OVERDUE, now=transaction.now)
    trees.lock_trees_of(session, ids)
    tasks = [t for t in lifecycle.load(transaction, ids) if not t.final and t.holder is None]
    changes = lifecycle.finalize(transaction, tasks, "Error", execution.deadline_passed())
    return SweepResult(bool(ids), len(ids) < _EXPIRE_CHUNK, changes)
