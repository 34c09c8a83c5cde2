"""Gives each of a processor's threads a connection of its own."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from queued.store.backends.base import TransactionOptions
from queued.store.database import Database
from queued.store.session import Session


class DedicatedConnection:
    """Keeps one thread's connection open. Another thread can abort it when it hangs."""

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
