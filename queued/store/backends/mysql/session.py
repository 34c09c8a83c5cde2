"""Runs statements on MySQL or MariaDB, on our own connection or on an application's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf
from typing import TYPE_CHECKING, Any

from sqlalchemy import ClauseElement, Insert

from queued.store.backends.mysql import errors
from queued.store.backends.mysql.connection import Facts, OwnConnection, SettingsSwitch
from queued.store.backends.mysql.literals import Literals
from queued.store.session import Row, Session

if TYPE_CHECKING:
    from queued.store.backends.base import OpenSession
    from queued.store.backends.mysql.backend import MySQL

# Rows or queries are joined into statements of about this size.
_STATEMENT_BYTES = 512 * 1024
_VALUES = " VALUES "
_ON_ROWS = ("SELECT", "(SELECT", "WITH", "INSERT", "UPDATE", "DELETE")
# With that option, MariaDB rolls an application's whole transaction back if we lock a row that has
# changed since its snapshot. Our statements are written for the latest rows.
_ON_LATEST_ROWS = "SET STATEMENT innodb_snapshot_isolation = OFF FOR "


class MySQLSession(Session):
    """Writes the parameters into each statement, and refuses one that the server could not take."""

    backend: MySQL

    def __init__(
        self,
        backend: MySQL,
        send: Callable[[str], Any],
        *,
        connection: OwnConnection | None = None,
        outside: OpenSession | None = None,
    ) -> None:
        super().__init__(backend, backend.compiler, self._run_template, self._run_for_each)
        self._send = send
        # One of our own connections, or else what opens a session beside the application's.
        self.connection = connection
        self.outside = outside

    @property
    def facts(self) -> Facts:
        """Describe the connection that this session is on."""
        switch = self.connection.switch if self.connection else self._send
        assert isinstance(switch, SettingsSwitch)
        return switch.facts

    def rows(self, statement: ClauseElement, /, **given: Any) -> list[Row]:
        return list(self.cursor(statement, **given).fetchall())

    def script(self, sql: str) -> Any:
        try:
            return self.timed_call(self._checked_send, sql)
        except self.backend.driver_error as error:
            # MySQL has no IF NOT EXISTS for these, and an interrupted upgrade must be repeatable.
            is_repeated = errors.code_of(error) in (errors.DUPLICATE_COLUMN, errors.DUPLICATE_INDEX)
            if not (is_repeated and sql.startswith("ALTER TABLE")):
                raise

    def post_scripts(self, scripts: list[str]) -> None:
        for sql in scripts:
            self.script(sql)

    def execute(self, template: str, /, **parameters: Any) -> Any:
        """Run SQL that has the placeholders of `Literals`, and return the cursor."""
        return self.timed_call(self._run_template, template, parameters)

    def render(self, statement: ClauseElement, /, **given: Any) -> str:
        """Return a statement's SQL, with its parameters written in."""
        compiled = self._compiler.compile(statement)
        sql: str = self.timed_call(self._filled, compiled.sql, compiled.arguments(given))
        return sql

    def insert_many(
        self, statement: Insert, rows: Iterable[Mapping[str, Any]], ending: str = ""
    ) -> list[tuple[int, int]]:
        """Insert rows in the order given, with as few statements as possible.

        `ending` is SQL to follow the VALUES. Returns each statement's first id and its row count.
        """
        compiled = self._compiler.compile(statement)
        self.writes += compiled.is_write
        inserts = self._inserts(compiled.sql, map(compiled.arguments, rows))
        cursors = (self.script(sql + ending) for sql in inserts)
        return [(cursor.lastrowid, cursor.rowcount) for cursor in cursors]

    def _run_template(self, template: str, parameters: Mapping[str, Any]) -> Any:
        return self._checked_send(self._filled(template, parameters))

    def _run_for_each(self, template: str, rows: list[Mapping[str, Any]]) -> None:
        if template.startswith("INSERT") and _VALUES in template:
            for sql in self._inserts(template, rows):
                self.script(sql)
        else:
            for row in rows:
                self._run_template(template, row)

    def _inserts(self, template: str, rows: Iterable[Mapping[str, Any]]) -> Iterator[str]:
        """Yield INSERTs of many rows."""
        start, _, values = template.partition(_VALUES)
        filled = self.timed_call(lambda: [self._filled(values, row) for row in rows])
        for group in self.in_groups(filled):
            yield f"{start}{_VALUES}{', '.join(group)}"

    def in_groups(self, parts: Iterable[str], most: float = inf) -> Iterator[list[str]]:
        """Group pieces of SQL, so that each group is small enough for one statement."""
        limit = min(_STATEMENT_BYTES, self.backend.largest_statement // 2)
        group: list[str] = []
        size = 0
        for part in parts:
            if group and (size + len(part) > limit or len(group) >= most):
                yield group
                group = []
                size = 0
            group.append(part)
            size += len(part)
        if group:
            yield group

    def _filled(self, template: str, parameters: Mapping[str, Any]) -> str:
        return template % Literals(parameters, self.backend.schema)

    def _checked_send(self, sql: str) -> Any:
        is_shared = self.connection is None or self.connection.is_shared
        if is_shared and sql.startswith(_ON_ROWS) and self._has_snapshot_isolation():
            sql = _ON_LATEST_ROWS + sql
        self.backend.check_statement_size(len(sql))
        return self._send(sql)

    def _has_snapshot_isolation(self) -> bool:
        """Tell whether the server has that option, which any connection can turn on."""
        if self.backend.has_snapshot_isolation is None:
            found = self._send("SHOW VARIABLES LIKE 'innodb_snapshot_isolation'").fetchall()
            self.backend.has_snapshot_isolation = bool(found)
        return self.backend.has_snapshot_isolation
