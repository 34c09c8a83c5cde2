"""Lets a transactional service write in our transaction or in its host's, but not end it."""

import contextlib
import logging
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from sqlalchemy import Connection, Engine, NullPool, event

from queued.errors import QueuedError
from queued.store.backends.base import Backend, TransactionOptions
from queued.store.backends.connection_state import ConnectionState, state_of
from queued.store.database import Database
from queued.store.external.hosted_database import HostedDatabase
from queued.store.session import Session

# So that the processor ends the trial first, and the error says Timeout.
_TIMEOUT_SLACK = 2.0
# The key in `Connection.info`, which lasts as long as the driver's connection.
_STATE = "queued.state"

# A later END is no commit: it closes the body of a function or a trigger.
_END = re.compile(r"END\b", re.IGNORECASE)
_ENDINGS = re.compile(
    r"(COMMIT|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!(\s+WORK|\s+TRANSACTION)?\s+TO\b))\b",
    re.IGNORECASE,
)


class ServiceTransaction:
    """Refuses a service's commits and rollbacks, and its statements after a transaction's end.

    Outside a transaction, the driver would commit each statement by itself.
    """

    def __init__(
        self,
        database: Database,
        connection: Connection,
        session: Session,
        reads_snapshot: bool,
        options: TransactionOptions,
    ) -> None:
        self.connection = connection
        self.session = session
        self.reads_snapshot = reads_snapshot
        self._driver: Any = connection.connection.dbapi_connection
        self._database = database
        self._options = options
        self._state: ConnectionState = connection.info[_STATE]
        connection.engine = engine_for_service(database)
        vars(connection).update(commit=_refuse, rollback=_refuse, close=_refuse)
        event.listen(connection, "commit", _refuse)
        event.listen(connection, "before_cursor_execute", self._check_statement)
        self._state.lend()

    def finish(self) -> None:
        """Check that the transaction can still commit, now that the service has returned."""
        self._require_open()
        if not self.connection.get_transaction().is_active:  # type: ignore[union-attr]
            _refuse()
        if self.session.backend.transaction_state(self._driver) == "aborted":
            raise QueuedError(
                "the service caught a database error, so its transaction is aborted; "
                "re-raise it, or put the statement in connection.begin_nested()"
            )
        self._state.take_back()
        self._state.restore(self._options, self._database.schema)
        self.session.backend.end_sharing(self.session)

    def end(self) -> None:
        """Roll back what is not committed, and reset the connection or else have it replaced."""
        connection, state = self.connection, self._state
        del vars(connection)["close"]
        if connection.invalidated:
            return
        try:
            state.take_back()
            state.abandon()
            # SQLAlchemy would not roll back after a refused commit, and raises if disconnected.
            self._driver.rollback()
            # Only a new connection gets what the application's listeners set up.
            must_reconnect = state.drops_set_up and self._database.uses_application_engine
            is_reusable = not must_reconnect and state.reset()
        except self._database.backend.driver_error:
            is_reusable = False
        if is_reusable:
            connection.info.clear()
            connection.info[_STATE] = state
        else:
            connection.invalidate()

    def _check_statement(self, _connection: object, _cursor: object, sql: str, *_: object) -> None:
        self._require_open()
        check_statement(self.session.backend, sql)

    def _require_open(self) -> None:
        if self.connection.invalidated:
            raise QueuedError("the connection was lost, and the service's transaction with it")
        state = self.session.backend.transaction_state(self._driver)
        if not self.connection.in_transaction() or state == "idle":
            _refuse()


@contextlib.contextmanager
def service_transaction(
    database: Database, token: str, timeout: float | None, isolation_level: str | None
) -> Iterator["ServiceTransaction | HostedTransaction"]:
    """Begin a service's transaction. It is rolled back unless its session has committed."""
    limit = timeout + _TIMEOUT_SLACK if timeout else None
    options = TransactionOptions(
        token=token, shared=True, timeout=limit, isolation_level=isolation_level
    )
    if isinstance(database, HostedDatabase):
        with hosted_transaction(database, options) as hosted:
            yield hosted
        return
    with database.shared_transaction(options, _remember_state) as begun:
        shared = ServiceTransaction(database, *begun, options)
        try:
            with database.errors():
                yield shared
        finally:
            shared.end()


def _remember_state(connection: Connection) -> None:
    if _STATE not in connection.info:
        state = state_of(connection.dialect.name, connection.connection.dbapi_connection)
        state.prepare_to_restore()
        connection.info[_STATE] = state


def _refuse(*_: object) -> NoReturn:
    raise QueuedError(
        "a transactional service must not commit, roll back or close its connection: return to "
        "commit, raise to roll back, or use connection.begin_nested()"
    )


class HostedTransaction:
    """Gives a service and the store the host's open transaction, so that the host's ORM is in it.

    The session's COMMIT ends it.
    """

    def __init__(
        self,
        database: HostedDatabase,
        end: contextlib.ExitStack,
        state: ConnectionState,
        options: TransactionOptions | None,
    ) -> None:
        """Take over the transaction. It has no `options` if it is a savepoint."""
        self._host = database.host
        self._end = end
        self._schema = database.schema
        self._state = state
        self._options = options
        self._driver = self._host.connection()
        self.session = database.session_on_host(self._driver)
        self._send = self.session.script
        self.session.script = self._script  # type: ignore[method-assign]
        guarded = _HostConnection(database, self._driver)
        pooled = NullPool(lambda: guarded, reset_on_return=None).connect()
        self.connection = Connection(database.engine, pooled)
        self.connection.engine = engine_for_service(database)
        self.connection.commit = self.connection.rollback = _refuse_in_host  # type: ignore[method-assign]
        check = partial(check_statement, database.backend)
        event.listen(self.connection, "before_cursor_execute", lambda *call: check(call[2]))
        end.enter_context(self._host.checking(check))
        self.has_ended = False
        if options:
            database.backend.adopt_transaction(self.session, options)
        self.reads_snapshot = database.backend.reads_snapshot(self.session)
        state.lend()

    def finish(self) -> None:
        """Check that the transaction can still commit, now that the service has returned."""
        if self._host.needs_rollback():
            raise QueuedError(
                "the service caught a database error, or asked for a rollback, so its transaction "
                "cannot commit; re-raise the error, or put the statement in an inner atomic block"
            )
        self._state.take_back()
        self._state.restore(self._options, self._schema)
        if self._options:
            self.session.backend.end_sharing(self.session)

    def abandon(self) -> None:
        """Have the transaction rolled back, unless it has been committed."""
        if not self.has_ended:
            self._host.mark_for_rollback()
            with contextlib.suppress(Exception):  # The connection may be lost, with all its state.
                self._state.take_back()
                if self._options:
                    self._state.abandon()

    def _script(self, sql: str) -> Any:
        return self._commit() if sql == "COMMIT" else self._send(sql)

    def _commit(self) -> None:
        self.has_ended = True
        if self._options:
            self._state.lend()  # The task's callbacks follow the commit.
        self._end.close()


class _HostConnection:
    """Lets SQLAlchemy run statements on the host's connection, but not end its transaction."""

    def __init__(self, database: HostedDatabase, driver: Any) -> None:
        self._backend = database.backend
        self._driver = driver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def cursor(self) -> Any:
        return self._backend.caller_cursor(self._driver)

    def commit(self) -> None:
        _refuse_in_host()

    def rollback(self) -> None:
        pass

    def close(self) -> None:
        pass


@contextlib.contextmanager
def hosted_transaction(
    database: HostedDatabase, options: TransactionOptions
) -> Iterator[HostedTransaction]:
    """Begin a service's transaction. It is rolled back unless its session has committed."""
    host = database.host
    # In a test, the transaction is a savepoint, whose settings would outlast it.
    is_nested = host.in_transaction()
    committed: list[bool] = []
    try:
        with database.errors(), contextlib.ExitStack() as end:
            state = host.state()
            state.take_back()
            state.prepare_to_restore()
            end.enter_context(host.transaction())
            if not is_nested:
                host.after_commit(lambda: committed.append(True))
            hosted = HostedTransaction(database, end, state, None if is_nested else options)
            try:
                with hosted.connection:
                    yield hosted
            finally:
                hosted.abandon()
    except Exception as error:
        if committed:
            logging.getLogger("queued").exception("A callback failed after the task's commit")
            # The success is stored, so the processor ignores this failure.
            raise QueuedError(f"a callback failed after the commit: {error}") from None
        host.note_error()
        if isinstance(error, QueuedError):
            raise
        raise QueuedError(f"the service's transaction could not commit: {error}") from None
    finally:
        host.reset()


def engine_for_service(database: Database) -> Engine:
    """Make a service's `connection.engine`, whose options and connections are its own."""
    engine = database.engine.execution_options()
    event.listen(engine, "engine_connect", Connection.detach)
    return engine


def _refuse_in_host() -> NoReturn:
    raise QueuedError(
        "a transactional service must not commit or roll back: return to commit, raise to roll "
        "back, or use an inner atomic block"
    )


def check_statement(backend: Backend, sql: str) -> None:
    """Raise if any of the statements in `sql` would commit or roll back."""
    bare = backend.quoted.sub(lambda quoted: f" {''.join(quoted.groups(''))} ", sql)
    statements = [statement.strip() for statement in bare.split(";")]
    if _END.match(statements[0]) or any(map(_ENDINGS.match, statements)):
        raise QueuedError(
            "a transactional service must not commit or roll back: return to commit, raise to "
            "roll back, or use a savepoint"
        )
    if any(map(backend.commits, statements)):
        raise QueuedError(
            "this statement would commit a transactional service's transaction, as every "
            "change of a table does on this database; run it on a connection of its own"
        )
