"""Holds the SQL that only SQLite understands."""

from functools import cache
from typing import Any

from sqlalchemy import ClauseElement, Text, cast, func, literal, select, text, true
from sqlalchemy.dialects import sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from queued.payloads import letter_case
from queued.store import expressions
from queued.store.backends.portable import Columns
from queued.store.expressions import Instant, elements, sql_literal, to_epoch
from queued.store.statements import READY_ROWS

_TIME_FORMAT = "'%Y-%m-%d %H:%M:%f'"
_LONGEST_PATTERN = 49_000

expressions.define_functions(
    "sqlite",
    {
        expressions.to_instant: f"strftime({_TIME_FORMAT}, {{0}}, 'unixepoch')",
        expressions.to_epoch: "(round((julianday({0}) - 2440587.5) * 86400000) / 1000)",
        expressions.clock: f"strftime({_TIME_FORMAT}, 'now')",
        expressions.statement_time: f"strftime({_TIME_FORMAT}, 'now')",
        expressions.byte_length: "length(CAST({0} AS BLOB))",
        expressions.position: "instr({0}, {1})",
        expressions.as_unicode: "as_unicode(CAST(coalesce({0}, '') AS BLOB))",
        expressions.equals_in_order: "{0} = {1}",
        expressions.in_numbers: "({0} IN (SELECT value FROM json_each({1})))",
        expressions.in_texts: "({0} IN (SELECT value FROM json_each({1})))",
        expressions.list_elements: "json_each({0})",
        **expressions.WITHOUT_HORIZONS,
    },
)


@cache
def upsert_from_list(columns: Columns, overwrite: bool) -> ClauseElement:
    """Build the statement of `upsert_rows`, which takes the rows as one JSON list."""
    key, *others = names = [column.name for column in columns]
    row = elements("rows").c.value
    values = (func.json_extract(row, sql_literal(f"$[{n}]")) for n in range(len(names)))
    # Without a WHERE, ON CONFLICT would be read as the start of a join's condition.
    statement = sqlite.insert(columns[0].table).from_select(names, select(*values).where(true()))
    if not overwrite:
        return statement.on_conflict_do_nothing()
    changes = {name: statement.excluded[name] for name in others}
    return statement.on_conflict_do_update(index_elements=[key], set_=changes)


@compiles(expressions.contains_in_any_case, "sqlite")
def _contains(call: Any, compiler: SQLCompiler, **options: Any) -> str:
    """List the forms of each letter in a GLOB pattern, since `lower` knows only ASCII."""
    column, wanted = call.clauses
    sets = ((each, letter_case.forms(each)) for each in wanted.value)
    pattern = "".join(f"[{forms}]" if forms != c or c in "*?[" else c for c, forms in sets)
    if wanted.value.isascii() or len(pattern.encode()) > _LONGEST_PATTERN:
        condition = func.instr(func.lower(column), func.lower(wanted)) > 0
    else:
        condition = cast(column, Text).bool_op("GLOB")(literal(f"*{pattern}*", Text))
    return f"({compiler.process(condition, **options)})"


def _as_json(column: Any) -> Any:
    if isinstance(column.type, Instant):
        return to_epoch(column)
    return cast(column, Text) if isinstance(column.type, Text) else column


# Each row is one JSON array, because the driver gives up the GIL for every value of every row.
READY_ROWS_AS_JSON = READY_ROWS.with_only_columns(
    func.json_array(*map(_as_json, READY_ROWS.selected_columns))
)
HAS_TABLE = text("SELECT count(*) FROM sqlite_master WHERE lower(name) = :name")
LAST_ID = text("SELECT last_insert_rowid()")
# `SQLite.prepare` defines as_unicode.
REPAIR_CATEGORY = text(
    "UPDATE queue SET run_category = as_unicode(CAST(run_category AS BLOB))"
    " WHERE CAST(run_category AS BLOB) = :stored"
)
