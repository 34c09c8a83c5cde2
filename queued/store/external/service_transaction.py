"""Lets a service write in one of our transactions, but not end it."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from sqlalchemy import Connection, event

from queued.model.errors import QueuedError
from queued.store.backends.base import TransactionOptions
from queued.store.database import Database
from queued.store.external import statement_guard
from queued.store.external.hosted_database import HostedDatabase
from queued.store.external.hosted_transaction import HostedTransaction, hosted_transaction
from queued.store.session import Session

# So that the processor ends the trial first, and the error says Timeout.
_TIMEOUT_SLACK = 2.0


class ServiceTransaction:
    """Refuses a service's commits and rollbacks, and its statements after a transaction's end.

    Outside a transaction, the driver would commit each statement by itself.
    """

    def __init__(self, connection: Connection, session: Session) -> None:
        self.connection = connection
        self.session = session
        self._driver: Any = connection.connection.dbapi_connection
        connection.commit = connection.rollback = _refuse  # type: ignore[method-assign]
        event.listen(connection, "commit", _refuse)
        event.listen(connection, "before_cursor_execute", self._check_statement)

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
        self.session.backend.end_sharing(self.session)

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
    with database.shared_transaction(options) as (connection, session):
        driver: Any = connection.connection.dbapi_connection
        try:
            with database.errors():
                yield ServiceTransaction(connection, session)
        finally:
            # SQLAlchemy would not roll back after a refused commit, and raises if disconnected.
            if not connection.closed:
                try:
                    driver.rollback()
                except database.backend.driver_error:
                    connection.invalidate()


def _refuse(*_: object) -> NoReturn:
    raise QueuedError(
        "a transactional service must not commit, roll back or close its connection: return to "
        "commit, raise to roll back, or use connection.begin_nested()"
    )
