"""Lets a service write in one of our transactions, but not end it."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from sqlalchemy import Connection, event

from queued.errors import QueuedError
from queued.store.backends.base import TransactionOptions
from queued.store.backends.connection_state import ConnectionState, state_of
from queued.store.database import Database
from queued.store.external import statement_guard
from queued.store.external.hosted_database import HostedDatabase
from queued.store.external.hosted_transaction import (
    HostedTransaction,
    engine_for_service,
    hosted_transaction,
)
from queued.store.session import Session

# So that the processor ends the trial first, and the error says Timeout.
_TIMEOUT_SLACK = 2.0
# The key in `Connection.info`, which lasts as long as the driver's connection.
_STATE = "queued.state"


class ServiceTransaction:
    """Refuses a service's commits and rollbacks, and its statements after a transaction's end.

    Outside a transaction, the driver would commit each statement by itself.
    """

    def __init__(
        self,
        database: Database,
        connection: Connection,
        session: Session,
        options: TransactionOptions,
    ) -> None:
        self.connection = connection
        self.session = session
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
        statement_guard.check(self.session.backend, sql)

    def _require_open(self) -> None:
        if self.connection.invalidated:
            raise QueuedError("the connection was lost, and the service's transaction with it")
        state = self.session.backend.transaction_state(self._driver)
        if not self.connection.in_transaction() or state == "idle":
            _refuse()


@contextlib.contextmanager
def service_transaction(
    database: Database, token: str, timeout: float | None, isolation_level: str | None
) -> Iterator[ServiceTransaction | HostedTransaction]:
    """Begin a service's transaction. It is rolled back unless its session has committed."""
    limit = timeout + _TIMEOUT_SLACK if timeout else None
    options = TransactionOptions(
        token=token, shared=True, timeout=limit, isolation_level=isolation_level
    )
    if isinstance(database, HostedDatabase):
        with hosted_transaction(database, options) as hosted:
            yield hosted
        return
    with database.shared_transaction(options, _remember_state) as (connection, session):
        shared = ServiceTransaction(database, connection, session, options)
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
