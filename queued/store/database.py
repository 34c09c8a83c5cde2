"""Opens connections and transactions for clients and for occasional work."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote

from sqlalchemy import URL, Connection, Engine, create_engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.pool import QueuePool

from queued.errors import ConfigError, Conflict, DatabaseError, SerializationFailure
from queued.parsing.urls import escape_path
from queued.payloads.values import is_schema_name
from queued.store.backends import registry
from queued.store.backends.base import TransactionOptions
from queued.store.session import Compiler, Session

T = TypeVar("T")

_CONFLICT_ATTEMPTS = 5
_YIELD_SECONDS = 0.006
_SHARED = TransactionOptions(shared=True)

_open_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()


class Database:
    """Pools the connections to one database. It is safe across threads and across fork."""

    # True if its sessions run on an application's connection, whose transaction they join.
    is_borrowed = False

    def __init__(
        self, target: str | URL | Engine, schema: str | None = None, *, notify: bool = True
    ) -> None:
        if not isinstance(target, str | URL) and not isinstance(getattr(target, "url", None), URL):
            raise ConfigError(
                f'Queue takes a URL, such as "sqlite:///queue.db", or an Engine, not '
                f"{type(target).__name__}; Queue.from_config() reads a configuration file"
            )
        url = registry.parse_url(target if isinstance(target, str | URL) else target.url)
        if schema is not None and not is_schema_name(schema):
            raise ConfigError('schema takes up to 56 letters, digits and underscores, as "queued"')
        self.backend = registry.backend_for(url, schema)
        self.schema = schema
        self.notifier = self.backend.notifier(notify=notify)
        # Only an application's own Engine knows its connect_args and rotating passwords.
        self._source = target if isinstance(target, Engine) else None
        self.engine = create_engine(
            URL.create(self.backend.url.drivername),
            creator=self._connect,
            poolclass=QueuePool,
            max_overflow=-1,
            pool_reset_on_return=None,
            hide_parameters=True,
            paramstyle=self.backend.paramstyle,
        )
        self.compiler = Compiler(self.engine.dialect, schema)
        _open_databases.add(self)

    def __str__(self) -> str:
        """Name the database, without its password."""
        url = self.backend.url
        if self.backend.capabilities.is_file:
            return self.url_text()
        harmless = {key: url.query[key] for key in ("host", "port") if key in url.query}
        shown = url.set(drivername=url.get_backend_name(), query=harmless)
        return shown.render_as_string(hide_password=True).replace("%2C", ",")

    def url_text(self) -> str:
        """Spell the URL, with its password, as `database_url` takes it."""
        url = self.backend.url
        if self.backend.capabilities.is_file:
            return f"{url.drivername}:///{escape_path(url.database or '')}"
        # SQLAlchemy 2.0 would not percent-encode the database's name.
        nameless = url._replace(database=None).render_as_string(hide_password=False)
        address, mark, options = nameless.partition("?")
        return f"{address}/{quote(url.database or '', safe='')}{mark}{options}"

    @property
    def uses_application_engine(self) -> bool:
        """Tell whether an application's Engine sets its connections up."""
        return self._source is not None

    def close(self) -> None:
        self.engine.dispose()

    def connect_ahead(self) -> None:
        """Put a live connection in the pool, if possible. The next use reports any failure."""
        with contextlib.suppress(DatabaseError), self.session():
            pass

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Turn the driver's errors into ours."""
        try:
            yield
        except (DBAPIError, self.backend.driver_error) as error:
            raise self._translated(error) from None

    def is_serialization_failure(self, error: BaseException | None) -> bool:
        """Tell whether an error, ours or the driver's, asks for a transaction to be repeated."""
        if isinstance(error, DBAPIError | self.backend.driver_error):
            error = self._translated(error)
        return isinstance(error, SerializationFailure)

    def _translated(self, error: BaseException) -> DatabaseError:
        cause: Any = getattr(error, "orig", error)
        return self.backend.translate(cause, f"the database {self}")

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        """Borrow a pooled connection, on which each statement commits by itself."""
        with self.errors():
            pooled = self.engine.raw_connection()
            while self.backend.is_stale(pooled.dbapi_connection):
                pooled.invalidate()
                pooled = self.engine.raw_connection()
            try:
                yield self.session_on(pooled.dbapi_connection)
            except BaseException:
                # It may be broken, or in a transaction. Closing it settles both.
                pooled.invalidate()
                raise
            finally:
                pooled.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Session]:
        """Run the block in a transaction, which commits unless the block raises."""
        with self.session() as session:
            self.backend.begin(session, TransactionOptions())
            yield session
            session.script("COMMIT")
        self.notifier.committed()

    def write(self, work: Callable[[Session], T]) -> T:
        """Run `work` in a transaction, and again if that ends in a deadlock."""
        for _ in range(_CONFLICT_ATTEMPTS - 1 if self.backend.capabilities.row_locks else 0):
            with contextlib.suppress(Conflict), self.transaction() as session:
                return work(session)
        with self.transaction() as session:
            return work(session)

    def read(self, work: Callable[[Session], T]) -> T:
        """Run `work`, which looks up a few rows by index, without taking a file's write lock.

        On a server it gets a transaction, for the sake of the planner's settings.
        """
        with (
            self.transaction() if self.backend.capabilities.row_locks else self.session() as session
        ):
            return work(session)

    def yield_write_lock(self) -> None:
        """Sleep briefly between the transactions of a long job, where there is one write lock.

        SQLite's write lock is not fair, so a tight loop would starve other writers.
        """
        if not self.backend.capabilities.row_locks:
            time.sleep(_YIELD_SECONDS)

    @contextlib.contextmanager
    def shared_transaction(
        self,
        options: TransactionOptions = _SHARED,
        before: Callable[[Connection], object] = lambda connection: None,
    ) -> Iterator[tuple[Connection, Session, bool]]:
        """Begin a transaction that a service can also use, through SQLAlchemy.

        It is rolled back unless the session has committed it. `before` sees the connection first.
        The third value says whether it reads a snapshot.
        """
        with self.errors():
            connection = self.engine.connect()
            while self.backend.is_stale(connection.connection.dbapi_connection):
                connection.invalidate()
                connection = self.engine.connect()
        try:
            session = self.session_on(connection.connection.dbapi_connection)
            try:
                with self.errors():
                    before(connection)
                    connection.begin()
                    reads_snapshot = self.backend.begin_shared(session, options)
            except BaseException:
                connection.invalidate()
                raise
            yield connection, session, reads_snapshot
        finally:
            _close(connection)

    def notify(self, session: Session, sender: str = "") -> None:
        """Wake the processors when the session's transaction commits."""
        self.notifier.notify(session, sender)

    def session_on(self, connection: Any) -> Session:
        return self.backend.session(self.compiler, connection)

    def open_connection(self) -> Any:
        """Open a driver connection outside the pool. It still needs `Backend.prepare`."""
        if self._source is None:
            return self.backend.connect()
        if not _can_connect_through(self._source, self.backend.url):
            return self.backend.connect_like(self._source)
        # From a copy of its pool, whose own connections may be stale, or all in use.
        borrowed = self._source.pool.recreate().connect()
        connection = borrowed.dbapi_connection
        borrowed.detach()
        return connection

    def _connect(self) -> Any:
        connection = self.open_connection()
        self.backend.prepare(connection)
        return connection


def _close(connection: Connection) -> None:
    """Close a connection. That rolls back, which fails on a broken one, where nothing is lost."""
    try:
        connection.close()
    except DBAPIError:
        if not connection.closed:  # That depends on the version of SQLAlchemy.
            connection.invalidate()
            connection.close()


def _can_connect_through(engine: Engine, url: URL) -> bool:
    driver = registry.BACKENDS[url.get_backend_name()].engine_driver
    return engine.driver == driver and not engine.dialect.is_async


def _before_fork() -> None:
    # A child that inherits an open SQLite file believes that it holds the parent's locks.
    for database in list(_open_databases):
        if database.backend.capabilities.is_file:
            database.engine.dispose()


def _after_fork() -> None:
    for database in list(_open_databases):
        database.engine.dispose(close=False)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


class DedicatedConnection:
    """Keeps open the connection of one processor thread. Another can abort it when it hangs."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._connection: Any = None
        self._session: Session | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        """Connect if need be. Any error closes the connection, so the next use starts afresh."""
        if self.database.is_borrowed:
            with self.database.session() as session:
                yield session
            return
        backend = self.database.backend
        with self.database.errors():
            try:
                if self._session is not None and backend.is_stale(self._connection):
                    self.close()
                if self._session is None:
                    self._connection = self.database.open_connection()
                    self._session = self.database.session_on(self._connection)
                    self._session.timed_call(backend.prepare, self._connection)
                    self._session = backend.dedicated_session(
                        self.database.compiler, self._connection
                    )
                yield self._session
            except BaseException:
                self.close()
                raise

    @contextlib.contextmanager
    def transaction(self, options: TransactionOptions) -> Iterator[Session]:
        with self.session() as session:
            self.database.backend.begin(session, options)
            yield session
            session.script("COMMIT")

    def abort_if_silent_since(self, instant: float) -> None:
        """Abort the statement under way, if it began before this `time.monotonic()`."""
        with self._lock:
            since = self._session and self._session.busy_since
            if since and since < instant:
                self.database.backend.abort(self._connection)

    def close(self) -> None:
        with self._lock:
            connection = self._connection
            self._connection = self._session = None
        if connection is not None:
            connection.close()
