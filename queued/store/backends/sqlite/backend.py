"""What differs on SQLite."""

import json
import sqlite3
import time
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Integer, Text, bindparam, cast, func, text

from queued.model.errors import ConfigError, Conflict, DatabaseError
from queued.model.execution import TaskRow
from queued.model.new_task import NewTask
from queued.store.backends.base import Backend, Capabilities, TransactionOptions
from queued.store.backends.notifier import Notifier
from queued.store.backends.sqlite.notifier import SQLiteNotifier
from queued.store.expressions import Instant, to_epoch
from queued.store.session import Compiler, Session
from queued.store.statements import (
    TASK_ROW,
    as_task_rows,
    insert_task,
    ready_rows_of,
)

_OLDEST_VERSION = (3, 35)
# SQLite's own wait backs off until a busy writer starves the rest, so we ask again and again.
_BUSY_TIMEOUT = 0.01
_READ_TIMEOUT = 60


def _as_json(column: Any) -> Any:
    if isinstance(column.type, Instant):
        return to_epoch(column)
    return cast(column, Text) if isinstance(column.type, Text) else column


# As JSON, because the driver gives up the GIL for every value of every row.
_HEADS = (
    ready_rows_of(bindparam("category", type_=Text))
    .with_only_columns(func.json_array(*map(_as_json, TASK_ROW.selected_columns)))
    .limit(bindparam("depth", type_=Integer))
)
_HAS_TABLE = text("SELECT count(*) FROM sqlite_master WHERE lower(name) = :name")
_LAST_ID = text("SELECT last_insert_rowid()")


class SQLite(Backend):
    capabilities = Capabilities(row_locks=False)
    driver_error = sqlite3.Error

    def __init__(self, url: URL, schema: str | None) -> None:
        if url.database in (None, "", ":memory:") or "uri" in url.query:
            raise ConfigError(
                "processes share a SQLite queue through a file: use sqlite:///queue.db"
            )
        if schema:
            raise ConfigError("schema is for PostgreSQL; remove it, or change database_url")
        if sqlite3.sqlite_version_info < _OLDEST_VERSION:
            raise ConfigError(f"SQLite {sqlite3.sqlite_version} is too old; queued needs 3.35")
        self.path = Path(url.database or "").absolute()
        super().__init__(url.set(database=str(self.path)), schema)

    def connect(self) -> sqlite3.Connection:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DatabaseError(
                f"cannot create the folder of the database {self.path}: {error.strerror}; "
                "check state_dir or database_url"
            ) from None
        return sqlite3.connect(
            self.path, timeout=_READ_TIMEOUT, isolation_level=None, check_same_thread=False
        )

    def prepare(self, connection: sqlite3.Connection) -> None:
        # Other programs can store bytes that are not UTF-8, and no row may stop the daemon.
        connection.text_factory = lambda stored: stored.decode("utf-8", "surrogateescape")
        connection.create_function("as_unicode", 1, lambda stored: stored.decode(errors="replace"))
        connection.execute("PRAGMA page_size = 8192")  # Only a new file heeds it.
        _insist(lambda: connection.execute("PRAGMA journal_mode = WAL").fetchall(), _READ_TIMEOUT)
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")

    def file_identity(self) -> object:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None

    def own_session(self, compiler: Compiler, connection: sqlite3.Connection) -> Session:
        # A processor writes only values that it has checked or made, and CHECKs cost it a fifth.
        connection.execute("PRAGMA ignore_check_constraints = ON")
        # A statement that changes many rows would keep its undo log in a file.
        connection.execute("PRAGMA temp_store = MEMORY")
        return Session(compiler, connection.execute, connection.executemany)

    def is_stale(self, connection: sqlite3.Connection) -> bool:
        return False

    def cut(self, connection: sqlite3.Connection) -> None:
        """Nothing to do: every wait for a lock has its own limit."""

    def begin(
        self, session: Session, patience: TransactionOptions, *, planned: bool = True
    ) -> None:
        session.script(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT * 1000:.0f}")
        try:
            _insist(lambda: session.script("BEGIN IMMEDIATE"), patience.lock_wait)
        finally:
            session.script(f"PRAGMA busy_timeout = {_READ_TIMEOUT * 1000}")

    def end_idle(self, session: Session) -> None:
        # A commit would change data_version, and so wake the processor that made it.
        session.script("ROLLBACK")

    def translate(self, error: Exception, where: str) -> DatabaseError:
        if _is_busy(error):
            return Conflict(f"{where} stays locked; end the program that is writing to it")
        return DatabaseError(f"{where}: {error}; check the file, its permissions and the disk")

    def has_table(self, session: Session, name: str) -> bool:
        return bool(session.value(_HAS_TABLE, name=name))

    def lock_schema(self, session: Session) -> None:
        """The write lock is enough."""

    def insert_tasks(
        self, session: Session, columns: tuple[str, ...], tasks: Sequence[NewTask]
    ) -> list[int]:
        session.run_many(insert_task(columns), tasks)
        # Under the write lock, ids are consecutive.
        last = session.value(_LAST_ID)
        return list(range(last - len(tasks) + 1, last + 1))

    def read_ready(
        self, session: Session, categories: Sequence[str], depth: int, *, lock: bool
    ) -> list[TaskRow]:
        lines = (session.values(_HEADS, category=name, depth=depth) for name in categories)
        return as_task_rows(json.loads(f"[{','.join(chain.from_iterable(lines))}]"))

    def notifier(self, *, notify: bool) -> Notifier:
        return SQLiteNotifier(self)

    def end_transactions(self, session: Session, tokens: Sequence[str]) -> None:
        """A transaction ends only with its process."""

    def version(self, session: Session) -> str:
        return f"SQLite {sqlite3.sqlite_version}"

    def old_transactions(self, session: Session, seconds: float) -> list[tuple[int, float]]:
        return []


def _is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _insist(attempt: Callable[[], object], seconds: float) -> None:
    give_up = time.monotonic() + seconds
    while True:
        try:
            attempt()
            return
        except sqlite3.OperationalError as error:
            if not _is_busy(error) or time.monotonic() > give_up:
                raise
            time.sleep(0.001)
