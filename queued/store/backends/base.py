"""Defines the operations that the store asks of a database.

An operation with a body suits most databases. A backend overrides it to be quicker, or if it lacks
RETURNING. `tests/features/store/test_backend_contract.py` states what each one must do.
"""

import os
import re
import select
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Literal, NamedTuple

from sqlalchemy import URL, ColumnElement, Engine, Insert, Select, Table, Update, make_url

from queued.domain.execution import TaskRow
from queued.domain.new_task import NewTask
from queued.errors import Conflict, DatabaseError, Refused
from queued.store.backends import portable
from queued.store.backends.notifier import Notifier
from queued.store.backends.portable import Columns, Upsert, skip_scan
from queued.store.expressions import json_list
from queued.store.horizons import NO_HORIZONS, ReadyHorizons
from queued.store.session import Compiler, Row, Session, as_named
from queued.store.statements import LOCK_READY_ROWS, READY_ROWS, insert_task

OpenSession = Callable[[], AbstractContextManager[Session]]
TASK_DISCARDED = "the database: a trigger on queue discarded the new task"
ROWS_CHANGED = "a task changed while it was being claimed"

TransactionState = Literal["idle", "open", "aborted"]


class Capabilities(NamedTuple):
    """Says what a database is like, where shared code must take another path because of it."""

    # Writers run side by side and lock single rows. Otherwise one writer locks the whole database.
    row_locks: bool
    # The database is the local file `url.database`, which connecting creates.
    is_file: bool
    # A failed statement keeps its whole transaction from committing.
    aborts_on_error: bool = False


class TransactionOptions(NamedTuple):
    """Says how a transaction waits, and how long others must wait for it. Times are in seconds."""

    lock_wait: float = 120.0
    # A server ends the transaction once it has been silent for this long.
    max_idle: float | None = None
    # Names the transaction's owner, so that a successor can end it with `end_transactions`.
    token: str | None = None
    # If false, a power cut may undo this commit, and later ones on the same connection.
    durable: bool = True
    # Statements that are not ours will follow, so the planner and the lock wait are left alone.
    shared: bool = False
    # A server ends any statement or silence that is longer, unless it has a limit of its own.
    timeout: float | None = None
    # In SQL's words, or None for the database's default. Only a service's transaction has another.
    isolation_level: str | None = "read committed"


class NamePage(NamedTuple):
    """Asks for the first `most` categories from `low` up to `high`."""

    low: str
    high: str
    most: int
    # Tasks with a higher id are ignored.
    newest: int = 2**63 - 1
    # Whether to add the model of each one's first task.
    with_models: bool = False


class Backend(ABC):
    """Gives the store everything that depends on the kind of database."""

    capabilities: Capabilities
    driver_error: type[Exception]
    # The placeholders to compile to, if not SQLAlchemy's choice for the driver.
    paramstyle: Any = None
    # Matches text, quoted names and comments. A group holds any SQL in them that runs all the same.
    quoted = re.compile(r"""'[^']*'|"[^"]*"|/\*.*?\*/|--[^\n]*""", re.DOTALL)

    def __init__(self, url: URL, schema: str | None) -> None:
        self.url = url
        self.schema = schema

    # Connections

    @staticmethod
    def read_url(text: str) -> URL:
        """Read the text of a URL as this database's users write it."""
        return make_url(text)

    @abstractmethod
    def connect(self) -> Any:
        """Open a driver connection."""

    def connect_like(self, engine: Engine) -> Any:
        """Open a driver connection like those of an application's Engine on another driver."""
        return self.connect()

    @abstractmethod
    def prepare(self, connection: Any) -> None:
        """Set a new connection up, so that each statement commits by itself, and durably."""

    def session(self, compiler: Compiler, connection: Any) -> Session:
        """Make a session on one of our own connections."""
        return Session.on_cursor(self, compiler, connection.cursor())

    def dedicated_session(self, compiler: Compiler, connection: Any) -> Session:
        """Make the quickest session there is, on a connection that nothing else will use."""
        return self.session(compiler, connection)

    def socket_of(self, connection: Any) -> int | None:
        """Return the number of a connection's socket, if it has one. Raise if it is closed."""
        return None

    def is_stale(self, connection: Any) -> bool:
        """Tell whether an idle connection has been closed from the other end."""
        poll = select.poll()
        try:
            if (number := self.socket_of(connection)) is not None:
                poll.register(number, select.POLLIN)
        except (OSError, self.driver_error):
            return True
        return bool(poll.poll(0))

    def abort(self, connection: Any) -> None:
        """Make a statement that waits for a silent server fail. Another thread calls this."""
        with suppress(OSError, self.driver_error):
            if (number := self.socket_of(connection)) is not None:
                with socket.socket(fileno=os.dup(number)) as duplicate:
                    duplicate.shutdown(socket.SHUT_RDWR)

    def file_identity(self) -> object:
        """Return a value that changes if the database's file is deleted or replaced."""
        return None

    def notifier(self, *, notify: bool) -> Notifier:
        """Make the notifier. `notify` is the setting that turns a server's notifications off."""
        return Notifier()

    @abstractmethod
    def translate(self, error: Exception, where: str) -> DatabaseError:
        """Turn a driver's error into ours.

        It is a `Conflict` if another transaction was in the way, and `Refused` if the same
        statement would fail again. An outage is a plain `DatabaseError`.
        """

    # Transactions

    @abstractmethod
    def begin(self, session: Session, options: TransactionOptions) -> None:
        """Begin a transaction that may write, in which each statement sees the latest commits."""

    def begin_shared(self, session: Session, options: TransactionOptions) -> bool:
        """Begin a transaction that a service will use, and tell whether it `reads_snapshot`."""
        self.begin(session, options)
        return self.reads_snapshot(session)

    def reads_snapshot(self, session: Session) -> bool:
        """Tell whether a shared transaction misses what others have committed since it began."""
        return False

    def end_idle(self, session: Session) -> None:
        """End a transaction whose writes do not matter, without waiting for the disk."""
        # On SQLite, a commit would also wake the processor that made it.
        session.script("ROLLBACK")

    def check_deferred(self, session: Session) -> None:  # noqa: B027
        """Raise now what the constraints that wait for the commit would raise then."""

    def enforce_foreign_keys(self, session: Session, enabled: bool) -> None:  # noqa: B027
        """Turn foreign keys on or off, where a connection must ask for them."""

    def end_transactions(self, session: Session, tokens: Sequence[str]) -> None:  # noqa: B027
        """End the transactions with these tokens, which a server keeps after their owner died."""

    def lock_name(self, session: Session, name: str) -> None:
        """Make other transactions that lock this name wait until this one ends."""
        self.upsert(session, portable.LOCK_NAME, lock=f"lock:{name}")

    def inserting_once(self, session: Session, name: str) -> AbstractContextManager[None]:
        """Surround an insert of a named row that other transactions may be inserting too.

        Then it does not fail if it has to wait for one of them, and that one rolls back.
        """
        return nullcontext()

    # Leases, where one writer can keep all processors from renewing them

    def extend_lease(self, processor_id: int, seconds: float) -> bool:
        """Make a lease last so long from now, without a write. False if that cannot be done."""
        return False

    def lease_extended_until(self, processor_id: int) -> float:
        """Return the end of a lease's latest extension, on the database's clock, or 0."""
        return 0

    def forget_lease_extension(self, processor_id: int) -> None:  # noqa: B027
        """Drop what `extend_lease` has kept for a processor that is being removed."""

    # Transactions that are shared with an application or a service

    @abstractmethod
    def caller_cursor(self, connection: Any) -> Any:
        """Open a cursor with plain rows and placeholders on an application's own connection."""

    def caller_session(self, session: Session, outside: OpenSession) -> Session:
        """Adapt a plain session on an application's connection. `outside` opens one of our own."""
        return session

    def prepare_borrowed(self, session: Session, connection: Any) -> None:  # noqa: B027
        """Make an application's connection fit for all our statements, without harm to its own."""

    def adopt_transaction(self, session: Session, options: TransactionOptions) -> None:  # noqa: B027
        """Apply a service's options to the transaction that an application has just begun."""

    def other_database(self, session: Session) -> str | None:
        """Name the database that an application's session is on, if that is surely not ours."""
        return None

    @abstractmethod
    def join_transaction(self, session: Session, connection: Any) -> tuple[bool, bool]:
        """Make sure that the statements that follow on an application's connection are atomic.

        Returns whether it began a transaction, and whether the application would not commit that.
        """

    @abstractmethod
    def transaction_state(self, connection: Any) -> TransactionState:
        """Tell whether one of our connections is in a transaction, and whether that can commit."""

    def commits(self, statement: str) -> bool:
        """Tell whether a statement, without its `quoted` parts, commits though it is no COMMIT."""
        return False

    def end_sharing(self, session: Session) -> None:  # noqa: B027
        """Prepare a shared transaction for our own statements, once the service has returned."""

    # Reading and writing

    def ready_categories(
        self, session: Session, page: NamePage, horizons: ReadyHorizons = NO_HORIZONS
    ) -> list[tuple[str, str | None]]:
        """List the names that have a ready task. It may add those that have an older horizon."""
        return session.rows(skip_scan(page.with_models), **page._asdict())

    def oldest_writers(
        self, session: Session, categories: Sequence[str], horizons: ReadyHorizons, before: int
    ) -> dict[str, int]:
        """Give a horizon to each of the categories that has a ready task from before a writer."""
        return {}

    def read_ready(
        self,
        session: Session,
        categories: Sequence[str],
        depth: int,
        horizons: ReadyHorizons = NO_HORIZONS,
    ) -> list[TaskRow]:
        """Read the first `depth` ready tasks of each category, in the order in which they run.

        It may pass the rows whose writer is older than their category's horizon.
        """
        found = (session.rows(READY_ROWS, category=name, depth=depth) for name in categories)
        return as_named(TaskRow, (row for rows in found for row in rows))

    def read_ready_soon(
        self, session: Session, categories: Sequence[str], depth: int, horizons: ReadyHorizons
    ) -> Callable[[], list[TaskRow]]:
        """Have `read_ready` follow the next statement, perhaps in the same round trip.

        It returns how to get the rows, which is to be called after that statement.
        """
        return lambda: self.read_ready(session, categories, depth)

    def lock_ready(
        self, session: Session, category: str, count: int, passed: Iterable[int], horizon: int = 0
    ) -> list[TaskRow]:
        """Lock and read a category's first ready tasks that no other transaction has locked.

        It passes those that run at the place of one of the tasks in `passed`.
        """
        given = {
            "category": category,
            "depth": count,
            "passed": json_list(passed),
            "horizon": horizon,
        }
        return as_named(TaskRow, session.rows(LOCK_READY_ROWS, **given))

    def post_update(self, session: Session, statement: Update, rows: int, /, **given: Any) -> None:
        """Run an UPDATE that must change so many rows, perhaps without waiting for it.

        If it changes another number, this or a later statement of the transaction raises Conflict.
        """
        if session.run(statement, **given) != rows:
            raise Conflict(ROWS_CHANGED)

    def repair_categories(self, session: Session, names: Sequence[str]) -> bool:
        """Rewrite stored names that cannot be sent back as parameters. True if there were any."""
        return False

    def insert_row(
        self, session: Session, statement: Insert, channel: str | None, /, **parameters: Any
    ) -> int | None:
        """Insert one row and return its id, or None if a trigger discarded it.

        It also notifies `channel`, if given, which comes from this backend's notifier.
        """
        cursor = session.cursor(statement, **parameters)
        return cursor.lastrowid if cursor.rowcount else None

    def add_task(self, session: Session, task: NewTask, channel: str | None) -> int:
        """Insert a task, and return its id or that of the task that holds its unique_key."""
        statement = insert_task(tuple(task))
        while True:
            task_id = self.insert_row(session, statement, channel, **task)
            if not task_id and "unique_key" not in task:
                raise Refused(TASK_DISCARDED)
            # The holder can be deleted between the two statements; then the key is free.
            task_id = task_id or session.value(
                portable.KEY_HOLDER, key=task["unique_key"], model=task["model"]
            )
            if task_id:
                return task_id

    def add_debounced(self, session: Session, task: NewTask) -> int:
        """Insert a debounced task, which neither takes nor respects its unique_key."""
        if task_id := self.insert_row(session, insert_task(tuple(task)), None, **task):
            return task_id
        raise Refused(TASK_DISCARDED)

    def lock_free_keys(self, session: Session, keys: Sequence[tuple[str, str]]) -> None:  # noqa: B027
        """Lock those of the unique keys that are free, in the order given. Each has its model."""

    def lock_task_if_free(
        self, session: Session, chosen: Select[Any], query: Select[Any], /, **parameters: Any
    ) -> int | None:
        """Lock the task whose id `chosen` gives, if `query` selects it by the parameter `task`.

        It returns that id, or None where the lock would mean a wait or a serialization failure.
        """
        if session.is_callers and self.reads_snapshot(session):
            return None
        task_id = session.value(chosen, **parameters)
        locked = task_id and session.value(portable.lock_if_free(query), task=task_id, **parameters)
        return locked or None

    def check_sizes(self, tasks: Iterable[NewTask]) -> None:  # noqa: B027
        """Raise `Refused` if a task is too large for this server, before any of them is stored."""

    def check_unique_keys(self, session: Session) -> Mapping[int, int | None]:
        """Check some tasks of plain INSERTs, where no trigger has discarded the duplicates.

        It returns their ids, each with the holder of its unique_key if it is a duplicate.
        """
        return {}

    @abstractmethod
    def insert_tasks(
        self, session: Session, columns: tuple[str, ...], tasks: Sequence[NewTask]
    ) -> list[int]:
        """Insert tasks in order. Returns their ids, which are right if none has a unique_key."""

    @staticmethod
    @abstractmethod
    def insert_if_absent(table: Table) -> Insert:
        """Start an INSERT that skips a row whose key is taken, and does not count that row."""

    def upsert(self, session: Session, upsert: Upsert, /, **parameters: Any) -> bool:
        """Insert the row, or else run its UPDATE. Returns whether either one wrote."""
        insert = portable.insert_row_if_absent(self.insert_if_absent, upsert)
        # The row usually exists. The second UPDATE is for one that a rival has just inserted.
        attempts = (upsert.otherwise, insert, upsert.otherwise)
        return any(session.run(each, **parameters) for each in attempts if each is not None)

    @abstractmethod
    def upsert_rows(
        self, session: Session, columns: Columns, rows: Sequence[Row], *, overwrite: bool
    ) -> None:
        """Insert rows in the order given. `columns` are text or numbers, and the first is the key.

        A row that exists gets the new values if `overwrite` is set, and is otherwise only locked.
        """

    def insert_rows(self, session: Session, columns: Columns, rows: Sequence[Row]) -> None:
        """Insert rows of text and numbers, but for those whose key is taken."""
        names = [str(column.name) for column in columns]
        statement = portable.insert_columns_if_absent(self.insert_if_absent, columns)
        session.run_many(statement, (dict(zip(names, row, strict=True)) for row in rows))

    def update_each(
        self,
        session: Session,
        statement: Update,
        column: ColumnElement[Any],
        values_by_id: Mapping[int, Any],
        /,
        **parameters: Any,
    ) -> None:
        """Run an UPDATE of `queue` on these tasks, and set `column` of each to its own value.

        The statement has no condition on the id. It is cached, so define it once, in a module.
        """
        rows = ({"task": id_, "own": value, **parameters} for id_, value in values_by_id.items())
        session.run_many(portable.update_one(statement, column), rows)

    def update_selected(
        self, session: Session, statement: Update, chosen: Select[Any], /, **parameters: Any
    ) -> int:
        """Run an UPDATE of `queue` on the ids that a query of `queue` selects, and count them.

        The query must lock its rows, or the caller must have. Define both once, in a module.
        """
        return session.run(portable.update_selected(statement, chosen), **parameters)

    def update_one_task(
        self, session: Session, statement: Update, chosen: Select[Any], /, **parameters: Any
    ) -> int | None:
        """Run an UPDATE of `queue` on the task that a query selects, if any, and return its id.

        Where that takes more than one statement, it does nothing. Define both once, in a module.
        """
        task_id: int | None = session.value(portable.update_chosen(statement, chosen), **parameters)
        return task_id

    def update_own_row(
        self, session: Session, statement: Update, columns: Columns, /, **parameters: Any
    ) -> Row | None:
        """Run an UPDATE of a row that only this session changes, and return its `columns`.

        It must not change those columns. The result is None if the row has been deleted.
        """
        return session.row(portable.returning(statement, columns), **parameters)

    def take_lanes(
        self, session: Session, categories: Sequence[str], seat: int, holder: int
    ) -> list[str]:
        """Insert these lanes in the order given, as bookkeeping. Returns those that were free."""
        statement = portable.take_lanes(self.insert_if_absent)
        return session.values(
            statement, categories=json_list(categories), seat=seat, processor=holder
        )

    # The schema, and `queue doctor`

    @abstractmethod
    def has_table(self, session: Session, name: str) -> bool: ...

    @abstractmethod
    def lock_schema(self, session: Session) -> None:
        """Exclude other migrations until the transaction ends."""

    @abstractmethod
    def version(self, session: Session) -> str:
        """Name the database's product and its version."""

    def known_bugs(self) -> list[str]:
        """Describe the bugs of this version that can harm a queue, each with its remedy."""
        return []

    def old_transactions(self, session: Session, seconds: float) -> list[tuple[str, float]] | None:
        """List the transactions that hold up vacuum: the SQL that ends each one, and its age.

        Returns None if this user may not see them.
        """
        return []
