"""Writes in an application's own transaction: SQLAlchemy's, Django's or a driver's."""

import contextlib
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection

from queued.errors import InvalidInput
from queued.store.backends import registry
from queued.store.database import Database
from queued.store.session import Compiler, Session

_KINDS = (
    "a SQLAlchemy Session or Connection, "
    "or a Django, psycopg, PyMySQL, mysqlclient or sqlite3 connection"
)

_compilers: dict[object, Compiler] = {}


@contextlib.contextmanager
def session(database: Database, given: Any) -> Iterator[Session]:
    """Make a session on the application's connection, which the application then commits.

    Only a connection in autocommit gets a transaction of ours. Errors stay those of the
    application's library, which its own retry logic expects.
    """
    # Our statements go to the driver's connection beneath Django's, past its translation of errors.
    with getattr(given, "wrap_database_errors", contextlib.nullcontext()):
        yield from _joined(database, _unwrapped(given))


@contextlib.contextmanager
def all_or_nothing(joined: Session) -> Iterator[None]:
    """Undo the block's writes if it raises, since the application may catch that and commit."""
    if not joined.is_callers or joined.backend.capabilities.aborts_on_error:
        yield
        return
    joined.script("SAVEPOINT queued_call")
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # The whole transaction may be gone.
            joined.script("ROLLBACK TO SAVEPOINT queued_call")
            joined.script("RELEASE SAVEPOINT queued_call")
        raise
    joined.script("RELEASE SAVEPOINT queued_call")


def _joined(database: Database, connection: Any) -> Iterator[Session]:
    if isinstance(connection, Connection):
        joined, driver = _through_sqlalchemy(database, connection)
    else:
        joined, driver = _through_driver(database, connection), connection
    joined = database.backend.caller_session(joined, database.session)
    if other := database.backend.other_database(joined):
        raise _elsewhere(database, other)
    began, must_commit = database.backend.join_transaction(joined, driver)
    joined.is_callers = not must_commit
    try:
        yield joined
    except BaseException:
        if began:
            with contextlib.suppress(Exception):
                joined.script("ROLLBACK")
        raise
    if must_commit:
        joined.script("COMMIT")


def _unwrapped(given: Any) -> Any:
    """Take the connection out of a SQLAlchemy Session or of Django's wrapper."""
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
    """Return a session on a SQLAlchemy connection, and the driver's connection beneath it."""
    dialect = connection.dialect
    _check_kind(database, registry.dialect_named(dialect.name))
    key = (type(dialect), dialect.paramstyle, database.schema)
    if key not in _compilers:
        _compilers[key] = Compiler(dialect, database.schema)
    if not connection.in_transaction():
        connection.begin()
    execute = connection.exec_driver_sql
    pooled = connection.connection
    # SQLAlchemy's adapter for asyncpg begins transactions itself, so only it knows of autocommit.
    driver = pooled.dbapi_connection if dialect.driver == "asyncpg" else pooled.driver_connection
    return Session(database.backend, _compilers[key], execute, execute), driver


def _through_driver(database: Database, connection: Any) -> Session:
    dialect = registry.dialect_of(connection)
    if dialect is None or not hasattr(connection, "commit") or hasattr(connection, "__aenter__"):
        raise InvalidInput(f"connection must be {_KINDS}, not {type(connection).__name__}")
    _check_kind(database, dialect)
    cursor = database.backend.caller_cursor(connection)
    return Session.on_cursor(database.backend, database.compiler, cursor)


def _check_kind(database: Database, kind: str) -> None:
    if kind != database.engine.dialect.name:
        raise _elsewhere(database, f"a {kind} database")


def _elsewhere(database: Database, where: str) -> InvalidInput:
    return InvalidInput(
        f"connection is to {where}, but the queue is in {database}; to share a transaction "
        "they must be one database, so change database_url or leave connection out"
    )
