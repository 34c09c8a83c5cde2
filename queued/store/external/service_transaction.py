"""A transaction that a service may write in, but not end."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from sqlalchemy import Connection, event, text

from queued.model.errors import QueuedError
from queued.store.database import Database
from queued.store.session import Session

_COMMIT = re.compile(r"\s*(COMMIT|END)\b", re.IGNORECASE)
# A server can miss the end of its client, and would then keep that client's locks for hours.
_LIMIT = text(
    "SELECT set_config(name, :milliseconds, true)"
    " FROM (VALUES ('statement_timeout'), ('idle_in_transaction_session_timeout')) AS s (name)"
    " WHERE current_setting(name) = '0'"
)
_LONGEST_LIMIT = 2**31 - 1
# So that the processor ends the trial first, and the error says Timeout.
_TIMEOUT_SLACK = 2.0
# Deferred checks can wait for other writers, and must do so before rows of the queue are locked.
_TAKE_BACK = "SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL idle_in_transaction_session_timeout = '5s'"


class ServiceTransaction:
    """Outside a transaction the driver commits each statement, so none may run there."""

    def __init__(self, connection: Connection, session: Session) -> None:
        self.connection = connection
        self.session = session
        self._driver: Any = connection.connection.dbapi_connection
        connection.commit = connection.rollback = _refuse  # type: ignore[method-assign]
        event.listen(connection, "commit", _refuse)
        event.listen(connection, "before_cursor_execute", self._check_statement)

    def take_back(self) -> None:
        """The service has returned, and the statements that follow are ours."""
        self._require_open()
        if not self.connection.get_transaction().is_active:  # type: ignore[union-attr]
            _refuse()
        if self.session.is_postgres:
            if self._status() == "INERROR":
                raise QueuedError(
                    "the service went on after a failed statement, which spoils its transaction; "
                    "let the error pass, or put the statement in connection.begin_nested()"
                )
            self.session.script(_TAKE_BACK)

    def _check_statement(self, _connection: object, _cursor: object, sql: str, *_: object) -> None:
        self._require_open()
        if _COMMIT.match(sql):
            _refuse()

    def _require_open(self) -> None:
        if self.connection.invalidated:
            raise QueuedError("the connection was lost, and the service's transaction with it")
        if not self.connection.in_transaction() or self._status() == "IDLE":
            _refuse()

    def _status(self) -> str:
        if self.session.is_postgres:
            return str(self._driver.info.transaction_status.name)
        return "INTRANS" if self._driver.in_transaction else "IDLE"


@contextlib.contextmanager
def lend(database: Database, token: str, timeout: float | None) -> Iterator[ServiceTransaction]:
    """Rolled back unless the loan's session has committed."""
    with database.shared_transaction(token) as (connection, session):
        driver: Any = connection.connection.dbapi_connection
        try:
            with database.errors():
                if timeout and session.is_postgres:
                    limit = min((timeout + _TIMEOUT_SLACK) * 1000, _LONGEST_LIMIT)
                    session.run(_LIMIT, milliseconds=f"{limit:.0f}")
                yield ServiceTransaction(connection, session)
        finally:
            # SQLAlchemy would not after a refused commit, and would raise on a broken connection.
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
