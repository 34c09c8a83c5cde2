"""Holds the SQL that only MySQL and MariaDB understand.

Where the two differ, a statement has both spellings, each in a comment that only its server runs.
So nothing depends on which of them a URL leads to. Nothing depends on a session's time zone either.
"""

import re
from functools import cache
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Insert,
    Select,
    Text,
    Update,
    bindparam,
    insert,
    literal,
    select,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from queued.payloads import letter_case
from queued.store import expressions
from queued.store.backends.portable import Columns, Upsert
from queued.store.expressions import in_list
from queued.store.migrations.mysql import EXACT
from queued.store.statements import IDS
from queued.store.tables import lanes

_EPOCH = "TIMESTAMP '1970-01-01 00:00:00.000000'"
TO_EPOCH = f"(TIMESTAMPDIFF(MICROSECOND, {_EPOCH}, {{0}}) / 1e6)"
TO_INSTANT = f"TIMESTAMPADD(MICROSECOND, CAST(ROUND(({{0}}) * 1e6) AS SIGNED), {_EPOCH})"

# Text, quoted names and comments. The group has what the server runs all the same.
QUOTED = re.compile(
    r"""/\*M?!\d*(.*?)\*/|\b(?:EXECUTE\s+IMMEDIATE|PREPARE\s+\S+\s+FROM)\s*['"]((?:[^'"\\]|\\.)*+)"""
    r"""(?:['"])|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|`[^`]*`|/\*.*?\*/|(?:--\s|#)[^\n]*""",
    re.IGNORECASE | re.DOTALL,
)
# The statements that commit whatever came before them.
COMMITS = re.compile(
    r"(SET\s+STATEMENT\s.*?\sFOR\s+|BEGIN\s+NOT\s+ATOMIC\s+)*"
    r"(COMMIT|BEGIN(?!\s+NOT)|START|ALTER|RENAME|TRUNCATE|LOCK|GRANT|REVOKE|FLUSH|OPTIMIZE|REPAIR"
    r"|RESET|(UN)?INSTALL|CHANGE|STOP|BACKUP|CACHE\s+INDEX|LOAD\s+INDEX|SET\s+PASSWORD"
    r"|(ANALYZE|CHECK)\s+(LOCAL\s+|NO_WRITE_TO_BINLOG\s+)?(TABLES?|VIEW)"
    r"|(CREATE|DROP)(?!\s+(OR\s+REPLACE\s+)?TEMPORARY|\s+PREPARE)"
    r"|SET\s(.*[\s,.])?(@@)?AUTOCOMMIT(?=\s*:?=))\b",
    re.IGNORECASE | re.DOTALL,
)
LANE_HOLDERS = select(lanes.c.run_category, lanes.c.holder).where(
    in_list(lanes.c.run_category, "categories"), lanes.c.seat == bindparam("seat")
)
TAKE_LANE = (
    insert(lanes)
    .prefix_with("IGNORE")
    .values({name: bindparam(name) for name in ("run_category", "seat", "holder")})
    .execution_options(bookkeeping=True)
)
HAS_TABLE = (
    "SELECT count(*) FROM information_schema.TABLES"
    " WHERE TABLE_SCHEMA = %(database)s AND TABLE_NAME = %(name)s"
)
OLD_TRANSACTIONS = (
    "SELECT trx_mysql_thread_id, TIMESTAMPDIFF(SECOND, trx_started, NOW()) AS age"
    " FROM information_schema.INNODB_TRX WHERE trx_mysql_thread_id NOT IN (0, CONNECTION_ID())"
    " HAVING age >= %(seconds)s ORDER BY age DESC"
)


def list_table(encoded: str, *, of_numbers: bool) -> str:
    """Spell a JSON list as a table, with the one column `value`."""
    kind = "BIGINT" if of_numbers else f"LONGTEXT CHARACTER SET utf8mb4 COLLATE {EXACT}"
    return f"JSON_TABLE({encoded}, '$[*]' COLUMNS (value {kind} PATH '$'))"


expressions.define_functions(
    "mysql",
    {
        expressions.to_instant: TO_INSTANT,
        expressions.to_epoch: TO_EPOCH,
        expressions.clock: "UTC_TIMESTAMP(6)",
        expressions.statement_time: "UTC_TIMESTAMP(6)",
        expressions.byte_length: "length({0})",
        expressions.position: f"instr(CONVERT({{0}} USING utf8mb4) COLLATE {EXACT}, {{1}})",
        expressions.as_unicode: "{0}",
        expressions.equals_in_order: "{0} = {1}",
        expressions.list_elements: list_table("{0}", of_numbers=False),
        **expressions.WITHOUT_HORIZONS,
    },
)


@compiles(expressions.contains_in_any_case, "mysql")
def _contains(call: Any, compiler: SQLCompiler, **options: Any) -> str:
    """Replace the letters beyond ASCII one by one, since `lower` does not know them all."""

    def text(value: str) -> str:
        return compiler.process(literal(value, Text), **options)

    column, wanted = call.clauses
    folded = compiler.process(column, **options)
    for other, usual in letter_case.usual_forms(wanted.value).items():
        folded = f"replace({folded}, {text(other)}, {text(usual)})"
    # It comes last, because MySQL cuts a text short that `lower` would make longer.
    return f"(instr(lower({folded}), {text(letter_case.fold(wanted.value))}) > 0)"


@compiles(expressions.in_numbers, "mysql")
@compiles(expressions.in_texts, "mysql")
def _in_list(call: Any, compiler: SQLCompiler, **options: Any) -> str:
    """Write the list out. Joined to a JSON list instead, an UPDATE would scan the table."""
    column, placeholder = (compiler.process(each, **options) for each in call.clauses)
    name = placeholder.removeprefix("%(").removesuffix(")s")
    return f"({column} IN %(list:{name})s AND %(any:{name})s)"


@cache
def insert_values(upsert: Upsert) -> Insert:
    return insert(upsert.table).values(upsert.values)


@cache
def insert_columns(columns: Columns, *, bookkeeping: bool) -> Insert:
    values: dict[str, Any] = {each.name: bindparam(each.name) for each in columns}
    return insert(columns[0].table).values(values).execution_options(bookkeeping=bookkeeping)


@cache
def update_listed(statement: Update, column: ColumnElement[Any] | None) -> Update:
    """Limit an UPDATE to the list `ids`, and make it set `column` to the parameter `own`."""
    listed = statement.where(IDS)
    return (
        listed if column is None else listed.values({column: bindparam("own", type_=column.type)})
    )


@cache
def lock_rows_of(statement: Update, columns: Columns) -> Select[Any]:
    """Build the query that locks and reads the rows that an UPDATE would change."""
    assert statement.whereclause is not None
    query = select(*columns).select_from(statement.table).where(statement.whereclause)
    return query.with_for_update(key_share=True)
