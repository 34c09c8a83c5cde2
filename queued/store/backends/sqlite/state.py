"""Notices a task that changes its SQLite connection, which is then replaced."""

from __future__ import annotations

import sqlite3
from typing import TYPE_CHECKING

from queued.store.backends.connection_state import ConnectionState

if TYPE_CHECKING:
    from queued.store.backends.base import TransactionOptions

# The settings that would change what our statements do.
_FLAGS = (
    "case_sensitive_like",
    "count_changes",
    "ignore_check_constraints",
    "query_only",
    "recursive_triggers",
    "reverse_unordered_selects",
)
_SHADOWS = (
    "SELECT 'DROP ' || type || ' IF EXISTS temp.\"' || replace(name, '\"', '\"\"') || '\"'"
    " FROM sqlite_temp_master WHERE type <> 'index' AND tbl_name LIKE 'queue%'"
)


class SQLiteState(ConnectionState):
    """Has SQLite report each PRAGMA, ATTACH and temporary object. It has no way to reset them."""

    attributes = ("row_factory", "text_factory")

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__(connection)
        self._is_changed = False
        connection.set_authorizer(self._notice)

    def restore(self, options: TransactionOptions | None, schema: str | None) -> None:
        if self._is_changed:
            for flag in _FLAGS:
                self.connection.execute(f"PRAGMA {flag} = OFF")
            for (drop,) in self.connection.execute(_SHADOWS).fetchall():
                self.connection.execute(drop)

    def reset(self) -> bool:
        return not (self._is_changed or self.connection.in_transaction)

    def _notice(
        self, action: int, _name: str | None, value: str | None, database: str | None, _: object
    ) -> int:
        if self.is_lent:
            is_setting = action == sqlite3.SQLITE_PRAGMA and value is not None
            self._is_changed |= is_setting or action == sqlite3.SQLITE_ATTACH or database == "temp"
        return sqlite3.SQLITE_OK
