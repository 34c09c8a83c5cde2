"""Notices a task that changes its MySQL session, whose connection is then replaced."""

from __future__ import annotations

import re
from functools import partial
from typing import TYPE_CHECKING, Any

from queued.store.backends.connection_state import ConnectionState

if TYPE_CHECKING:
    from queued.store.backends.base import TransactionOptions

_TEXT = re.compile(rb"'(?:[^'\\]++|\\.)*+'|`[^`]*+`", re.DOTALL)
# Any statement but these, a user variable, or a named lock.
_MAY_CHANGE_SESSION = re.compile(
    rb"(?:^|;)\s*+(?!$|\(|(?:SELECT|INSERT|UPDATE|DELETE|REPLACE|WITH|SHOW|SAVEPOINT|RELEASE"
    rb"|COMMIT|ROLLBACK)\b)|(?<!@)@(?!@)|\bGET_LOCK\b",
    re.IGNORECASE,
)
# The variables that would change what our statements do.
_VARIABLES = (
    "character_set_client",
    "character_set_results",
    "collation_connection",
    "auto_increment_increment",
    "auto_increment_offset",
    "completion_type",
    "div_precision_increment",
    "foreign_key_checks",
    "max_join_size",
    "optimizer_switch",
    "sql_auto_is_null",
    "sql_big_selects",
    "sql_mode",
    "sql_safe_updates",
    "sql_select_limit",
    "time_zone",
    "unique_checks",
)
_READ_STATE = f"SELECT DATABASE(), CURRENT_ROLE(), @@{', @@'.join(_VARIABLES)} LIMIT 1"
_SET_STATE = (
    f"SET SESSION {' = %s, '.join(_VARIABLES)} = %s, timestamp = DEFAULT"
    " /*M! , max_statement_time = DEFAULT */"
)


class MySQLState(ConnectionState):
    """Reads a task's statements, since the drivers do not offer the server's command to reset."""

    attributes = ("cursorclass",)

    def __init__(self, connection: Any) -> None:
        raw = getattr(connection, "raw", connection)
        super().__init__(raw)
        self._is_changed = False
        self._saved: tuple[Any, ...] = ()
        # Every cursor of either driver sends its statements through `query`.
        raw.query = partial(self._query, type(raw).query)
        raw.select_db = partial(self._change, type(raw).select_db)
        raw.set_character_set = partial(self._change, type(raw).set_character_set)

    def prepare_to_restore(self) -> None:
        self._saved = self._saved or self._run(_READ_STATE)

    def restore(self, options: TransactionOptions | None, schema: str | None) -> None:
        from queued.store.tables import metadata

        if not self._is_changed:
            return
        database, role, *values = self._saved
        self._run(_SET_STATE, values)
        if self._run("SELECT CURRENT_ROLE()") != (role,):
            # MySQL gives its roles as SQL, and MariaDB gives a name.
            is_sql = role is None or role == "NONE" or role.startswith("`")
            self._run(f"SET ROLE {(role or 'NONE') if is_sql else _quoted(role)}")
        self.connection.select_db(database)
        tables = (f"{_quoted(schema or database)}.{name}" for name in metadata.tables)
        self._run(f"DROP TEMPORARY TABLE IF EXISTS {', '.join(tables)}")

    def reset(self) -> bool:
        return not self._is_changed and bool(self.connection.get_autocommit())

    def _query(self, query: Any, sql: str | bytes, *args: Any, **kwargs: Any) -> Any:
        if self.is_lent and not self._is_changed:
            text = sql.encode(errors="replace") if isinstance(sql, str) else sql
            self._is_changed = bool(_MAY_CHANGE_SESSION.search(_TEXT.sub(b"", text)))
        return query(self.connection, sql, *args, **kwargs)

    def _change(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_changed |= self.is_lent
        return method(self.connection, *args, **kwargs)

    def _run(self, sql: str, values: list[Any] | None = None) -> tuple[Any, ...]:
        """Run a statement, and return its first row."""
        from queued.store.backends.mysql.drivers import plain_cursor

        with plain_cursor(self.connection) as cursor:
            cursor.execute(sql, values)
            return tuple(cursor.fetchone() or ())


def _quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"
