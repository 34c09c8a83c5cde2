"""Runs a transactional service in a transaction of its host, so that the host's ORM is in it."""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from sqlalchemy import Connection, Engine, NullPool, event

from queued.errors import QueuedError
from queued.store.backends.base import TransactionOptions
from queued.store.backends.connection_state import ConnectionState
from queued.store.database import Database
from queued.store.external import statement_guard
from queued.store.external.hosted_database import HostedDatabase


class HostedTransaction:
    """Gives a service and the store the host's open transaction. The session's COMMIT ends it."""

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
        self.connection.commit = self.connection.rollback = _refuse  # type: ignore[method-assign]
        check = partial(statement_guard.check, database.backend)
        event.listen(self.connection, "before_cursor_execute", lambda *call: check(call[2]))
        end.enter_context(self._host.checking(check))
        self.has_ended = False
        if options:
            database.backend.adopt_transaction(self.session, options)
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
        _refuse()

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


def _refuse() -> NoReturn:
    raise QueuedError(
        "a transactional service must not commit or roll back: return to commit, raise to roll "
        "back, or use an inner atomic block"
    )
