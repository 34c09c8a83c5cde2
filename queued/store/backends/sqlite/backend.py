"""Implements the store's operations on SQLite, through the standard library's driver."""

import hashlib
import json
import os
import socket
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from threading import Event
from typing import Any
from urllib.parse import unquote, urlsplit

from sqlalchemy import URL, Insert, Table, make_url
from sqlalchemy.dialects import sqlite

from queued.domain.execution import TaskRow
from queued.domain.new_task import NewTask
from queued.errors import ConfigError, Conflict, DatabaseError, Refused
from queued.parsing.urls import split_options
from queued.private_files import create_file, create_folder
from queued.store.backends.base import Backend, Capabilities, TransactionOptions, TransactionState
from queued.store.backends.notifier import Notifier
from queued.store.backends.portable import Columns
from queued.store.backends.sqlite import sql
from queued.store.backends.sqlite.lease_files import LeaseFiles
from queued.store.expressions import json_list
from queued.store.horizons import NO_HORIZONS, ReadyHorizons
from queued.store.session import Compiler, Row, Session, as_named
from queued.store.statements import insert_task

_OLDEST_VERSION = (3, 35)
# The release that fixed the WAL reset bug, and its backports by series.
_WAL_RESET_FIX = (3, 51, 3)
_WAL_RESET_BACKPORTS = {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}
# SQLite's own wait backs off until a busy writer starves the rest, so we ask again and again.
_BUSY_TIMEOUT = 0.01
_READ_TIMEOUT = 60
# The result codes that are about the statement, not the file. A broken trigger gives the first.
_PERMANENT = (
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_TOOBIG,
    sqlite3.SQLITE_MISMATCH,
)

# With the socket, polling is only for writers that send nothing to it.
_POLL_INTERVAL = 0.01
_POLL_INTERVAL_WITH_SOCKET = 0.1


class SQLite(Backend):
    """Keeps the queue in a local file, to which one transaction writes at a time."""

    capabilities = Capabilities(row_locks=False, is_file=True)
    driver_error = sqlite3.Error
    paramstyle = "named"

    def __init__(self, url: URL, schema: str | None) -> None:
        if "uri" in url.query:
            url = url.set(database=unquote(urlsplit(url.database or "").path))
        if url.database in (None, "", ":memory:") or url.query.get("mode") == "memory":
            raise ConfigError(
                "processes share a SQLite queue through a file: use sqlite:///queue.db"
            )
        if schema:
            raise ConfigError("schema is for PostgreSQL; remove it, or change database_url")
        if sqlite3.sqlite_version_info < _OLDEST_VERSION:
            raise ConfigError(f"SQLite {sqlite3.sqlite_version} is too old; queued needs 3.35")
        # The real path outlives a release folder that has a link to the file.
        self.path = Path(os.path.realpath(url.database or ""))
        self._lease_files = LeaseFiles(self.path)
        super().__init__(url.set(database=str(self.path), query={}), schema)

    @staticmethod
    def read_url(text: str) -> URL:
        # Versions of SQLAlchemy differ in which characters they allow in a path.
        scheme, slashes, rest = text.partition(":///")
        if not slashes:
            return make_url(text)
        path, options = split_options(rest)
        return make_url(f"{scheme}:///?{options}").set(database=unquote(path))

    def connect(self) -> sqlite3.Connection:
        try:
            create_folder(self.path.parent)
        except OSError as error:
            raise DatabaseError(
                f"cannot create the folder of the database {self.path}: {error.strerror}; "
                "check state_dir or database_url"
            ) from None
        # SQLite copies the mode to the -wal and -shm files, and reports a file it cannot open.
        with suppress(OSError):
            create_file(self.path)
        return sqlite3.connect(
            self.path, timeout=_READ_TIMEOUT, isolation_level=None, check_same_thread=False
        )

    def prepare(self, connection: sqlite3.Connection) -> None:
        # Other programs can store bytes that are not UTF-8, and no row may stop the daemon.
        connection.text_factory = lambda stored: stored.decode("utf-8", "surrogateescape")
        _add_functions(connection)
        connection.execute("PRAGMA page_size = 8192")  # Only a new file heeds it.
        _retry_while_busy(
            lambda: connection.execute("PRAGMA journal_mode = WAL").fetchall(), _READ_TIMEOUT
        )
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")

    def file_identity(self) -> object:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None

    def session(self, compiler: Compiler, connection: sqlite3.Connection) -> Session:
        # Not on one cursor: after an error, that keeps its closed connection and write lock alive.
        return Session(self, compiler, connection.execute, connection.executemany)

    def dedicated_session(self, compiler: Compiler, connection: sqlite3.Connection) -> Session:
        # A processor writes only values that it has checked or made, and CHECKs cost it a fifth.
        connection.execute("PRAGMA ignore_check_constraints = ON")
        # A statement that changes many rows would keep its undo log in a file.
        connection.execute("PRAGMA temp_store = MEMORY")
        return self.session(compiler, connection)

    def begin(self, session: Session, options: TransactionOptions) -> None:
        if not options.durable:
            session.script("PRAGMA synchronous = NORMAL")
        session.script(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT * 1000:.0f}")
        try:
            _retry_while_busy(lambda: session.script("BEGIN IMMEDIATE"), options.lock_wait)
        finally:
            session.script(f"PRAGMA busy_timeout = {_READ_TIMEOUT * 1000}")

    def enforce_foreign_keys(self, session: Session, enabled: bool) -> None:
        session.script(f"PRAGMA foreign_keys = {int(enabled)}")

    def lock_name(self, session: Session, name: str) -> None:
        """Do nothing, since the write lock excludes every other transaction."""

    def extend_lease(self, processor_id: int, seconds: float) -> bool:
        return self._lease_files.extend(processor_id, time.time() + seconds)

    def lease_extended_until(self, processor_id: int) -> float:
        return self._lease_files.extended_until(processor_id)

    def forget_lease_extension(self, processor_id: int) -> None:
        self._lease_files.remove(processor_id)

    def caller_cursor(self, connection: sqlite3.Connection) -> Any:
        cursor = connection.cursor()
        cursor.row_factory = None
        return cursor

    def prepare_borrowed(self, session: Session, connection: sqlite3.Connection) -> None:
        # It refuses to replace a function while a statement is under way, and then it has ours.
        with suppress(sqlite3.OperationalError):
            _add_functions(connection)

    def other_database(self, session: Session) -> str | None:
        file = os.fsdecode(session.script("PRAGMA database_list").fetchall()[0][2])
        if os.path.realpath(file) == os.path.realpath(self.path):
            return None
        return file or "a database in memory"

    def join_transaction(self, session: Session, connection: Any) -> tuple[bool, bool]:
        if connection.in_transaction:
            return False, False
        # sqlite3 would begin at the INSERT, too late for what is read before it.
        session.script("BEGIN IMMEDIATE")
        autocommit = getattr(connection, "autocommit", None)
        return True, connection.isolation_level is None or autocommit is True

    def transaction_state(self, connection: sqlite3.Connection) -> TransactionState:
        return "open" if connection.in_transaction else "idle"

    def translate(self, error: Exception, where: str) -> DatabaseError:
        if _is_busy(error):
            return Conflict(f"{where} stays locked; end the program that is writing to it")
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _PERMANENT:
            return Refused(f"{where}: {error}")
        return DatabaseError(f"{where}: {error}; check the file, its permissions and the disk")

    def has_table(self, session: Session, name: str) -> bool:
        return bool(session.value(sql.HAS_TABLE, name=name))

    def lock_schema(self, session: Session) -> None:
        """Do nothing, since the write lock excludes other migrations."""

    @staticmethod
    def insert_if_absent(table: Table) -> Insert:
        return sqlite.insert(table).on_conflict_do_nothing()

    def insert_tasks(
        self, session: Session, columns: tuple[str, ...], tasks: Sequence[NewTask]
    ) -> list[int]:
        session.run_many(insert_task(columns), tasks)
        # Under the write lock, ids are consecutive.
        last = session.value(sql.LAST_ID)
        return list(range(last - len(tasks) + 1, last + 1))

    def upsert_rows(
        self, session: Session, columns: Columns, rows: Sequence[Row], *, overwrite: bool
    ) -> None:
        session.run(sql.upsert_from_list(columns, overwrite), rows=json_list(rows))

    def read_ready(
        self,
        session: Session,
        categories: Sequence[str],
        depth: int,
        horizons: ReadyHorizons = NO_HORIZONS,
    ) -> list[TaskRow]:
        found = (
            session.values(sql.READY_ROWS_AS_JSON, category=name, depth=depth)
            for name in categories
        )
        return as_named(TaskRow, json.loads(f"[{','.join(chain.from_iterable(found))}]"))

    def repair_categories(self, session: Session, names: Sequence[str]) -> bool:
        stored = [name.encode(errors="surrogateescape") for name in names if not name.isascii()]
        invalid = [name for name in stored if name.decode(errors="replace").encode() != name]
        session.run_many(sql.REPAIR_CATEGORY, ({"stored": name} for name in invalid))
        return bool(invalid)

    def notifier(self, *, notify: bool) -> Notifier:
        return SQLiteNotifier(self)

    def version(self, session: Session) -> str:
        return f"SQLite {sqlite3.sqlite_version}"

    def known_bugs(self) -> list[str]:
        version = sqlite3.sqlite_version_info
        if version >= _WAL_RESET_BACKPORTS.get(version[:2], _WAL_RESET_FIX):
            return []
        return [
            f"SQLite {sqlite3.sqlite_version} has the WAL reset bug, which in rare cases corrupts "
            "a file that several processes write to; unless your system has patched it, use a "
            "Python with SQLite 3.51.3 or later (or 3.50.7 or 3.44.6), and keep backups"
        ]


def _add_functions(connection: sqlite3.Connection) -> None:
    connection.create_function("as_unicode", 1, lambda stored: stored.decode(errors="replace"))


def _is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _retry_while_busy(attempt: Callable[[], object], seconds: float) -> None:
    give_up = time.monotonic() + seconds
    while True:
        try:
            attempt()
            return
        except sqlite3.OperationalError as error:
            if not _is_busy(error) or time.monotonic() > give_up:
                raise
            time.sleep(0.001)


class SQLiteNotifier(Notifier):
    """Polls `data_version`, which every commit changes. A client's datagram cuts the wait short."""

    can_listen = True

    def __init__(self, backend: SQLite) -> None:
        self._backend = backend

    def listen(self, wake: Callable[[str], None], stop: Event, direct_url: URL | None) -> None:
        with closing(self._backend.connect()) as connection, _datagram_socket() as receiver:
            receiver.settimeout(_POLL_INTERVAL)
            with suppress(OSError):  # It is not Linux, or another processor has the address.
                receiver.bind(self._address)
                receiver.settimeout(_POLL_INTERVAL_WITH_SOCKET)
            seen = None
            while not stop.is_set():
                version = connection.execute("PRAGMA data_version").fetchone()
                if version != seen:
                    seen = version
                    wake("")
                with suppress(TimeoutError):
                    receiver.recv(1)

    def committed(self) -> None:
        with suppress(OSError), _datagram_socket() as sender:
            sender.sendto(b".", socket.MSG_DONTWAIT, self._address)

    @cached_property
    def _address(self) -> bytes:
        """Name the socket in Linux's abstract namespace, so that it leaves no file behind."""
        return b"\0queued " + hashlib.sha256(bytes(self._backend.path.resolve())).digest()


def _datagram_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
