"""Implements the store's operations on PostgreSQL, through psycopg."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from threading import Event, Timer
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from sqlalchemy import URL, ColumnElement, Engine, Insert, Table, Update, text
from sqlalchemy.dialects import postgresql

from queued.domain.execution import TaskRow
from queued.domain.new_task import NewTask
from queued.errors import Conflict, DatabaseError, Refused, SchemaError, SerializationFailure
from queued.store.backends.base import (
    ROWS_CHANGED,
    Backend,
    Capabilities,
    NamePage,
    TransactionOptions,
    TransactionState,
)
from queued.store.backends.notifier import ListenUnsupported, Notifier
from queued.store.backends.portable import Columns
from queued.store.backends.postgres import connecting, sql
from queued.store.backends.postgres.pipeline import Pipeline
from queued.store.expressions import json_list
from queued.store.horizons import NO_HORIZONS, ReadyHorizons
from queued.store.session import Compiler, Row, Session, as_named

# A deadlock and a lock timeout.
_CONFLICTS = ("40P01", "55P03")
_SERIALIZATION_FAILURE = "40001"
_INVALID_TEXT = "22P02"
# The codes, or their classes, that are about the connection or the server. Any other is about the
# statement, including those that a trigger makes up.
_TRANSIENT = ("08", "25", "26", "28", "3D", "40", "42P05", "53", "55006", "57", "58", "72", "XX000")
_REMEDIES = {
    "25006": "; it is a read-only standby, so point database_url at the primary",
    "42501": "; grant that to this role, or run `queue db upgrade` as the tables' owner",
    "53100": "; free some disk space",
}


_STATES: dict[str, TransactionState] = {"IDLE": "idle", "INERROR": "aborted"}

# A category with so many old tasks keeps the horizon that it has.
_MOST_COUNTED = 100
_CHECK_INTERVAL = 10.0
_PROBE_SECONDS = 2.0

# Where each session has left the row of its latest `update_own_row`.
_last_addresses: WeakKeyDictionary[Session, str] = WeakKeyDictionary()


class Postgres(Backend):
    """Keeps the queue on a PostgreSQL server, which may be behind a pooler."""

    capabilities = Capabilities(row_locks=True, is_file=False, aborts_on_error=True)
    driver_error = psycopg.Error
    read_url = staticmethod(connecting.read_url)
    quoted = re.compile(
        r"""\b[eE]'(?:[^'\\]|\\.|'')*+'|'[^']*'|"[^"]*"|/\*.*?\*/|--[^\n]*"""
        r"|(?<!\w)(\$\w*\$).*?\1",
        re.DOTALL,
    )

    def connect(self, url: URL | None = None) -> psycopg.Connection[Any]:
        return connecting.connect(connecting.connection_options(url or self.url))

    def connect_like(self, engine: Engine) -> psycopg.Connection[Any]:
        return connecting.connect_like(engine, self.url)

    def prepare(self, connection: psycopg.Connection[Any]) -> None:
        connection.autocommit = True
        # A pooler makes up the process id that it announces, and loses prepared statements.
        connection.prepare_threshold = None
        ((server_pid, is_exact),) = connection.execute(f"SELECT pg_backend_pid(), {sql.IS_EXACT}")
        if not is_exact:
            connection.execute(sql.MAKE_EXACT)
        if server_pid == connection.info.backend_pid:
            connection.prepare_threshold = 1

    def dedicated_session(self, compiler: Compiler, connection: psycopg.Connection[Any]) -> Session:
        pipeline = Pipeline(connection)
        return Session(
            self, compiler, pipeline.execute, pipeline.execute_many, pipeline.post, pipeline.follow
        )

    def socket_of(self, connection: psycopg.Connection[Any]) -> int:
        return connection.fileno()

    def begin(self, session: Session, options: TransactionOptions) -> None:
        session.post_scripts(sql.begin(options))

    def begin_shared(self, session: Session, options: TransactionOptions) -> bool:
        begin, *settings = sql.begin(options)
        cursor = session.script("; ".join([begin, sql.READS_SNAPSHOT.text, *settings]))
        cursor.nextset()
        return bool(cursor.fetchone()[0])

    def reads_snapshot(self, session: Session) -> bool:
        return bool(session.value(sql.READS_SNAPSHOT))

    def end_idle(self, session: Session) -> None:
        session.post_scripts(["SET LOCAL synchronous_commit = off"])
        session.script("COMMIT")

    def check_deferred(self, session: Session) -> None:
        session.script("SET CONSTRAINTS ALL IMMEDIATE")

    def lock_name(self, session: Session, name: str) -> None:
        session.run(sql.LOCK_NAME, name=f"queued {name}")

    def caller_cursor(self, connection: Any) -> Any:
        if isinstance(connection, psycopg.Connection):
            return psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row)
        return connection.cursor(cursor_factory=import_module("psycopg2.extensions").cursor)

    def join_transaction(self, session: Session, connection: Any) -> tuple[bool, bool]:
        # Outside autocommit, the driver begins a transaction by itself.
        if not connection.autocommit or _is_in_transaction(connection):
            return False, False
        session.script("BEGIN ISOLATION LEVEL READ COMMITTED")
        return True, True

    def adopt_transaction(self, session: Session, options: TransactionOptions) -> None:
        if options.isolation_level:
            session.script(f"SET TRANSACTION ISOLATION LEVEL {options.isolation_level}")
        session.post_scripts(sql.settings(options))

    def transaction_state(self, connection: psycopg.Connection[Any]) -> TransactionState:
        return _STATES.get(connection.info.transaction_status.name, "open")

    def translate(self, error: Exception, where: str) -> DatabaseError:
        state = getattr(error, "sqlstate", None)
        cause = str(error).strip().partition("\n")[0]
        if state == _SERIALIZATION_FAILURE:
            return SerializationFailure(f"{where}: {cause}")
        if state == _INVALID_TEXT and ROWS_CHANGED in cause:
            return Conflict(ROWS_CHANGED)
        if state in _CONFLICTS:
            return Conflict(f"{where}: {cause}; another transaction holds rows of the queue")
        if isinstance(error, psycopg.DataError) or (state and not state.startswith(_TRANSIENT)):
            return Refused(f"{where}: {cause}{_REMEDIES.get(state or '', '')}")
        if state is None:
            # The server's refusal of a connection comes without a code.
            remedy = (
                "create it, or correct"
                if "does not exist" in cause
                else "check that it is running, and"
            )
            return DatabaseError(f"cannot reach {where}: {cause}; {remedy} database_url")
        return DatabaseError(f"{where}: {cause}{_REMEDIES.get(state, '')}")

    def has_table(self, session: Session, name: str) -> bool:
        return bool(session.value(sql.HAS_TABLE, schema=self.schema, name=name))

    def lock_schema(self, session: Session) -> None:
        self.lock_name(session, "migrations")
        if (encoding := session.value(text("SHOW server_encoding"))) != "UTF8":
            raise SchemaError(
                f"the database's encoding is {encoding}, which cannot hold every text; "
                "use one made with `createdb --encoding=UTF8 --template=template0`"
            )

    @staticmethod
    def insert_if_absent(table: Table) -> Insert:
        return postgresql.insert(table).on_conflict_do_nothing()

    def insert_row(
        self, session: Session, statement: Insert, channel: str | None, /, **parameters: Any
    ) -> int | None:
        returning = sql.returning_id(
            statement, notify=channel is not None, for_caller=session.is_callers
        )
        row_id: int | None = session.value(returning, channel=channel, **parameters)
        return row_id

    def insert_tasks(
        self, session: Session, columns: tuple[str, ...], tasks: Sequence[NewTask]
    ) -> list[int]:
        lists = {name: json_list([task.get(name) for task in tasks]) for name in columns}
        return sorted(session.values(sql.insert_from_lists(columns), **lists))

    def lock_free_keys(self, session: Session, keys: Sequence[tuple[str, str]]) -> None:
        # Under a snapshot, of two batches that share a free key one fails in any case.
        if not (session.is_callers and self.reads_snapshot(session)):
            session.run(sql.lock_keys(self.schema), keys=json_list(keys))

    def ready_categories(
        self, session: Session, page: NamePage, horizons: ReadyHorizons = NO_HORIZONS
    ) -> list[tuple[str, str | None]]:
        in_range = sorted(name for name in horizons.older if page.low <= name < page.high)
        older = _of(in_range[: page.most], 1, horizons)
        query = sql.ready_categories(page.with_models)
        return session.rows(query, **page._asdict(), **older, usual=horizons.usual)

    def oldest_writers(
        self, session: Session, categories: Sequence[str], horizons: ReadyHorizons, before: int
    ) -> dict[str, int]:
        given = _of(categories, _MOST_COUNTED, horizons)
        rows = session.rows(sql.oldest_writers(), **given, before=before)
        return {n: oldest if count < _MOST_COUNTED else horizons.of(n) for n, count, oldest in rows}

    def read_ready(
        self,
        session: Session,
        categories: Sequence[str],
        depth: int,
        horizons: ReadyHorizons = NO_HORIZONS,
    ) -> list[TaskRow]:
        return as_named(TaskRow, session.rows(sql.ready_rows(), **_of(categories, depth, horizons)))

    def read_ready_soon(
        self, session: Session, categories: Sequence[str], depth: int, horizons: ReadyHorizons
    ) -> Callable[[], list[TaskRow]]:
        rows = session.rows_after_next(sql.ready_rows(), **_of(categories, depth, horizons))
        return lambda: as_named(TaskRow, rows())

    def post_update(self, session: Session, statement: Update, rows: int, /, **given: Any) -> None:
        session.post(sql.counted(statement), expected_rows=rows, **given)

    def upsert_rows(
        self, session: Session, columns: Columns, rows: Sequence[Row], *, overwrite: bool
    ) -> None:
        lists = {f"list{n}": json_list(row[n] for row in rows) for n in range(len(columns))}
        session.post(sql.upsert_from_lists(columns, overwrite), **lists)

    def insert_rows(self, session: Session, columns: Columns, rows: Sequence[Row]) -> None:
        lists = {f"list{n}": json_list(row[n] for row in rows) for n in range(len(columns))}
        session.post(sql.insert_absent_from_lists(columns), **lists)

    def update_each(
        self,
        session: Session,
        statement: Update,
        column: ColumnElement[Any],
        values_by_id: Mapping[int, Any],
        /,
        **parameters: Any,
    ) -> None:
        lists = {"ids": json_list(values_by_id), "own": json_list(values_by_id.values())}
        session.post(sql.update_from_lists(statement, column), **lists, **parameters)

    def update_own_row(
        self, session: Session, statement: Update, columns: Columns, /, **parameters: Any
    ) -> Row | None:
        query = sql.by_address(statement, columns)
        row = session.row(query, address=_last_addresses.get(session), **parameters)
        if row is None:
            return None
        _last_addresses[session] = row[-1]
        return row[:-1]

    def notifier(self, *, notify: bool) -> Notifier:
        return PostgresNotifier(self) if notify else Notifier()

    def end_transactions(self, session: Session, tokens: Sequence[str]) -> None:
        # After SET ROLE, either that role or the one that logged in may have the right.
        self.begin(session, TransactionOptions())
        session.run(sql.END_TRANSACTIONS, tokens=json_list(tokens))
        session.script("SET LOCAL ROLE NONE")
        session.run(sql.END_TRANSACTIONS, tokens=json_list(tokens))
        session.script("COMMIT")

    def version(self, session: Session) -> str:
        return f"PostgreSQL {session.value(text('SHOW server_version'))}"

    def old_transactions(self, session: Session, seconds: float) -> list[tuple[str, float]]:
        rows = session.rows(sql.OLD_TRANSACTIONS, seconds=float(seconds))
        return [(f"SELECT pg_terminate_backend({pid})", age) for pid, age in rows]


def _of(categories: Sequence[str], depth: int, horizons: ReadyHorizons) -> dict[str, Any]:
    """Return the parameters of `sql.ready_rows`."""
    oldest = json_list(map(horizons.of, categories))
    return {"categories": json_list(categories), "horizons": oldest, "depth": depth}


def _is_in_transaction(connection: Any) -> bool:
    if hasattr(connection, "info"):
        return bool(connection.info.transaction_status)
    return bool(connection.driver_connection.is_in_transaction())  # SQLAlchemy's asyncpg adapter


class PostgresNotifier(Notifier):
    """Wakes processors with LISTEN and NOTIFY, on one channel per schema."""

    can_listen = True

    def __init__(self, backend: Postgres) -> None:
        self._backend = backend
        self._pooler_keeps_sessions: bool | None = None
        self.channel = f"queued_{backend.schema}" if backend.schema else "queued"

    def notify(self, session: Session, sender: str = "") -> None:
        session.run(sql.notify(session.is_callers), channel=self.channel, sender=sender)

    def listen(self, wake: Callable[[str], None], stop: Event, direct_url: URL | None) -> None:
        with self._backend.connect(direct_url) as connection:
            self._backend.prepare(connection)
            if connection.prepare_threshold is None and not self._pooler_keeps_sessions:
                if self._pooler_keeps_sessions is None:
                    self._pooler_keeps_sessions = self._can_hear(connection, direct_url)
                if not self._pooler_keeps_sessions:
                    raise ListenUnsupported(
                        "a pooler in transaction mode passes on no notifications; set listen_url"
                    )
            connection.execute(f'LISTEN "{self.channel}"')
            while not stop.is_set():
                # Whatever was sent before now, or on a connection that has gone silent, is lost.
                wake("")
                for notification in connection.notifies(timeout=_CHECK_INTERVAL):
                    wake(notification.payload)
                self._check_connection(connection)

    def _can_hear(self, connection: psycopg.Connection[Any], direct_url: URL | None) -> bool:
        """Tell whether a notification from another connection arrives while this one is idle.

        In transaction mode the LISTEN stays behind on a connection that others share. So it is
        tried only once, on a channel that nobody else notifies.
        """
        channel = f"queued_probe_{secrets.token_hex(8)}"
        connection.execute(f"LISTEN {channel}")
        with self._backend.connect(direct_url) as other:
            other.execute(f"NOTIFY {channel}")
        heard = list(connection.notifies(timeout=_PROBE_SECONDS, stop_after=1))
        connection.execute(f"UNLISTEN {channel}")
        return bool(heard)

    def _check_connection(self, connection: psycopg.Connection[Any]) -> None:
        """Raise the driver's error unless the server answers soon."""
        timer = Timer(_CHECK_INTERVAL / 2, self._backend.abort, [connection])
        timer.daemon = True
        timer.start()
        try:
            connection.execute("SELECT 1")
        finally:
            timer.cancel()
