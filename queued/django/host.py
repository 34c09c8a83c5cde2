"""Lends Django's connection to the store."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from django import db
from django.db import connections, transaction

from queued.django.connections import reset_connections, state_of_connection
from queued.django.settings import database_alias
from queued.errors import DatabaseError, Refused
from queued.store.backends.connection_state import ConnectionState


def ssl_context() -> Any:
    """Return the SSLContext in the database's OPTIONS. queued's URL names this function."""
    return connections.settings[database_alias()]["OPTIONS"]["ssl"]


class DjangoHost:
    """Lends the calling thread's connection to one database."""

    def __init__(self, alias: str) -> None:
        self.alias = alias

    @property
    def wrapper(self) -> Any:
        return connections[self.alias]

    def connection(self) -> Any:
        wrapper = self.wrapper
        wrapper.validate_no_broken_transaction()
        # Test runners refuse this call in a test that has no database, and so protect the real one.
        wrapper.cursor().close()
        return wrapper.connection

    def refresh(self) -> None:
        if not self.wrapper.in_atomic_block:
            self.wrapper.close_if_unusable_or_obsolete()

    def state(self) -> ConnectionState:
        self.connection()
        return state_of_connection(self.wrapper, keep=not self.in_transaction())

    def reset(self) -> None:
        reset_connections()

    def in_transaction(self) -> bool:
        wrapper = self.wrapper
        if wrapper.connection is None:
            return bool(wrapper.in_atomic_block or not wrapper.settings_dict["AUTOCOMMIT"])
        return not wrapper.autocommit

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        wrapper = self.wrapper
        # A hook that calls close_old_connections would otherwise end the transaction.
        wrapper.close_if_unusable_or_obsolete = lambda: None
        try:
            with transaction.atomic(self.alias):
                yield
        finally:
            vars(wrapper).pop("close_if_unusable_or_obsolete", None)

    @contextlib.contextmanager
    def checking(self, check: Callable[[str], None]) -> Iterator[None]:
        def execute_checked(execute: Callable[..., Any], sql: Any, *arguments: Any) -> Any:
            if hasattr(sql, "as_string"):  # It was composed with psycopg.sql.
                check(sql.as_string(self.wrapper.connection))
            else:
                check(sql.decode(errors="replace") if isinstance(sql, bytes) else str(sql))
            return execute(sql, *arguments)

        with self.wrapper.execute_wrapper(execute_checked):
            yield

    def needs_rollback(self) -> bool:
        return bool(self.wrapper.needs_rollback)

    def mark_for_rollback(self) -> None:
        if self.wrapper.in_atomic_block:
            self.wrapper.needs_rollback = True

    def note_error(self) -> None:
        self.wrapper.errors_occurred = True

    def after_commit(self, call: Callable[[], None]) -> None:
        blocks = self.wrapper.atomic_blocks
        if not blocks:
            call()
        elif not blocks[0]._from_testcase:  # That never commits, and a test may count callbacks.
            self.wrapper.on_commit(call)

    def driver_error(self, error: BaseException | None) -> BaseException | None:
        return (error.__cause__ or error) if isinstance(error, db.Error) else error

    def as_own_error(self, error: DatabaseError, cause: BaseException | None) -> DatabaseError:
        """Give an error the class and the arguments that Django would give the driver's, `cause`.

        It is then both queued's and Django's, so that a handler of either catches it.
        """
        if isinstance(error, db.Error):
            return error
        # Django and the drivers both name their classes as PEP 249 does.
        names = (kind.__name__ for kind in type(cause).__mro__)
        usual = db.DatabaseError if isinstance(error, Refused) else db.OperationalError
        djangos = next((getattr(db, name) for name in names if hasattr(db, name)), usual)
        return _make(type(error), djangos, str(error), (cause or error).args)


class PinnedHost(DjangoHost):
    """Lends one thread's connection to any thread, such as that of an async service's loop."""

    def __init__(self, alias: str) -> None:
        super().__init__(alias)
        self._wrapper = connections[alias]
        self._connection = super().connection()

    @property
    def wrapper(self) -> Any:
        return self._wrapper

    def connection(self) -> Any:
        self._wrapper.validate_no_broken_transaction()
        return self._connection


def _make(ours: type, djangos: type, message: str, arguments: tuple[Any, ...]) -> DatabaseError:
    error = _combined(ours, djangos)(*arguments)
    error.message = message
    assert isinstance(error, DatabaseError)
    return error


@cache
def _combined(ours: type, djangos: type) -> Any:
    methods = {
        "__str__": lambda self: self.message,
        "__reduce__": lambda self: (_make, (ours, djangos, self.message, self.args)),
    }
    return type(djangos.__name__, (ours, djangos), methods)
