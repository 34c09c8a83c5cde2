"""Writing in an application's own transaction: SQLAlchemy's, Django's or a driver's."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection

from queued.model.errors import InvalidInput
from queued.store.database import Database
from queued.store.session import Compiler, Session

_DRIVERS = {"psycopg": "postgresql", "psycopg2": "postgresql", "sqlite3": "sqlite"}
_KINDS = "a SQLAlchemy Session or Connection, or a Django, psycopg or sqlite3 connection"

_compilers: dict[object, Compiler] = {}


@contextlib.contextmanager
def session(database: Database, given: Any) -> Iterator[Session]:
    """The caller commits. Only a connection in autocommit gets a transaction of ours.

    Errors stay those of the caller's library, which its own retry logic expects.
    """
    connection = _unwrapped(given)
    if isinstance(connection, Connection):
        borrowed, driver = _through_sqlalchemy(database, connection)
    else:
        borrowed, driver = _through_driver(database, connection), connection
    if database.is_postgres:
        begins = commits = _postgres_commits_each_statement(driver)
    else:
        _check_same_file(database, borrowed)
        # sqlite3 would begin at the INSERT, too late for what is read before it.
        begins = not driver.in_transaction
        commits = begins and _sqlite_commits_each_statement(driver)
    if begins:
        borrowed.script("BEGIN" if database.is_postgres else "BEGIN IMMEDIATE")
    try:
        yield borrowed
    except BaseException:
        if begins:
            with contextlib.suppress(Exception):
                borrowed.script("ROLLBACK")
        raise
    if commits:
        borrowed.script("COMMIT")


def _unwrapped(given: Any) -> Any:
    if hasattr(given, "run_sync"):
        raise InvalidInput(f"connection is an {type(given).__name__}; give it to an AsyncQueue")
    if hasattr(given, "get_bind"):
        return given.connection()
    if hasattr(given, "ensure_connection"):
        given.validate_thread_sharing()
        given.validate_no_broken_transaction()
        given.ensure_connection()
        return given.connection
    return given


def _through_sqlalchemy(database: Database, connection: Connection) -> tuple[Session, Any]:
    dialect = connection.dialect
    _check_kind(database, dialect.name)
    key = (type(dialect), dialect.paramstyle, database.schema)
    if key not in _compilers:
        _compilers[key] = Compiler(dialect, database.schema)
    if not connection.in_transaction():
        connection.begin()
    execute = connection.exec_driver_sql
    pooled = connection.connection
    # SQLAlchemy's adapter for asyncpg begins transactions itself, so only it knows of autocommit.
    driver = pooled.dbapi_connection if dialect.driver == "asyncpg" else pooled.driver_connection
    return Session(_compilers[key], execute, execute), driver


def _through_driver(database: Database, connection: Any) -> Session:
    packages = (kind.__module__.partition(".")[0] for kind in type(connection).__mro__)
    package = next((name for name in packages if name in _DRIVERS), None)
    if package is None or not hasattr(connection, "commit") or hasattr(connection, "__aenter__"):
        raise InvalidInput(f"connection must be {_KINDS}, not {type(connection).__name__}")
    _check_kind(database, _DRIVERS[package])
    # Plain cursors, whatever rows and placeholders the application has set its connection to.
    if package == "psycopg":
        import psycopg

        cursor: Any = psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row)
    elif package == "sqlite3":
        cursor = connection.cursor()
        cursor.row_factory = None
    else:
        cursor = connection.cursor(cursor_factory=_psycopg2_cursor())

    def execute(sql: str, arguments: Any) -> Any:
        cursor.execute(sql, arguments)
        return cursor

    return Session(database.compiler, execute, cursor.executemany)


def _psycopg2_cursor() -> Any:
    from importlib import import_module

    return import_module("psycopg2.extensions").cursor


def _check_kind(database: Database, kind: str) -> None:
    if kind != database.engine.dialect.name:
        raise _elsewhere(database, f"a {kind} database")


def _check_same_file(database: Database, borrowed: Session) -> None:
    file = os.fsdecode(borrowed.script("PRAGMA database_list").fetchall()[0][2])
    if os.path.realpath(file) != os.path.realpath(str(database.backend.url.database)):
        raise _elsewhere(database, file or "a database in memory")


def _elsewhere(database: Database, where: str) -> InvalidInput:
    return InvalidInput(
        f"connection is to {where}, but the queue is in {database}; to share a transaction "
        "they must be one database, so change database_url or leave connection out"
    )


def _postgres_commits_each_statement(driver: Any) -> bool:
    if not driver.autocommit:
        return False
    if hasattr(driver, "info"):
        return not driver.info.transaction_status
    return not driver.driver_connection.is_in_transaction()


def _sqlite_commits_each_statement(driver: Any) -> bool:
    return driver.isolation_level is None or getattr(driver, "autocommit", None) is True
