"""What each database's own file provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import URL, ColumnElement, Update, bindparam

from queued.model.errors import DatabaseError
from queued.model.execution import TaskRow
from queued.model.new_task import NewTask
from queued.store.backends.notifier import Notifier
from queued.store.session import Compiler, Session
from queued.store.tables import q


class TransactionOptions(NamedTuple):
    """How a transaction waits, and how long others must wait for it."""

    lock_wait: float = 120.0
    # PostgreSQL: the server ends a transaction that has been silent for this long.
    max_idle: float | None = None
    # PostgreSQL: names the transaction's owner, so that a successor can end it.
    token: str | None = None


class Capabilities(NamedTuple):
    """Says what a database can do, where shared code must take another path without it."""

    # Writers run side by side and lock single rows. Otherwise one writer locks the whole database.
    row_locks: bool


class Backend(ABC):
    capabilities: Capabilities
    driver_error: type[Exception]

    def __init__(self, url: URL, schema: str | None) -> None:
        self.url = url
        self.schema = schema

    @abstractmethod
    def connect(self) -> Any:
        """A new driver connection."""

    @abstractmethod
    def prepare(self, connection: Any) -> None:
        """Make a new connection ours: in autocommit, durable."""

    def file_identity(self) -> object:
        """Changes if the database is a file, and that is deleted or replaced."""
        return None

    @abstractmethod
    def own_session(self, compiler: Compiler, connection: Any) -> Session:
        """The quickest session there is, on a prepared connection that nothing else will use."""

    @abstractmethod
    def is_stale(self, connection: Any) -> bool:
        """Whether an idle connection has been closed from the other end."""

    @abstractmethod
    def cut(self, connection: Any) -> None:
        """From another thread, make a statement that hangs fail."""

    @abstractmethod
    def begin(
        self, session: Session, patience: TransactionOptions, *, planned: bool = True
    ) -> None:
        """Begin to write. `planned` is false where users' own statements will follow."""

    @abstractmethod
    def end_idle(self, session: Session) -> None:
        """End a transaction that changed nothing that matters."""

    @abstractmethod
    def translate(self, error: Exception, where: str) -> DatabaseError: ...

    @abstractmethod
    def has_table(self, session: Session, name: str) -> bool: ...

    @abstractmethod
    def lock_schema(self, session: Session) -> None:
        """Exclude other migrations until the transaction ends."""

    @abstractmethod
    def insert_tasks(
        self, session: Session, columns: tuple[str, ...], tasks: Sequence[NewTask]
    ) -> list[int]:
        """Insert tasks that have no unique_key, and return their ids in order."""

    @abstractmethod
    def read_ready(
        self, session: Session, categories: Sequence[str], depth: int, *, lock: bool
    ) -> list[TaskRow]:
        """The first rows in each category's line, category by category."""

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
        session.run_many(_update_one(statement, column), rows)

    def notifier(self, *, notify: bool) -> Notifier:
        """Make the notifier. `notify` is the setting that turns the server's notifications off."""
        return Notifier()

    @abstractmethod
    def end_transactions(self, session: Session, tokens: Sequence[str]) -> None:
        """End what the processors with these tokens have left open."""

    @abstractmethod
    def version(self, session: Session) -> str: ...

    @abstractmethod
    def old_transactions(self, session: Session, seconds: float) -> list[tuple[int, float]]:
        """The process id and age of those that keep vacuum from its work."""


@cache
def _update_one(statement: Update, column: ColumnElement[Any]) -> Update:
    own = bindparam("own", type_=column.type)
    return statement.where(q.id == bindparam("task")).values({column: own})
