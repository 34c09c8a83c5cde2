"""Holds the statements of the operations in `backend.MySQL`."""

import re
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Insert, Update, bindparam, insert, select

from queued.store.backends.portable import Columns, Upsert
from queued.store.expressions import in_list
from queued.store.statements import IDS
from queued.store.tables import lanes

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


@cache
def insert_values(upsert: Upsert) -> Insert:
    return insert(upsert.table).values(upsert.values)


@cache
def insert_columns(columns: Columns) -> Insert:
    return insert(columns[0].table).values({each.name: bindparam(each.name) for each in columns})


@cache
def update_listed(statement: Update, column: ColumnElement[Any] | None) -> Update:
    """Limit an UPDATE to the list `ids`, and make it set `column` to the parameter `own`."""
    listed = statement.where(IDS)
    return (
        listed if column is None else listed.values({column: bindparam("own", type_=column.type)})
    )
