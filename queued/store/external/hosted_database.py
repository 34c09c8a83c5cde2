"""Runs the store on the connection of a *host*: a framework that manages its own transactions."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol, TypeVar

from queued.errors import Conflict, DatabaseError, SerializationFailure
from queued.store.backends.base import Backend, TransactionOptions
from queued.store.backends.connection_state import ConnectionState
from queued.store.database import Database
from queued.store.session import Session

T = TypeVar("T")

_savepoint_numbers = itertools.count()


class Host(Protocol):
    """Lends a framework's connection."""

    def connection(self) -> Any:
        """Return the driver's connection, and connect first if need be."""

    def refresh(self) -> None:
        """Drop the connection if it is broken or too old, unless it is in a transaction."""

    def state(self) -> ConnectionState:
        """Connect, and return the connection's state from before any task.

        Inside a transaction of the host's, that is its present state.
        """

    def reset(self) -> None:
        """Undo what a task has done to the host's connections, and never raise."""

    def in_transaction(self) -> bool: ...

    def transaction(self) -> AbstractContextManager[None]:
        """Commit the block, or roll it back if it raises. It nests."""

    def checking(self, check: Callable[[str], None]) -> AbstractContextManager[None]:
        """Pass each of the framework's statements in the block to `check`, before it runs."""

    def needs_rollback(self) -> bool: ...

    def mark_for_rollback(self) -> None:
        """Keep the innermost transaction, if there is one, from committing."""

    def note_error(self) -> None:
        """Have the connection checked before it is used again."""

    def after_commit(self, call: Callable[[], None]) -> None: ...

    def driver_error(self, error: BaseException | None) -> BaseException | None:
        """Return the driver's error that a framework's error stands for, or else the error."""

    def as_own_error(self, error: DatabaseError, cause: BaseException | None) -> DatabaseError:
        """Return an error of ours as one that is the framework's too. `cause` is the driver's."""


class HostedDatabase(Database):
    """Has its own connections, but runs a transactional service on the host's."""

    def __init__(self, host: Host, url: str, schema: str | None, *, notify: bool = True) -> None:
        super().__init__(url, schema, notify=notify)
        self.host = host
        # The connection that was last prepared.
        self._prepared: Any = None

    def connect_ahead(self) -> None:
        with contextlib.suppress(DatabaseError), self.errors():
            self.host.refresh()
            self.host.connection()

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        with super().errors():
            try:
                yield
            except Exception as error:
                cause = self.host.driver_error(error)
                if isinstance(cause, self.backend.driver_error):
                    raise cause from None
                raise

    def is_serialization_failure(self, error: BaseException | None) -> bool:
        return super().is_serialization_failure(self.host.driver_error(error))

    def session_on_host(self, connection: Any) -> Session:
        """Make a session on the host's connection, whose transaction it leaves alone."""
        backend = self.backend
        session = Session.on_cursor(backend, self.compiler, backend.caller_cursor(connection))
        session = backend.caller_session(session, self.own_session)
        if connection is not self._prepared:
            backend.prepare_borrowed(session, connection)
            self._prepared = connection
        return session

    def own_session(self) -> AbstractContextManager[Session]:
        """Open a session on a connection of ours, which is outside the host's transaction."""
        return self.session()


class BorrowedDatabase(HostedDatabase):
    """Runs every session on the host's connection, so that all the store's work joins the host.

    Inside a transaction of the host's, ours are savepoints.
    """

    is_borrowed = True

    def __init__(self, host: Host, url: str, schema: str | None, *, notify: bool = True) -> None:
        super().__init__(host, url, schema, notify=notify)
        self._unborrowed = Database(url, schema, notify=False)
        self.backend = _nesting(type(self.backend))(self.backend.url, schema)

    def close(self) -> None:
        self._unborrowed.close()

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Turn the driver's errors into ones that are both ours and the host's."""
        try:
            with super().errors():
                yield
        except DatabaseError as error:
            context = error.__context__
            cause = context if isinstance(context, self.backend.driver_error) else None
            if cause and isinstance(error, SerializationFailure) and self.host.in_transaction():
                # A caller of ours would try again, which only the host can do.
                raise self.host.as_own_error(Conflict(str(error)), cause) from cause
            raise self.host.as_own_error(error, cause) from cause

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        with self.errors():
            connection = self.host.connection()
            plain = self.session_on_host(connection)
            nested = _NestedTransactions(self.host, plain, connection)
            session = copy.copy(plain)
            session.is_callers = self.host.in_transaction()
            session.script = nested.script  # type: ignore[method-assign]
            try:
                yield session
            except self.backend.driver_error:
                self.host.note_error()
                if not nested.is_open:  # There is no savepoint to go back to.
                    self.host.mark_for_rollback()
                raise
            finally:
                nested.abandon()

    def write(self, work: Callable[[Session], T]) -> T:
        if not self.host.in_transaction():
            return super().write(work)
        # Only the host can start over: its transaction keeps its locks, or has ended.
        with self.transaction() as session:
            return work(session)

    def own_session(self) -> AbstractContextManager[Session]:
        return self._unborrowed.session()


class _NestedTransactions:
    """Turns a session's BEGIN, COMMIT and ROLLBACK into savepoints, inside a host's transaction."""

    def __init__(self, host: Host, session: Session, connection: Any) -> None:
        self.is_open = False
        self._host = host
        self._session = session
        self._connection = connection
        self._savepoint: str | None = None

    def script(self, sql: str) -> Any:
        if sql == "BEGIN":
            return self._begin()
        if sql in ("COMMIT", "ROLLBACK"):
            return self._end(sql)
        return self._session.script(sql)

    def abandon(self) -> None:
        """Roll back what is still open. If that fails, the host's transaction must not commit."""
        try:
            self._end("ROLLBACK")
        except self._session.backend.driver_error:
            self._host.note_error()
            self._host.mark_for_rollback()

    def _begin(self) -> None:
        session = self._session
        _, is_ours = session.backend.join_transaction(session, self._connection)
        self._savepoint = None if is_ours else f"queued_{next(_savepoint_numbers)}"
        if self._savepoint:
            session.script(f"SAVEPOINT {self._savepoint}")
        self.is_open = True

    def _end(self, ending: str) -> None:
        if not self.is_open:
            return
        if self._savepoint is None:
            self._session.script(ending)
        else:
            if ending == "ROLLBACK":
                self._session.script(f"ROLLBACK TO SAVEPOINT {self._savepoint}")
            self._session.script(f"RELEASE SAVEPOINT {self._savepoint}")
        self.is_open = False


class _Nesting:
    """Replaces the operations of a backend that would leave settings behind on the connection."""

    def begin(self, session: Session, options: TransactionOptions) -> None:
        session.script("BEGIN")

    def end_idle(self, session: Session) -> None:
        session.script("ROLLBACK")

    def check_deferred(self, session: Session) -> None:
        pass

    def enforce_foreign_keys(self, session: Session, enabled: bool) -> None:
        pass

    def end_transactions(self, session: Session, tokens: Sequence[str]) -> None:
        pass


@cache
def _nesting(kind: type[Backend]) -> type[Backend]:
    return type(kind.__name__, (_Nesting, kind), {})
