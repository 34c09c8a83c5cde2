"""Writes a client's new tasks and messages."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from queued.client.notifier import ClientNotifier
from queued.domain.message import Message
from queued.domain.new_task import NewTask, new_task
from queued.domain.trace_headers import TraceHeaders, with_headers
from queued.errors import InvalidInput, SerializationFailure
from queued.payloads.values import dump_json
from queued.store import outbox, schema, signals
from queued.store.database import Database
from queued.store.external import caller_transaction
from queued.store.session import Session
from queued.store.spool import Spool
from queued.store.tasks import adding, debouncing

T = TypeVar("T")


class Producer:
    """Stores tasks and messages, in its own transaction or the caller's, and wakes processors."""

    # With tracing on, it returns the caller's trace context.
    _current_trace: Callable[[], TraceHeaders] | None = None

    def __init__(self, database: Database, *, auto_migrate: bool) -> None:
        self.database = database
        self.has_tables = False
        self.notifier = ClientNotifier(database)
        self._auto_migrate = auto_migrate

    def start_tracing(self) -> None:
        """Store the caller's trace context with each task and message from here on."""
        from queued.tracing import current_headers

        self._current_trace = current_headers

    def _traced(self, tasks: Iterable[NewTask]) -> Iterable[NewTask]:
        headers = self._current_trace and self._current_trace()
        return (with_headers(task, headers) for task in tasks) if headers else tasks

    def ready(self) -> Database:
        """Return the database, once its tables are current. The first use sees to that."""
        if not self.has_tables:
            schema.ensure_tables(self.database, migrate=self._auto_migrate)
            self.has_tables = True
        return self.database

    def processor_database(self) -> Database:
        """Return the database for a `Processor` in this process."""
        return self.ready()

    def close(self) -> None:
        self.notifier.close()
        self.database.close()

    def write(self, work: Callable[[Session], T]) -> T:
        """Commit `work`, and wake the processors."""

        def notifying(session: Session) -> T:
            self.database.notify(session)
            return work(session)

        result = self.ready().write(notifying)
        self.notifier.committed()
        return result

    def add(self, task: NewTask, connection: Any) -> int:
        if self._current_trace:
            task = with_headers(task, self._current_trace())
        if "debounce" in task:
            return self._add_debounced(task, connection)
        if connection is not None:
            with self.borrow(connection, writes_once="unique_key" not in task) as session:
                return adding.add(session, task, self.database.notifier.channel)
        database = self.ready()
        # A lone statement commits by itself, but only `begin` waits well for a file's write lock.
        row_locks = database.backend.capabilities.row_locks
        scope = database.session if row_locks else database.transaction
        try:
            with self.notifier.adding_one() as channel, scope() as session:
                return adding.add(session, task, channel)
        except SerializationFailure:
            # A lone statement runs at the database's default level, which may be a strict one.
            return self.write(lambda session: adding.add(session, task))

    def _add_debounced(self, task: NewTask, connection: Any) -> int:
        if connection is None:
            database = self.ready()
            row_locks = database.backend.capabilities.row_locks
            scope = database.session if row_locks else database.transaction
            task_id = None
            with contextlib.suppress(SerializationFailure), scope() as session:
                task_id = debouncing.postpone_waiting(session, task)
            if task_id:
                return task_id
        return self.write_on(connection, lambda session: adding.add(session, task))

    def add_many(self, given: Iterable[Mapping[str, Any]], connection: Any) -> list[int]:
        # All checked first: nothing is half stored in a caller's transaction, and no lock is held
        # while the caller's generator runs.
        tasks: list[NewTask] = []
        for each in _several(given):
            try:
                tasks.append(new_task(each))
            except InvalidInput as error:
                raise InvalidInput(f"the task at index {len(tasks)}: {error}") from None
        tasks = list(self._traced(tasks))

        def insert(session: Session) -> list[int]:
            session.backend.check_sizes(tasks)
            adding.lock_unique_keys(session, tasks)
            return adding.add_all(session, tasks)

        return self.write_on(connection, insert) if tasks else []

    def add_stream(self, given: Iterable[Mapping[str, Any]]) -> int:
        self.ready()
        # Through a file, so that a slow source holds no lock and a deadlock can be retried.
        with Spool[list[NewTask]]() as spool:
            count = 0
            for chunk in adding.chunks(self._traced(map(new_task, _several(given)))):
                spool.append(chunk)
                count += len(chunk)

            def insert(session: Session) -> None:
                for chunk in spool:
                    adding.add_all(session, chunk)

            self.write(insert)
        return count

    def publish(self, message: Message, connection: Any) -> None:
        headers = self._current_trace and self._current_trace()
        row = (*message, dump_json(headers, "the headers")) if headers else message
        self.write_on(connection, lambda session: outbox.add(session, [row]))

    def signal(self, name: str, value: str, connection: Any) -> bool:
        def insert(session: Session, channel: str | None = None) -> bool:
            return signals.add(session, name, value, channel)

        if connection is None and self.database.notifier.channel:
            # As in `add`, one statement stores it, wakes the processors, and commits.
            with (
                contextlib.suppress(SerializationFailure),
                self.notifier.adding_one() as channel,
                self.ready().session() as session,
            ):
                return insert(session, channel)
        return self.write_on(connection, insert)

    def write_on(self, connection: Any, work: Callable[[Session], T]) -> T:
        """Do `work` in the caller's transaction, or commit it if there is none."""
        if connection is None:
            return self.write(work)
        with self.borrow(connection) as session:
            self.database.notify(session)
            return work(session)

    @contextlib.contextmanager
    def borrow(self, connection: Any, *, writes_once: bool = False) -> Iterator[Session]:
        """Make a session in the caller's transaction, with the tables in place.

        `writes_once` says that the block needs no savepoint to be all or nothing.
        """
        if self.database.backend.capabilities.row_locks:
            self.ready()
        with caller_transaction.session(self.database, connection) as session:
            if not self.has_tables:
                # SQLite has one writer, and that is the caller. Its rollback would undo this too.
                schema.ensure_tables_within(self.database, session, migrate=self._auto_migrate)
            with (
                contextlib.nullcontext()
                if writes_once
                else caller_transaction.all_or_nothing(session)
            ):
                yield session


def _several(given: Iterable[Mapping[str, Any]]) -> Iterable[Mapping[str, Any]]:
    if isinstance(given, Mapping | str) or not isinstance(given, Iterable):
        raise InvalidInput('give several tasks, as in [{"model": "shop.label", "payload": {...}}]')
    return given
