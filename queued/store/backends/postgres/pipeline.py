"""Sends a processor's statements to PostgreSQL through libpq's pipeline.

A statement whose result nobody needs is sent without waiting for it. That saves a round trip, and
the server works on it while we do something else.

Every statement is followed by a sync. Only a sync starts the server's idle timer, which ends the
transaction of a frozen processor whose successor has no right to end it.
"""

import re
import select
from collections.abc import Callable
from typing import Any, NamedTuple

import psycopg
from psycopg import abc, pq
from psycopg.adapt import Transformer

_PLACEHOLDER = re.compile(r"%\((\w+)\)s|%%")
_SYNC, _FAILED = pq.ExecStatus.PIPELINE_SYNC, pq.ExecStatus.FATAL_ERROR
# A processor's usual statements are far fewer, but each mix of a child's options makes another.
MAX_STATEMENTS = 256


class _Statement(NamedTuple):
    """Holds a statement as libpq takes it, with the loader that decodes its rows."""

    sql: bytes
    parameters: list[str]
    # Behind a pooler it has none, and is parsed each time.
    name: bytes | None
    loader: abc.Transformer


class Result(NamedTuple):
    """Gives a libpq result's rows and row count, as a cursor would."""

    stored: Any
    loader: abc.Transformer

    @property
    def rowcount(self) -> int:
        return int(self.stored.command_tuples or 0)

    def fetchall(self) -> list[tuple[Any, ...]]:
        self.loader.set_pgresult(self.stored)
        rows = self.loader.load_rows(0, self.stored.ntuples, tuple)
        self.loader.set_pgresult(None, set_loaders=False)
        return rows


class Pipeline:
    """Sends statements on a connection that only it may use. After an error, close that."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._libpq = connection.pgconn
        self._statements: dict[str, _Statement] = {}
        # Syncs are numbered, and a statement goes by the number of the sync that follows it.
        self._syncs_sent = self._syncs_read = 0
        # The results that someone will ask for, each to be put in its list once it is read.
        self._wanted: dict[int, list[Any]] = {}
        self._followers: list[Callable[[], None]] = []
        self._readable, self._either = select.poll(), select.poll()
        self._readable.register(self._libpq.socket, select.POLLIN)
        self._either.register(self._libpq.socket, select.POLLIN | select.POLLOUT)
        self._libpq.enter_pipeline_mode()

    def post(self, sql: str, arguments: Any) -> None:
        """Send a statement without waiting for it. If it fails, the next `execute` raises."""
        self._queue(sql, arguments)
        self._flush()

    def execute(self, sql: str, arguments: Any) -> Result:
        wait = self._send(sql, arguments)
        while self._followers:
            self._followers.pop(0)()
        result = wait()
        self._limit_statements()
        return result

    def follow(self, sql: str, arguments: Any) -> Callable[[], Result]:
        """Send a statement right behind the next `execute`. Return how to wait for its result."""
        waits: list[Callable[[], Result]] = []
        self._followers.append(lambda: waits.append(self._send(sql, arguments)))
        return lambda: waits[0]()

    def execute_many(self, sql: str, each: list[Any]) -> None:
        for arguments in each:
            self._queue(sql, arguments)
        self._read_up_to(self._syncs_sent)
        self._limit_statements()

    def _send(self, sql: str, arguments: Any) -> Callable[[], Result]:
        loader = self._queue(sql, arguments).loader
        number = self._syncs_sent
        results: list[Any] = []
        self._wanted[number] = results

        def wait() -> Result:
            self._read_up_to(number)
            return Result(results[-1], loader)

        return wait

    def _queue(self, sql: str, arguments: Any) -> _Statement:
        statement = self._statements.get(sql) or self._prepare(sql)
        values = [_as_text(arguments[name]) for name in statement.parameters]
        if statement.name:
            self._libpq.send_query_prepared(statement.name, values)
        else:
            self._libpq.send_query_params(statement.sql, values)
        self._sync()
        return statement

    def _sync(self) -> None:
        self._libpq.pipeline_sync()
        self._syncs_sent += 1

    def _limit_statements(self) -> None:
        """Forget all statements, here and on the server, once there are too many."""
        if len(self._statements) > MAX_STATEMENTS:
            self._statements.clear()
            if self._connection.prepare_threshold is not None:
                self._libpq.send_query_params(b"DEALLOCATE ALL", [])
                self._sync()
                self._read_up_to(self._syncs_sent)

    def _prepare(self, sql: str) -> _Statement:
        numbers: dict[str, int] = {}

        def numbered(match: re.Match[str]) -> str:
            return f"${numbers.setdefault(match[1], len(numbers) + 1)}" if match[1] else "%"

        text, name = _PLACEHOLDER.sub(numbered, sql).encode(), None
        if self._connection.prepare_threshold is not None:
            name = f"queued_{len(self._statements)}".encode()
            self._libpq.send_prepare(name, text)
        self._statements[sql] = _Statement(text, [*numbers], name, Transformer(self._connection))
        return self._statements[sql]

    def _flush(self) -> None:
        while self._libpq.flush():
            self._either.poll()
            self._libpq.consume_input()

    def _read_up_to(self, sync: int) -> None:
        libpq = self._libpq
        self._flush()
        while self._syncs_read < sync:
            while libpq.is_busy():
                self._readable.poll()
                libpq.consume_input()
            if (result := libpq.get_result()) is None:
                if libpq.status == pq.ConnStatus.BAD:
                    raise psycopg.OperationalError("the connection was lost")
            elif result.status == _FAILED:
                raise psycopg.errors.error_from_result(result)
            elif result.status == _SYNC:
                self._syncs_read += 1
                self._wanted.pop(self._syncs_read, None)
            elif self._syncs_read + 1 in self._wanted:
                self._wanted[self._syncs_read + 1].append(result)


def _as_text(value: object) -> bytes | None:
    """Spell a parameter, which is only ever text, a number or a truth value."""
    return None if value is None else str(value).encode()
