"""Chooses the index for a statement, as a database with partial indexes would.

Each partial index of `queue` is here an index on a generated column, which is NULL unless the row
meets the index's condition. A statement that has the condition is made to use that column.

The choice is then forced. A queue's statistics are nearly always stale, and a write that scans
waits for every row that another transaction has locked.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BinaryExpression,
    BooleanClauseList,
    ColumnElement,
    FromClause,
    Grouping,
    literal_column,
)
from sqlalchemy.sql import operators

from queued.store import expressions
from queued.store.expressions import sql_literal
from queued.store.tables import READY, UNFINISHED, flag, q, queue

_LOOKUPS = (expressions.in_numbers, expressions.in_texts, expressions.equals_in_order)


class Index(NamedTuple):
    """Names an index. A partial one has a generated column, which stands for an ordinary one."""

    name: str
    generated: str | None = None
    stands_for: str | None = None
    # What the generated column is for the rows that are wanted.
    test: str = "IS NOT NULL"


_PRIMARY = Index("PRIMARY")
_CHILDREN = Index("queue_children")
_OPEN_CHILDREN = Index("queue_open_children", "open_parent_id", "parent_id")
_CLAIMED = Index("queue_ready", "ready_category", test="IS NULL")
_BY_CONDITION = [
    (READY, Index("queue_ready", "ready_category", "run_category")),
    (flag(q.holds), Index("queue_holding", "holding_category", "run_category")),
    (flag(q.parked), Index("queue_parked", "parked_category", "run_category")),
    (flag(q.stopping), Index("queue_stopping", "stopping_holder", "holder")),
    (q.run_at.is_not(None), Index("queue_timers")),
    (
        q.deadline.is_not(None) & q.holder.is_(None) & UNFINISHED,
        Index("queue_deadlines", "open_deadline", "deadline"),
    ),
    (q.status == sql_literal("Error"), Index("queue_errors", "is_error", test="= 1")),
    (q.holder > literal_column("0"), _CLAIMED),
    (q.holder.is_not(None), _CLAIMED),
    (q.parent_id.is_not(None) & UNFINISHED, _OPEN_CHILDREN),
]


def choose(condition: ColumnElement[Any] | None) -> dict[FromClause, Index]:
    """Return the index for each table of a WHERE or ON, where there is a clear choice."""
    terms = [] if condition is None else list(_terms(condition))
    chosen: dict[FromClause, Index] = {}
    for column in filter(lambda each: each is not None, map(_looked_up, terms)):
        table = column.table
        # A table's first column is the first of its primary key.
        if column is table.c[0]:
            chosen[table] = _PRIMARY
        elif _stored_table(table) is queue and column.name == "parent_id":
            is_open = table is queue and _includes(terms, UNFINISHED)
            chosen.setdefault(table, _OPEN_CHILDREN if is_open else _CHILDREN)
        elif column is q.holder:
            chosen.setdefault(table, _CLAIMED)
    for required, index in _BY_CONDITION:
        if queue not in chosen and _includes(terms, required):
            chosen[queue] = index
    return chosen


def _terms(condition: Any) -> Iterator[Any]:
    """Split a condition at its ANDs."""
    if isinstance(condition, Grouping):
        yield from _terms(condition.element)
    elif isinstance(condition, BooleanClauseList) and condition.operator is operators.and_:
        for clause in condition.clauses:
            yield from _terms(clause)
    else:
        yield condition


def _includes(terms: Sequence[Any], required: ColumnElement[bool]) -> bool:
    return all(any(map(wanted.compare, terms)) for wanted in _terms(required))


def _looked_up(term: Any) -> Any:
    """Return the stored column that a term compares with given values, or None."""
    if not isinstance(term, BinaryExpression):
        return None
    function = getattr(term, "sql_function", None)
    if term.operator in (operators.eq, operators.between_op) or isinstance(function, _LOOKUPS):
        table = _stored_table(getattr(term.left, "table", None))
        return term.left if getattr(table, "metadata", None) is queue.metadata else None
    return None


def _stored_table(table: Any) -> Any:
    return getattr(table, "element", table)
