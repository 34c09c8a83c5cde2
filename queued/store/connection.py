"""A processor's connections, each used by one thread."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from queued.store.backends.base import TransactionOptions
from queued.store.database import Database
from queued.store.session import Session


class DedicatedConnection:
    """One thread's own connection, which another thread can cut when it hangs."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._connection: Any = None
        self._session: Session | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        backend = self.database.backend
        with self.database.errors():
            try:
                if self._session is None:
                    self._connection = self.database.open_connection()
                    self._session = self.database.session_on(self._connection)
                    self._session.watched(backend.prepare, self._connection)
                    self._session = backend.dedicated_session(
                        self.database.compiler, self._connection
                    )
                yield self._session
            except BaseException:
                self.close()
                raise

    @contextlib.contextmanager
    def transaction(self, patience: TransactionOptions) -> Iterator[Session]:
        with self.session() as session:
            self.database.backend.begin(session, patience)
            yield session
            session.script("COMMIT")

    def cut_if_silent_since(self, instant: float) -> None:
        with self._lock:
            since = self._session and self._session.busy_since
            if since and since < instant:
                self.database.backend.abort(self._connection)

    def close(self) -> None:
        with self._lock:
            connection, self._connection, self._session = self._connection, None, None
        if connection is not None:
            connection.close()
