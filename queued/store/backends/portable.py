"""Builds the statements of the operations that have a body in `base.Backend`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Insert,
    Integer,
    Select,
    Table,
    Text,
    Update,
    bindparam,
    func,
    literal_column,
    null,
    select,
    true,
    update,
)

from queued.store.expressions import elements, sql_literal, unindexed
from queued.store.statements import PROCESSOR, ready_rows_of
from queued.store.tables import READY, keys, lanes, q, settings

Columns = tuple[ColumnElement[Any], ...]
# A backend's `insert_if_absent`.
InsertIfAbsent = Callable[[Table], Insert]

_ONE = literal_column("1", Integer)
_NEWEST = bindparam("newest", type_=q.id.type)


@dataclass(frozen=True, eq=False)
class Upsert:
    """Describes a row to insert, and the UPDATE to run instead if its key is taken."""

    table: Table
    values: Mapping[str, Any]
    otherwise: Update | None = None


KEY_HOLDER = select(func.max(keys.c.task_id)).where(
    keys.c.unique_key == bindparam("key"), keys.c.model.in_([bindparam("model"), sql_literal("")])
)
LOCK_NAME = Upsert(
    settings,
    {"name": bindparam("lock"), "value": ""},
    update(settings).where(settings.c.name == bindparam("lock")).values(value=""),
)


@cache
def insert_row_if_absent(start: InsertIfAbsent, upsert: Upsert) -> Insert:
    """Build an upsert's INSERT, in the spelling of one kind of backend."""
    return start(upsert.table).values(upsert.values)


@cache
def insert_columns_if_absent(start: InsertIfAbsent, columns: Columns) -> Insert:
    return start(columns[0].table).values({each: bindparam(each.name) for each in columns})


@cache
def update_one(statement: Update, column: ColumnElement[Any]) -> Update:
    """Limit an UPDATE to the id `task`, and make it set `column` to the parameter `own`."""
    own = bindparam("own", type_=column.type)
    return statement.where(q.id == bindparam("task")).values({column: own})


@cache
def lock_if_free(query: Select[Any]) -> Select[Any]:
    """Make a query of tasks lock them, and skip those that another transaction has locked."""
    return query.with_for_update(key_share=True, skip_locked=True)


@cache
def update_selected(statement: Update, chosen: Select[Any]) -> Update:
    return statement.where(q.id.in_(chosen.correlate(None)))


@cache
def returning(statement: Update, columns: Columns) -> Update:
    return statement.returning(*columns)


@cache
def update_chosen(statement: Update, chosen: Select[Any]) -> Update:
    return statement.where(q.id == chosen.correlate(None).scalar_subquery()).returning(q.id)


@cache
def take_lanes(start: InsertIfAbsent) -> Insert:
    # Without a WHERE, SQLite would read ON CONFLICT as the start of a join's condition.
    wanted = select(elements("categories").c.value, bindparam("seat", type_=Integer), PROCESSOR)
    return (
        start(lanes)
        .from_select(["run_category", "seat", "holder"], wanted.where(true()))
        .returning(lanes.c.run_category)
        .execution_options(bookkeeping=True)
    )


def _first_category(lower_bound: Any) -> Any:
    return (
        select(q.run_category)
        .where(READY, lower_bound, q.run_category < bindparam("high", type_=Text))
        .where(unindexed(q.id <= _NEWEST))
        .order_by(q.run_category)
        .limit(_ONE)
        .scalar_subquery()
    )


@cache
def skip_scan(with_models: bool) -> ClauseElement:
    """Build the query that lists the categories with ready tasks, by one seek for each."""
    first = _first_category(q.run_category >= bindparam("low", type_=Text))
    found = select(first.label("name"), _ONE.label("count")).cte("found", recursive=True)
    more = found.c.name.is_not(None) & (found.c.count < bindparam("most", type_=Integer))
    following = _first_category(q.run_category > found.c.name)
    found = found.union_all(select(following, found.c.count + _ONE).where(more))
    models = ready_rows_of(found.c.name).with_only_columns(q.model)
    model = models.limit(_ONE).scalar_subquery() if with_models else null()
    return select(found.c.name, model).where(found.c.name.is_not(None))
