"""What each database's own file provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from threading import Event
from typing import Any, NamedTuple

from sqlalchemy import URL

from queued.model.errors import DatabaseError
from queued.model.execution import TaskRow
from queued.model.new_task import NewTask
from queued.store.session import Compiler, Session


class TransactionOptions(NamedTuple):
    """How a transaction waits, and how long others must wait for it."""

    lock_wait: float = 120.0
    # PostgreSQL: the server ends a transaction that has been silent for this long.
    max_idle: float | None = None
    # PostgreSQL: names the transaction's owner, so that a successor can end it.
    token: str | None = None


class ListenUnsupported(DatabaseError):
    """The connection leads to a pooler, where listening is of no use."""


class Backend(ABC):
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

    @abstractmethod
    def store_results(self, session: Session, results: dict[int, str], **given: Any) -> None: ...

    @abstractmethod
    def watch(self, wake: Callable[[str], None], stop: Event, direct_url: URL | None) -> None:
        """Call `wake` with the sender's name whenever there may be new work, until `stop`."""

    @abstractmethod
    def notify(self, session: Session, sender: str = "") -> None:
        """Wake the processors when this transaction commits."""

    def committed(self) -> None:  # noqa: B027
        """Called after a client's commit, for a database that has no notifications of its own."""

    @abstractmethod
    def end_transactions(self, session: Session, tokens: Sequence[str]) -> None:
        """End what the processors with these tokens have left open."""

    @abstractmethod
    def version(self, session: Session) -> str: ...

    @abstractmethod
    def old_transactions(self, session: Session, seconds: float) -> list[tuple[int, float]]:
        """The process id and age of those that keep vacuum from its work."""
