"""Builds the conditions and statements on `queue` that several modules share."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any

from sqlalchemy import (
    BigInteger,
    ClauseElement,
    Double,
    Insert,
    Integer,
    Select,
    Text,
    Update,
    bindparam,
    case,
    false,
    func,
    insert,
    literal_column,
    null,
    select,
    true,
    update,
)

from queued.domain.execution import TaskRow
from queued.store.expressions import (
    byte_length,
    clock,
    in_list,
    json_list,
    sql_literal,
    to_epoch,
    to_instant,
    unchecked,
    unindexed,
    with_horizon,
)
from queued.store.horizons import HORIZON
from queued.store.session import Session
from queued.store.tables import READY, RUN_ORDER, q, queue

# Larger documents are read only for tasks that are claimed, not for all that are looked at.
INLINE_BYTES = 4096

IDS = in_list(q.id, "ids")
EXISTING = select(q.id).where(IDS)
LOCK_AVAILABLE = EXISTING.with_for_update(key_share=True, skip_locked=True)
PROCESSOR = bindparam("processor", type_=BigInteger)
HELD_BY_PROCESSOR = unindexed(q.holder == PROCESSOR)

_ZERO: Any = literal_column("0")
_SIZE = func.coalesce(byte_length(q.payload), _ZERO) + func.coalesce(
    byte_length(q.meta_data), _ZERO
)
# Only a ready task can have been read by a cycle. See tasks/debouncing.py.
_REVISION = func.coalesce(q.revision, _ZERO)
NEXT_REVISION = case((q.run_at.is_(None), _REVISION + literal_column("1")), else_=q.revision)
SAME_REVISION = unindexed(bindparam("revision", type_=BigInteger) == _REVISION)
_IS_SMALL = literal_column(str(INLINE_BYTES)) >= _SIZE
_COMPUTED = {
    "payload": case((_IS_SMALL, unchecked(q.payload))),
    "meta_data": case((_IS_SMALL, unchecked(q.meta_data))),
    "size": _SIZE,
    "due": func.coalesce(q.due, q.created),
}
TASK_ROW = select(*(_COMPUTED.get(name, q.get(name)).label(name) for name in TaskRow._fields))  # type: ignore[union-attr]

_DEFAULTS: dict[str, Any] = {
    "run_category": sql_literal("default"),
    "priority": _ZERO,
    "break_on_child_fail": false(),
}


def ready_rows_of(category: Any) -> Select[Any]:
    """Select a category's ready tasks, in the order in which they run."""
    return TASK_ROW.where(q.run_category == category, READY).order_by(*RUN_ORDER)


READY_ROWS = ready_rows_of(bindparam("category", type_=Text)).limit(
    bindparam("depth", type_=Integer)
)
NOT_PASSED = ~unindexed(in_list(q.place, "passed"))
_IS_NEW_ENOUGH = with_horizon(true(), q.writer >= HORIZON)
LOCK_READY_ROWS = READY_ROWS.where(NOT_PASSED, _IS_NEW_ENOUGH).with_for_update(
    key_share=True, skip_locked=True
)


def stored_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """Work out what to insert, given an expression for each key that some of the tasks have."""
    values = {
        name: func.coalesce(value, _DEFAULTS[name]) if name in _DEFAULTS else value
        for name, value in given.items()
    }
    if (delay := values.pop("delay", None)) is not None:
        delayed = to_instant(to_epoch(clock()) + delay)
        values["run_at"] = func.coalesce(values.get("run_at", null()), delayed)
        values["due"] = case((delay.is_not(None), clock()))
    return values


@cache
def insert_task(columns: tuple[str, ...]) -> Insert:
    """Build the INSERT of one task that has these keys."""
    given = {
        name: bindparam(name, None, Double() if name == "delay" else q[name].type)
        for name in columns
    }
    return insert(queue).values(stored_values(given))


@cache
def _assignment(columns: tuple[str, ...]) -> ClauseElement:
    values = {name: bindparam(name, type_=q[name].type) for name in columns}
    return update(queue).where(IDS).values(values)


def assign(session: Session, ids: Iterable[int], /, **values: Any) -> None:
    """Set columns of tasks that this transaction has locked."""
    session.post(_assignment(tuple(values)), ids=json_list(ids), **values)


def locked_by_others(session: Session, ids: set[int]) -> set[int]:
    """Lock what can be locked of these tasks without a wait, and return the ids of the rest."""
    missed = ids.difference(session.values(LOCK_AVAILABLE, ids=json_list(ids))) if ids else ids
    return set(session.values(EXISTING, ids=json_list(missed))) if missed else set()


def update_all(
    session: Session, statement: Update, ids: Collection[int], *, check_now: bool, **given: Any
) -> bool:
    """Run an UPDATE of these tasks, and return False if it has missed any.

    Without `check_now`, a miss makes this or a later statement raise Conflict instead.
    """
    if check_now:
        return session.run(statement, ids=json_list(ids), **given) == len(ids)
    session.backend.post_update(session, statement, len(ids), ids=json_list(ids), **given)
    return True
