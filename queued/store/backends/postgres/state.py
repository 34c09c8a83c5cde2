"""Resets a PostgreSQL session after a task, through psycopg or psycopg2."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from queued.store.backends.connection_state import ConnectionState

if TYPE_CHECKING:
    from queued.store.backends.base import TransactionOptions

_CHANGED_SETTINGS = (
    "FROM pg_catalog.pg_settings WHERE source = 'session' AND NOT name ^@ 'transaction_'"
)
_READ_STATE = (
    "SELECT pg_backend_pid(), current_setting('role'), (SELECT string_agg("
    f"'; SELECT set_config(' || quote_literal(name) || ', ' || quote_literal(setting) || ', false)'"
    f", '') {_CHANGED_SETTINGS})"
)
# These are the parts of DISCARD ALL, which cannot run in a transaction. The timeout goes first, in
# case the task has left a very short one.
_DISCARD = "RESET ALL; SET SESSION AUTHORIZATION DEFAULT; CLOSE ALL; UNLISTEN *; DISCARD TEMP"
# The driver's own prepared statements stay.
_RELEASE = (
    "DISCARD SEQUENCES; SELECT pg_catalog.pg_advisory_unlock_all();"
    " SELECT 'DEALLOCATE ' || pg_catalog.quote_ident(name)"
    " FROM pg_catalog.pg_prepared_statement() WHERE from_sql"
)
_NEVER = 2**62


class PostgresState(ConnectionState):
    """Resets a session in place.

    Behind a pooler, the end of a transaction may hand the session to another client, so all is
    undone before that end too.
    """

    attributes = ("cursor_factory", "prepare_threshold", "row_factory")
    drops_set_up = True

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        ((server_pid, role, settings),) = self._run(_READ_STATE)
        self._is_restored = False
        self._is_pooled = server_pid != connection.info.backend_pid
        quoted = role.replace('"', '""')
        set_role = "SET ROLE NONE" if role == "none" else f'SET ROLE "{quoted}"'
        self._set_up = f"SET ROLE NONE{settings or ''}; {set_role}"

    def lend(self) -> None:
        super().lend()
        self._is_restored = False
        # A prepared statement fails once its table is another tenant's, with other types.
        if getattr(self.connection, "prepare_threshold", None) is not None:
            self.connection.prepare_threshold = _NEVER

    def restore(self, options: TransactionOptions | None, schema: str | None) -> None:
        from queued.store.backends.postgres import sql

        if options is None:
            reset = f"SELECT pg_catalog.set_config(name, reset_val, false) {_CHANGED_SETTINGS}"
            self._run(f"{reset}; {self._set_up}")
            return
        # The task's deferred triggers still need its settings. They can also wait for other
        # writers, and must do so before rows of the queue are locked.
        steps = ["SET CONSTRAINTS ALL IMMEDIATE", _DISCARD, self._set_up, *sql.settings(options)]
        steps.append("SET LOCAL idle_in_transaction_session_timeout = '5s'")
        # Where they can, its locks last until the commit.
        if self._is_pooled:
            self._release(*steps)
        else:
            self._run("; ".join(steps))
        self._is_restored = True

    def abandon(self) -> None:
        if self._is_pooled and self.connection.info.transaction_status:
            self._release("ROLLBACK AND CHAIN")

    def reset(self) -> bool:
        if self.connection.info.transaction_status or not self.connection.autocommit:
            return False
        self._release(*() if self._is_restored else (_DISCARD, self._set_up))
        return True

    def _release(self, *first: str) -> None:
        """Run some statements, and then drop the session's locks and prepared statements."""
        if deallocations := self._run("; ".join([*first, _RELEASE])):
            self._run("; ".join(statement for (statement,) in deallocations))

    def _run(self, script: str) -> list[Any]:
        """Run statements in one round trip, and return the rows of the last."""
        with self.connection.cursor() as cursor:
            cursor.execute(script)
            # psycopg2 has only the last result.
            while hasattr(cursor, "pgresult") and cursor.nextset():
                pass
            return list(cursor.fetchall()) if cursor.description else []
