"""Implements the store's operations on MySQL and MariaDB."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from sqlalchemy import URL, ColumnElement, Engine, Insert, Select, Table, Update, insert

from queued.domain.execution import TaskRow
from queued.domain.new_task import NewTask
from queued.errors import ConfigError, Conflict, QueuedError, TooLarge
from queued.store.backends.base import (
    Backend,
    Capabilities,
    NamePage,
    OpenSession,
    TransactionOptions,
    TransactionState,
)
from queued.store.backends.mysql import drivers, errors, ready, sql, unique_keys
from queued.store.backends.mysql.compiler import compiler_for
from queued.store.backends.mysql.connection import (
    READ_COMMITTED,
    SHARED_SAVEPOINT,
    OwnConnection,
    SettingsSwitch,
    holders_of,
    lock_name,
    take_token,
)
from queued.store.backends.mysql.literals import Sql, literal
from queued.store.backends.mysql.notifier import MySQLNotifier
from queued.store.backends.mysql.session import MySQLSession
from queued.store.backends.notifier import Notifier
from queued.store.backends.portable import Columns, Upsert
from queued.store.expressions import json_list
from queued.store.horizons import NO_HORIZONS, ReadyHorizons
from queued.store.session import Compiler, Row, Session
from queued.store.statements import insert_task

# The smallest max_allowed_packet that either server has by default, until a connection has told.
_USUAL_PACKET = 16 * 1024 * 1024
# Room for the SQL around a task's values.
_STATEMENT_SLACK = 1024
_SCHEMA_LOCK_SECONDS = 120
# The server cannot see a deadlock between a named lock and rows, so that wait must end by itself.
_INSERT_LOCK_SECONDS = 10
# The server tries the branches of a CASE one after another.
_CASE_BRANCHES = 250
# An upsert reports this as its id if the key was taken. Its row count could mean either.
_KEY_TAKEN = 2**62


class MySQL(Backend):
    """Keeps the queue on a MySQL or MariaDB server, in InnoDB tables."""

    capabilities = Capabilities(row_locks=True, is_file=False)
    quoted = sql.QUOTED
    translate = staticmethod(errors.translate)

    def __init__(self, url: URL, schema: str | None) -> None:
        url = url.set(database=drivers.database_of(url))
        if not url.database:
            raise ConfigError("database_url must name a database, as in mysql://user@host/shop")
        super().__init__(url, schema)
        self.driver_error = drivers.load(url).Error
        # Every session uses this one, whatever its driver: see `literals`.
        self.compiler = compiler_for(schema)
        # What the latest connection has told of the server.
        self.max_allowed_packet = _USUAL_PACKET
        self.has_snapshot_isolation: bool | None = None
        self._knows_server = False

    def connect(self, url: URL | None = None, **defaults: Any) -> OwnConnection:
        return OwnConnection(drivers.connect(url or self.url, **defaults), self.driver_error)

    def connect_like(self, engine: Engine) -> OwnConnection:
        if engine.driver != self.url.get_driver_name():
            return OwnConnection(drivers.connect_like(self.url, engine), self.driver_error)
        borrowed = engine.pool.recreate().connect()
        connection = borrowed.dbapi_connection
        borrowed.detach()
        return OwnConnection(connection, self.driver_error)

    def prepare(self, connection: OwnConnection) -> None:
        connection.prepare()
        self.max_allowed_packet = connection.switch.facts.max_allowed_packet

    def session(self, compiler: Compiler, connection: OwnConnection) -> MySQLSession:
        return MySQLSession(self, connection.execute, connection=connection)

    def socket_of(self, connection: OwnConnection) -> int:
        return drivers.socket_of(connection.raw)

    def notifier(self, *, notify: bool) -> Notifier:
        return MySQLNotifier(self) if notify else Notifier()

    @property
    def largest_statement(self) -> int:
        # A packet also has a byte for the command, and MySQL adds a few more.
        return self.max_allowed_packet - 16

    def check_statement_size(self, size: int) -> None:
        """Refuse a statement that is too large. The server would end the connection for it."""
        if size > self.largest_statement:
            raise TooLarge(
                f"storing this takes a statement of {size:,} bytes, which is more than the "
                f"server's max_allowed_packet ({self.max_allowed_packet:,}); raise that "
                "setting, or keep large data elsewhere and pass a reference to it"
            )

    def check_sizes(self, tasks: Iterable[NewTask]) -> None:
        for task in tasks:
            # No character takes more than 8 bytes of SQL, so most tasks need no exact count.
            characters = sum(len(value) for value in task.values() if isinstance(value, str))
            if characters * 8 + _STATEMENT_SLACK > self.largest_statement:
                size = sum(len(literal(value)) for value in task.values())
                self.check_statement_size(size + _STATEMENT_SLACK)

    # Transactions

    def begin(self, session: Session, options: TransactionOptions) -> None:
        session.timed_call(_connection_of(session).begin_with, options)

    def reads_snapshot(self, session: Session) -> bool:
        connection = _as_mysql(session).connection
        # REPEATABLE READ is the default, and nothing tells the level of a transaction under way.
        return connection is None or connection.isolation_level != READ_COMMITTED

    def end_transactions(self, session: Session, tokens: Sequence[str]) -> None:
        # A user may see and end its own connections without any privilege.
        for (connection_id,) in session.script(holders_of([*tokens])).fetchall() if tokens else ():
            try:
                session.script(f"KILL CONNECTION {connection_id:d}")
            except self.driver_error as error:
                if errors.code_of(error) not in (errors.NO_SUCH_CONNECTION, errors.NOT_OWNER):
                    raise

    @contextlib.contextmanager
    def inserting_once(self, session: Session, name: str) -> Iterator[None]:
        # Two that wait for a row deadlock if its insert is rolled back, so only one may wait.
        # A transaction of ours is simply repeated.
        if not session.is_callers:
            yield
            return
        lock = literal(lock_name(f"{name} in {self.schema or self.url.database}"))
        session.script(f"DO GET_LOCK({lock}, {_INSERT_LOCK_SECONDS})")
        try:
            yield
        finally:
            with contextlib.suppress(Exception):  # A lost connection has lost the lock too.
                session.script(f"DO RELEASE_LOCK({lock})")

    def caller_cursor(self, connection: Any) -> Any:
        return drivers.plain_cursor(connection)

    def caller_session(self, session: Session, outside: OpenSession) -> Session:
        # The driver would take a percent sign for a placeholder.
        send = SettingsSwitch(lambda text: session.script(text.replace("%", "%%")))
        return MySQLSession(self, send, outside=outside)

    def prepare_borrowed(self, session: Session, connection: Any) -> None:
        if not self._knows_server:
            self.max_allowed_packet = _as_mysql(session).facts.max_allowed_packet
            self._knows_server = True

    def adopt_transaction(self, session: Session, options: TransactionOptions) -> None:
        if options.isolation_level:
            session.script(f"SET TRANSACTION ISOLATION LEVEL {options.isolation_level}")
        if options.token:
            session.script(take_token(options.token))
        session.script(f"SAVEPOINT {SHARED_SAVEPOINT}")

    def other_database(self, session: Session) -> str | None:
        if self.schema:
            return None
        name = _as_mysql(session).facts.database
        if name is None:
            return "no database"
        return None if name.lower() == f"{self.url.database}".lower() else f'the database "{name}"'

    def join_transaction(self, session: Session, connection: Any) -> tuple[bool, bool]:
        # Outside autocommit, the server begins a transaction by itself.
        if not connection.get_autocommit():
            return False, False
        # Not every driver knows whether one is open, and a second BEGIN would commit it.
        session.script("SAVEPOINT queued_probe")
        if _release_savepoint(session, "queued_probe"):
            return False, False
        session.script("BEGIN")
        return True, True

    def transaction_state(self, connection: OwnConnection) -> TransactionState:
        return "open" if connection.in_transaction else "idle"

    def commits(self, statement: str) -> bool:
        return bool(sql.COMMITS.match(statement))

    def end_sharing(self, session: Session) -> None:
        connection = _as_mysql(session).connection
        if (connection is None or connection.is_shared) and not _release_savepoint(
            session, SHARED_SAVEPOINT
        ):
            raise QueuedError(
                "the service's transaction ended before the service did, through a rollback or a "
                "deadlock that it caught; re-raise such an error, so that the task is retried"
            )
        if connection:
            connection.limit_silence()

    # Reading and writing

    def ready_categories(
        self, session: Session, page: NamePage, horizons: ReadyHorizons = NO_HORIZONS
    ) -> list[tuple[str, str | None]]:
        return ready.categories(_as_mysql(session), *page)

    def read_ready(
        self,
        session: Session,
        categories: Sequence[str],
        depth: int,
        horizons: ReadyHorizons = NO_HORIZONS,
    ) -> list[TaskRow]:
        return ready.ReadyTasks(_as_mysql(session), categories, depth).in_order()

    def lock_ready(
        self, session: Session, category: str, count: int, passed: Iterable[int], horizon: int = 0
    ) -> list[TaskRow]:
        return ready.ReadyTasks(_as_mysql(session), [category], count, json_list(passed)).in_order()

    def insert_row(
        self, session: Session, statement: Insert, channel: str | None, /, **parameters: Any
    ) -> int | None:
        row_id, is_new = self._insert(_as_mysql(session), statement, parameters)
        return row_id if is_new else None

    def add_task(self, session: Session, task: NewTask, channel: str | None) -> int:
        return self._insert(_as_mysql(session), insert_task(tuple(task)), task)[0]

    def add_debounced(self, session: Session, task: NewTask) -> int:
        task_id = int(session.cursor(insert_task(tuple(task)), **task).lastrowid)
        unique_keys.mark_checked(_as_mysql(session), [task_id])
        return task_id

    def lock_free_keys(self, session: Session, keys: Sequence[tuple[str, str]]) -> None:
        unique_keys.lock_free(_as_mysql(session), keys)

    def lock_task_if_free(
        self, session: Session, chosen: Select[Any], query: Select[Any], /, **parameters: Any
    ) -> int | None:
        if _as_mysql(session).outside is None:
            return super().lock_task_if_free(session, chosen, query, **parameters)
        return unique_keys.lock_task_if_free(_as_mysql(session), chosen, query, parameters)

    def insert_tasks(
        self, session: Session, columns: tuple[str, ...], tasks: Sequence[NewTask]
    ) -> list[int]:
        ids: list[int] = []
        for has_key, run in groupby(tasks, lambda task: task.get("unique_key") is not None):
            if has_key:
                ids += (self.add_task(session, task, None) for task in run)
            else:
                ids += _ids_of(session, _as_mysql(session).insert_many(insert_task(columns), run))
        return ids

    def check_unique_keys(self, session: Session) -> Mapping[int, int | None]:
        return unique_keys.check(_as_mysql(session))

    @staticmethod
    def insert_if_absent(table: Table) -> Insert:
        return insert(table).prefix_with("IGNORE")

    def upsert(self, session: Session, upsert: Upsert, /, **parameters: Any) -> bool:
        # INSERT IGNORE would share its lock on the row, and two that then update it would deadlock.
        key = f"`{upsert.table.c[0].name}`"
        text = _as_mysql(session).render(sql.insert_values(upsert), **parameters)
        text += f" ON DUPLICATE KEY UPDATE {key} = IF(LAST_INSERT_ID({_KEY_TAKEN}), {key}, NULL)"
        if session.script(text).lastrowid != _KEY_TAKEN:
            session.writes += 1
            return True
        return upsert.otherwise is not None and bool(session.run(upsert.otherwise, **parameters))

    def upsert_rows(
        self, session: Session, columns: Columns, rows: Sequence[Row], *, overwrite: bool
    ) -> None:
        key, *others = names = [column.name for column in columns]
        changes = [f"`{name}` = VALUES(`{name}`)" for name in (others if overwrite else [key])]
        _as_mysql(session).insert_many(
            sql.insert_columns(columns, bookkeeping=not overwrite),
            (dict(zip(names, row, strict=True)) for row in rows),
            f" ON DUPLICATE KEY UPDATE {', '.join(changes)}",
        )

    def update_each(
        self,
        session: Session,
        statement: Update,
        column: ColumnElement[Any],
        values_by_id: Mapping[int, Any],
        /,
        **parameters: Any,
    ) -> None:
        ids = list(values_by_id)
        branches = session.timed_call(
            lambda: [f"WHEN {id_:d} THEN {literal(value)}" for id_, value in values_by_id.items()]
        )
        for group in _as_mysql(session).in_groups(branches, _CASE_BRANCHES):
            own = Sql(f"CASE id {' '.join(group)} END")
            chosen, ids = json_list(ids[: len(group)]), ids[len(group) :]
            session.run(sql.update_listed(statement, column), ids=chosen, own=own, **parameters)

    def update_selected(
        self, session: Session, statement: Update, chosen: Select[Any], /, **parameters: Any
    ) -> int:
        ids = json_list(session.values(chosen, **parameters))
        return session.run(sql.update_listed(statement, None), **parameters | {"ids": ids})

    def update_one_task(
        self, session: Session, statement: Update, chosen: Select[Any], /, **parameters: Any
    ) -> None:
        """Do nothing, since a write cannot read its own table."""

    def update_own_row(
        self, session: Session, statement: Update, columns: Columns, /, **parameters: Any
    ) -> Row | None:
        row = session.row(sql.lock_rows_of(statement, columns), **parameters)
        session.run(statement, **parameters)
        return row

    def take_lanes(
        self, session: Session, categories: Sequence[str], seat: int, holder: int
    ) -> list[str]:
        # An INSERT that loses keeps a lock on the row, which would delay its owner's release.
        taken = set(session.values(sql.LANE_HOLDERS, categories=json_list(categories), seat=seat))
        free = [name for name in categories if name not in taken]
        rows = ({"run_category": name, "seat": seat, "holder": holder} for name in free)
        inserts = _as_mysql(session).insert_many(sql.TAKE_LANE, rows)
        if sum(count for _, count in inserts) == len(free):
            return free
        owners = set(session.rows(sql.LANE_HOLDERS, categories=json_list(free), seat=seat))
        return [name for name in free if (name, holder) in owners]

    def _insert(
        self, session: MySQLSession, statement: Insert, parameters: Mapping[str, Any]
    ) -> tuple[int, bool]:
        """Insert a row. Returns its id, or that of its unique_key's holder, and which it is."""

        def insert_row() -> int:
            cursor = session.cursor(statement, **parameters)
            return int(parameters.get("id") or cursor.lastrowid)  # lastrowid is never negative.

        key = parameters.get("unique_key") if statement.table.name == "queue" else None
        if key is None:
            return insert_row(), True
        self.check_sizes([dict(parameters)])
        arguments = session, (key, parameters["model"]), parameters.get("unique_for"), insert_row
        if session.connection is None or session.connection.in_transaction:
            return unique_keys.insert_once(*arguments)
        self.begin(session, TransactionOptions())
        result = unique_keys.insert_once(*arguments)
        session.script("COMMIT")
        return result

    # The schema, and `queue doctor`

    def has_table(self, session: Session, name: str) -> bool:
        database = self.schema or self.url.database
        return bool(
            _as_mysql(session).execute(sql.HAS_TABLE, database=database, name=name).fetchone()[0]
        )

    def lock_schema(self, session: Session) -> None:
        # A lock on a row would not do, because every change of a table commits.
        name = literal(lock_name(f"migrations {self.schema or self.url.database}"))
        if not session.script(f"SELECT GET_LOCK({name}, {_SCHEMA_LOCK_SECONDS})").fetchone()[0]:
            raise Conflict("another process is still creating or upgrading the tables")
        _connection_of(session).at_end(f"DO RELEASE_LOCK({name})")
        _connection_of(session).forget_settings()

    def version(self, session: Session) -> str:
        connection = _connection_of(session)
        return f"{connection.product} {connection.version}"

    def known_bugs(self) -> list[str]:
        if self.max_allowed_packet >= _USUAL_PACKET:
            return []
        return [
            f"max_allowed_packet is {self.max_allowed_packet:,} bytes, so the largest payloads and "
            "results cannot be stored; set it to 16M or more"
        ]

    def old_transactions(self, session: Session, seconds: float) -> list[tuple[str, float]] | None:
        try:
            rows = _as_mysql(session).execute(sql.OLD_TRANSACTIONS, seconds=seconds).fetchall()
        except self.driver_error as error:
            if errors.code_of(error) != errors.NO_PRIVILEGE:
                raise
            return None
        return [(f"KILL {connection_id}", float(age)) for connection_id, age in rows]


def _as_mysql(session: Session) -> MySQLSession:
    assert isinstance(session, MySQLSession)
    return session


def _connection_of(session: Session) -> OwnConnection:
    connection = _as_mysql(session).connection
    assert connection is not None
    return connection


def _ids_of(session: Session, inserts: list[tuple[int, int]]) -> list[int]:
    """List the ids of rows from `insert_many`. The server reserves a statement's ids at once."""
    has_many = any(count > 1 for _, count in inserts)
    step = session.script("SELECT @@auto_increment_increment").fetchone()[0] if has_many else 0
    return [first + position * step for first, count in inserts for position in range(count)]


def _release_savepoint(session: Session, savepoint: str) -> bool:
    """Release a savepoint. Returns False if it has gone with its transaction."""
    try:
        session.script(f"RELEASE SAVEPOINT {savepoint}")
    except Exception as error:  # An application's connection may be of any driver.
        if errors.code_of(error) != errors.NO_SUCH_SAVEPOINT:
            raise
        return False
    return True
