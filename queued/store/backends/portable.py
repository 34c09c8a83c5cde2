"""Builds the statements of the portable operations in `base.Backend`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, Insert, Select, Table, Update, bindparam, func, select, update

from queued.store.expressions import sql_literal
from queued.store.statements import READY_ROWS
from queued.store.tables import keys, lanes, q, settings

if TYPE_CHECKING:
    from queued.store.backends.base import Backend

Columns = tuple[ColumnElement[Any], ...]


@dataclass(frozen=True, eq=False)
class Upsert:
    """Describes a row to insert, and the UPDATE to run instead if its key is taken."""

    table: Table
    values: Mapping[str, Any]
    otherwise: Update | None = None


KEY_HOLDER = select(func.max(keys.c.task_id)).where(
    keys.c.unique_key == bindparam("key"), keys.c.model.in_([bindparam("model"), sql_literal("")])
)
LOCK_READY_ROWS = READY_ROWS.with_for_update(key_share=True, skip_locked=True)
TAKE_LANE = Upsert(lanes, {name: bindparam(name) for name in ("run_category", "seat", "holder")})
LOCK_NAME = Upsert(
    settings,
    {"name": bindparam("lock"), "value": ""},
    update(settings).where(settings.c.name == bindparam("lock")).values(value=""),
)


@cache
def insert_row_if_absent(kind: "type[Backend]", upsert: Upsert, **options: Any) -> Insert:
    """Build an upsert's INSERT, in the spelling of one kind of backend."""
    return kind.insert_if_absent(upsert.table).values(upsert.values).execution_options(**options)


@cache
def upsert_of(columns: Columns, overwrite: bool) -> Upsert:
    """Build the upsert of one row, whose parameters are `value0`, `value1` and so on."""
    values: dict[str, Any] = {c.name: bindparam(f"value{n}") for n, c in enumerate(columns)}
    key = columns[0]
    existing = update(key.table).where(key == values[key.name])
    return Upsert(key.table, values, existing.values(values if overwrite else {key.name: key}))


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
def lock_rows_of(statement: Update, columns: Columns) -> Select[Any]:
    """Build the query that locks and reads the rows that an UPDATE would change."""
    assert statement.whereclause is not None
    query = select(*columns).select_from(statement.table).where(statement.whereclause)
    return query.with_for_update(key_share=True)
