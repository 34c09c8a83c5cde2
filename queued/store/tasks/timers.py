"""Promotes the tasks that have become due, and fails those whose deadline has passed."""

from collections.abc import Sequence, Set
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Select, literal_column, not_, select

from queued.domain import execution
from queued.domain.batch import StatusChange
from queued.store.expressions import in_list, json_list, to_epoch, unindexed
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import NOW, UNFINISHED, q
from queued.store.tasks import checkpoints, debouncing, lifecycle, transitions, trees
from queued.store.transaction import Transaction

_PROMOTE_CHUNK = 5000
_EXPIRE_CHUNK = 500

HAS_DEADLINE = q.deadline.is_not(None) & q.holder.is_(None) & UNFINISHED
# It leaves out the tasks that the database refuses to change.
_NOT_SKIPPED = unindexed(not_(in_list(q.id, "skipped")))
_CANDIDATES = select(q.id, debouncing.IS_WAITING_FOR_ADDS)
_DUE = (
    _CANDIDATES.where(q.run_at.is_not(None), q.run_at <= NOW)
    .order_by(q.run_at, q.id)
    .limit(_PROMOTE_CHUNK)
)
_OVERDUE = (
    _CANDIDATES.where(HAS_DEADLINE, q.deadline <= NOW).order_by(q.deadline).limit(_EXPIRE_CHUNK)
)
_STILL_OVERDUE = select(q.id).where(IDS, unindexed(HAS_DEADLINE & (q.deadline <= NOW)))


@cache
def _narrowed(query: Select[Any, Any], skip_locked: bool, has_skipped: bool) -> Select[Any, Any]:
    if has_skipped:
        query = query.where(_NOT_SKIPPED)
    return query.with_for_update(key_share=True, skip_locked=True) if skip_locked else query


@cache
def _next_timers(has_skipped: bool) -> Select[Any]:
    def earliest(column: Any, condition: Any) -> Any:
        first = select(column).where(condition).order_by(column).limit(literal_column("1"))
        return to_epoch((first.where(_NOT_SKIPPED) if has_skipped else first).scalar_subquery())

    return select(earliest(q.run_at, q.run_at.is_not(None)), earliest(q.deadline, HAS_DEADLINE))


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
    made_ready: Sequence[int] = ()


def next_timers(session: Session, skipped: Set[int]) -> Timers:
    return Timers(*session.rows(_next_timers(bool(skipped)), skipped=json_list(skipped))[0])


def promote_due(
    transaction: Transaction, until: float, *, skip_locked: bool, skipped: Set[int]
) -> SweepResult:
    """Make the tasks ready that are due by `until`."""
    ids = due(transaction, until, skip_locked=skip_locked, skipped=skipped)
    transitions.promote(transaction, ids, until)
    if until > transaction.now:
        checkpoints.skip_waiting(transaction.session, ids, until, transaction.now)
    return SweepResult(bool(ids), len(ids) < _PROMOTE_CHUNK, [], ids)


def expire_overdue(
    transaction: Transaction, *, skip_locked: bool, skipped: Set[int]
) -> SweepResult:
    """Fail the waiting tasks whose deadline has passed."""
    ids = overdue(transaction, skip_locked=skip_locked, skipped=skipped)
    return SweepResult(bool(ids), len(ids) < _EXPIRE_CHUNK, expire(transaction, ids))


def due(
    transaction: Transaction, until: float, *, skip_locked: bool, skipped: Set[int]
) -> list[int]:
    """Return the ids of the first tasks that are due by `until`."""
    return _first(transaction.session, _DUE, until, skip_locked, skipped)


def overdue(transaction: Transaction, *, skip_locked: bool, skipped: Set[int]) -> list[int]:
    """Return the ids of the first waiting tasks whose deadline has passed."""
    return _first(transaction.session, _OVERDUE, transaction.now, skip_locked, skipped)


def _first(
    session: Session, query: Select[Any, Any], now: float, skip_locked: bool, skipped: Set[int]
) -> list[int]:
    """Run a query for tasks whose time has come, without those that are still being debounced."""
    while True:
        narrowed = _narrowed(query, skip_locked, bool(skipped))
        rows = session.rows(narrowed, now=now, skipped=json_list(skipped))
        debounced = [task_id for task_id, is_debounced in rows if is_debounced]
        passed = debouncing.still_being_added(session, debounced)
        if not passed:
            return [task_id for task_id, _ in rows]
        skipped = skipped | passed


def expire(transaction: Transaction, ids: Sequence[int]) -> list[StatusChange]:
    """Fail those of the tasks that are still waiting, and past their deadline."""
    session = transaction.session
    trees.lock_trees_of(session, ids)
    locked = lifecycle.load(transaction, ids)
    still_overdue = set(session.values(_STILL_OVERDUE, ids=json_list(ids), now=transaction.now))
    tasks = [task for task in locked if task.id in still_overdue]
    return lifecycle.finalize(transaction, tasks, "Error", execution.deadline_passed())
