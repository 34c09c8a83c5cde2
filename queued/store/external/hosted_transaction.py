"""Runs a transactional service in a transaction of its host, so that the host's ORM is in it."""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from sqlalchemy import Connection, NullPool, event

from queued.model.errors import QueuedError
from queued.store.backends.base import TransactionOptions
from queued.store.external import statement_guard
from queued.store.external.hosted_database import HostedDatabase


class HostedTransaction:
    """Gives a service and the store the host's open transaction. The session's COMMIT ends it."""

    def __init__(self, database: HostedDatabase, end: contextlib.ExitStack, nested: bool) -> None:
        self._host = database.host
        self._end = end
        self._is_nested = nested
        self._driver = self._host.connection()
        self.session = database.session_on_host(self._driver)
        self._send = self.session.script
        self.session.script = self._script  # type: ignore[method-assign]
        guarded = _HostConnection(database, self._driver)
        pooled = NullPool(lambda: guarded, reset_on_return=None).connect()
        self.connection = Connection(database.engine, pooled)
        self.connection.commit = self.connection.rollback = _refuse  # type: ignore[method-assign]
        check = partial(statement_guard.check, database.backend)
        event.listen(self.connection, "before_cursor_execute", lambda *call: check(call[2]))
        end.enter_context(self._host.checking(check))
        self.has_ended = False

    def finish(self) -> None:
        """Check that the transaction can still commit, now that the service has returned."""
        if self._host.needs_rollback():
            raise QueuedError(
                "the service caught a database error, or asked for a rollback, so its transaction "
                "cannot commit; re-raise the error, or put the statement in an inner atomic block"
            )
        if not self._is_nested:
            self.session.backend.end_sharing(self.session)

    def _script(self, sql: str) -> Any:
        return self._commit() if sql == "COMMIT" else self._send(sql)

    def _commit(self) -> None:
        self.has_ended = True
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
            end.enter_context(host.transaction())
            if not is_nested:
                host.after_commit(lambda: committed.append(True))
            hosted = HostedTransaction(database, end, is_nested)
            if not is_nested:
                database.backend.adopt_transaction(hosted.session, options)
            with hosted.connection:
                yield hosted
            if not hosted.has_ended:
                host.mark_for_rollback()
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
        host.refresh()


def _refuse() -> NoReturn:
    raise QueuedError(
        "a transactional service must not commit or roll back: return to commit, raise to roll "
        "back, or use an inner atomic block"
    )
