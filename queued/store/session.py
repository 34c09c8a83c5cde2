"""Runs SQLAlchemy Core statements directly on a driver's cursor.

SQLAlchemy only compiles a statement, once. **Its bind and result processors do not run**: values
reach the driver, and come back, as they are. So pass only text, numbers, booleans and None, expect
a boolean to come back as 0 or 1 from some drivers, and convert in SQL, as `Instant` does. The
reason is speed: SQLAlchemy's work per statement and per row would cost more than the database's.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import ClauseElement, Dialect, Executable, UpdateBase, select
from sqlalchemy.sql.compiler import SQLCompiler

from queued.errors import Refused
from queued.store.expressions import clock

if TYPE_CHECKING:
    from queued.store.backends.base import Backend

Row = tuple[Any, ...]
NamedRow = TypeVar("NamedRow", bound=Row)

_CLOCK = select(clock())


def as_named(kind: type[NamedRow], rows: Iterable[Row]) -> list[NamedRow]:
    """Turn rows into instances of a NamedTuple. `kind(*row)` would cost a Python call per row."""
    return list(map(tuple.__new__, repeat(kind), rows))


class _Compiled(NamedTuple):
    """Holds a statement's SQL, and what is needed to run it."""

    sql: str
    constants: dict[str, Any]
    positions: list[str] | None
    is_write: bool
    returns_rows: bool

    def arguments(self, given: Mapping[str, Any]) -> Any:
        named = {**self.constants, **given}
        return named if self.positions is None else tuple(named[name] for name in self.positions)


def _is_write(statement: ClauseElement) -> bool:
    """Tell whether a statement changes rows. One that is marked `bookkeeping` does not count."""
    options = statement.get_execution_options() if isinstance(statement, Executable) else {}
    is_dml = isinstance(statement, UpdateBase) or options.get("writes")
    return bool(is_dml and not options.get("bookkeeping"))


class Compiler:
    """Compiles each statement once, for one dialect and schema."""

    def __init__(self, dialect: Dialect, schema: str | None) -> None:
        self.dialect = dialect
        self.schema = schema
        self._cache: WeakKeyDictionary[ClauseElement, _Compiled] = WeakKeyDictionary()

    def compile(self, statement: ClauseElement) -> _Compiled:
        if (known := self._cache.get(statement)) is None:
            options: dict[str, Any] = {}
            if self.schema:
                options = {"schema_translate_map": {None: self.schema}}
                options["render_schema_translate"] = True
            compiled = statement.compile(dialect=self.dialect, **options)
            assert isinstance(compiled, SQLCompiler)
            known = _Compiled(
                compiled.string,
                dict(compiled.params),
                compiled.positiontup,
                _is_write(statement),
                bool(getattr(statement, "exported_columns", None)),
            )
            self._cache[statement] = known
        return known


class Session:
    """Runs statements on one connection. Whoever made it begins and ends the transaction."""

    def __init__(
        self,
        backend: Backend,
        compiler: Compiler,
        execute: Callable[[str, Any], Any],
        execute_many: Callable[[str, Any], Any],
        post: Callable[[str, Any], Any] | None = None,
        follow: Callable[[str, Any], Callable[[], Any]] | None = None,
    ) -> None:
        self.backend = backend
        # When the statement that is under way began, for whoever watches for a hang.
        self.busy_since: float | None = None
        # Counts the statements that have changed rows, or were sent without waiting to find out.
        self.writes = 0
        # Whether it is in an application's transaction, which may keep its locks for long.
        self.is_callers = False
        self._compiler = compiler
        self._execute = execute
        self._execute_many = execute_many
        self._post = post
        self._follow = follow

    @property
    def is_pipelined(self) -> bool:
        """Tell whether statements can be sent without waiting for the earlier ones."""
        return self._follow is not None

    @classmethod
    def on_cursor(cls, backend: Backend, compiler: Compiler, cursor: Any) -> Session:
        """Make a session that runs every statement on one DB-API cursor."""

        def execute(sql: str, arguments: Any) -> Any:
            cursor.execute(sql, arguments)
            return cursor

        return cls(backend, compiler, execute, cursor.executemany)

    def run(self, statement: ClauseElement, /, **given: Any) -> int:
        """Run a statement, and return the number of rows that it changed."""
        count: int = self.cursor(statement, **given).rowcount
        return count

    def post(self, statement: ClauseElement, /, **given: Any) -> None:
        """Send a statement inside a transaction, perhaps without waiting for its result.

        If it fails, the next statement that does wait raises the error.
        """
        compiled = self._compiler.compile(statement)
        self.writes += compiled.is_write
        self.timed_call(self._post or self._execute, compiled.sql, compiled.arguments(given))

    def rows_after_next(self, statement: ClauseElement, /, **given: Any) -> Callable[[], list[Row]]:
        """Send a query right behind the next statement that waits, in the same round trip.

        It returns how to get the rows. If the session is not pipelined, that runs the query.
        """
        if self._follow is None:
            return lambda: self.rows(statement, **given)
        compiled = self._compiler.compile(statement)
        wait = self._follow(compiled.sql, compiled.arguments(given))
        return lambda: list(self.timed_call(wait).fetchall())

    def run_many(self, statement: ClauseElement, rows: Iterable[Mapping[str, Any]]) -> None:
        compiled = self._compiler.compile(statement)
        if arguments := [compiled.arguments(row) for row in rows]:
            self.writes += compiled.is_write
            self.timed_call(self._execute_many, compiled.sql, arguments)

    def rows(self, statement: ClauseElement, /, **given: Any) -> list[Row]:
        rows: list[Row] = self.cursor(statement, **given).fetchall()
        return rows

    def row(self, statement: ClauseElement, /, **given: Any) -> Row | None:
        return next(iter(self.rows(statement, **given)), None)

    def value(self, statement: ClauseElement, /, **given: Any) -> Any:
        """Return the first column of the first row, or None."""
        return (self.row(statement, **given) or (None,))[0]

    def values(self, statement: ClauseElement, /, **given: Any) -> list[Any]:
        """Return the first column of every row."""
        return [row[0] for row in self.rows(statement, **given)]

    def mappings(self, statement: Any, /, **given: Any) -> list[dict[str, Any]]:
        # SQLAlchemy's names are a subclass of str, which cannot be sent to a worker.
        names = list(map(str, statement.exported_columns.keys()))
        return [dict(zip(names, row, strict=True)) for row in self.rows(statement, **given)]

    def script(self, sql: str) -> Any:
        """Run plain SQL that has no parameters."""
        return self.timed_call(self._execute, sql, ())

    def post_scripts(self, scripts: list[str]) -> None:
        """Send several pieces of plain SQL, in one round trip at most."""
        if self._post is None:
            self.script("; ".join(scripts))
        else:
            for sql in scripts:
                self.timed_call(self._post, sql, ())

    def now(self) -> float:
        """Read the database's clock, in seconds since 1970."""
        return float(self.value(_CLOCK))

    def cursor(self, statement: ClauseElement, /, **given: Any) -> Any:
        compiled = self._compiler.compile(statement)
        cursor = self.timed_call(self._execute, compiled.sql, compiled.arguments(given))
        # A driver may not know the count of a statement that returns rows until they are read.
        if compiled.is_write and (cursor.rowcount or compiled.returns_rows):
            self.writes += 1
        return cursor

    def timed_call(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Call the driver, with `busy_since` set for as long as that takes."""
        self.busy_since = time.monotonic()
        try:
            return call(*arguments)
        except MemoryError:
            # A database that runs in this process holds copies of a whole row to change it.
            raise Refused("the database: a row is too large for this process's memory") from None
        except (UnicodeEncodeError, OverflowError) as error:
            raise Refused(f"the database's driver: {error}") from None
        finally:
            self.busy_since = None
