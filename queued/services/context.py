"""Holds the state of one start of a task, which the public `Task` and the executors share."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from mmap import mmap
from threading import RLock, get_ident
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from queued.domain.batch import TaskUpdate
from queued.domain.execution import TaskRow
from queued.domain.new_task import NewTask, new_task
from queued.domain.requests import Request
from queued.domain.task_log import Logged
from queued.domain.trace_headers import with_headers
from queued.errors import CheckpointError, Fail, InvalidInput, QueuedError
from queued.payloads.values import MAX_TREE_DEPTH

if TYPE_CHECKING:
    import asyncio

    from sqlalchemy import Connection


# The `Task` that the calling code belongs to, or None.
running: ContextVar[Any] = ContextVar("queued.task", default=None)
# How an async task calls a sync function, if its framework cares which thread does that.
sync_caller: ContextVar[Callable[[Callable[[], Any]], Awaitable[Any]] | None] = ContextVar(
    "queued.sync_caller", default=None
)


# Each claim of a chunk: its tasks, their ancestors' meta_data, and its `goes_on_after`.
Members = Sequence[tuple[list[TaskRow], list[str], tuple[int, ...]]]


class Channel(Protocol):
    """Connects a running task to the database and the log."""

    keeps_logs: bool

    def ask(self, request: Request) -> Any:
        """Wait for the `Answer` to a request, and return it."""

    def update(self, update: TaskUpdate) -> None:
        """Have an update stored soon, without waiting for that."""

    def flush(self) -> None:
        """Store the updates that would otherwise wait for the task's next call."""

    def keep(self, logged: Logged) -> None:
        """Pass on a part of the task's log at once, so that it outlasts a kill."""

    def logger(self) -> Any:
        """Return the structlog logger from which the task's own is made."""


class RunCheckpoints(Protocol):
    """Says what the rest of a run needs to know of its records."""

    def refuse_inside(self, member: str) -> None:
        """Raise if a checkpoint's function is calling: a later run would skip that call."""

    def final_error(self, raised: BaseException | None) -> BaseException | None:
        """Return what the run has ended with, given what its service raised."""

    def forget_failures(self, raised: BaseException) -> None:
        """Take back the recorded failures that are ending the trial."""


class ExecutionContext:
    """Holds a task's row, its channel, and what its service has asked for so far."""

    __slots__ = (
        "_end_flag",
        "_has_ended",
        "_lock",
        "caller",
        "changed_root",
        "channel",
        "checkpoints",
        "children",
        "chunk",
        "connection",
        "finish",
        "has_returned",
        "inherited",
        "is_in_atomic_block",
        "main",
        "members",
        "messages",
        "pid",
        "row",
        "trace",
    )

    def __init__(
        self, row: TaskRow, inherited: list[str], channel: Channel, members: Members = ()
    ) -> None:
        self.row = row
        # If the task stands for a chunk: that chunk's claims, and its tasks once they are made.
        self.members = members
        self.chunk: Any = None
        # The ancestors' meta_data, from the root down.
        self.inherited = inherited
        self.channel = channel
        # Only a transactional service has a connection.
        self.connection: Connection | None = None
        # Children and messages are stored only together with a success.
        self.children: list[NewTask] = []
        self.messages: list[tuple[str, ...]] = []
        # The context of this start's span, if tracing is on.
        self.trace: dict[str, str] | None = None
        # Made when the service first makes a record.
        self.checkpoints: RunCheckpoints | None = None
        # The asyncio task in which an async service runs, and what it must await at its end.
        self.main: asyncio.Task[Any] | None = None
        self.finish: Callable[[BaseException | None], Awaitable[None]] | None = None
        # Tells whether the service has opened a transaction of its framework.
        self.is_in_atomic_block: Callable[[], bool] | None = None
        # True once the service has changed the meta_data of the tree's root.
        self.changed_root = False
        # True once the service has returned to an around_task hook.
        self.has_returned = False
        # The process that runs the task. The channel and the connection work only there.
        self.pid = os.getpid()
        # Outside a worker, the thread that ran the task. It may use the channel after the end.
        self.caller: int | None = None
        self._lock = RLock()
        self._has_ended = False
        self._end_flag: mmap | None = None

    def __reduce__(self) -> NoReturn:
        raise QueuedError("a Task cannot be sent to another process; send the values it needs")

    @property
    def has_ended(self) -> bool:
        return self._has_ended or (self._end_flag is not None and self._end_flag[0] == 1)

    def end(self) -> None:
        """Refuse further calls, and wait for any that another thread is making.

        An executor calls it before it builds the outcome, so that a call either counts or raises.
        """
        self._has_ended = True
        with self._lock:
            if self._end_flag is not None:
                self._end_flag[0] = 1

    def check_return(self) -> None:
        """Raise if the service has returned although a checkpoint, sleep or wait ended its run."""
        if self.checkpoints and (error := self.checkpoints.final_error(None)):
            raise error

    def refuse_in_chunk(self, member: str) -> None:
        if self.members:
            raise CheckpointError(
                f"task.{member} cannot be used in a chunk, whose tasks are not retried together; "
                "return a result for each task, and let the task that added or called them go on"
            )

    def new_child(self, given: Mapping[str, Any]) -> NewTask:
        """Check the model, payload and options of a child, and return it as it is to be stored."""
        if self.row.depth + 1 >= MAX_TREE_DEPTH:
            raise Fail(f"the tree would be deeper than the limit of {MAX_TREE_DEPTH} levels")
        child = new_task(given)
        if "unique_key" in child:
            raise InvalidInput("a child takes no unique_key, as it is added only once in any case")
        return with_headers(child, self.trace) if self.trace else child

    def prepare_for_fork(self) -> None:
        """Share a byte with the child process, from which it can tell that the task has ended."""
        if self._end_flag is None:
            self._end_flag = mmap(-1, 1)

    @contextmanager
    def access(self, member: str, *, needs_outcome: bool = False) -> Iterator[None]:
        """Guard a use of `task.<member>`: raise if it cannot take effect, and delay the end."""
        if self.pid != os.getpid():
            raise QueuedError(
                f"task.{member} cannot be used in a forked process; return the value to the "
                f"process that runs task {self.row.id}, and use the task there"
            )
        with self._lock:
            if self._has_ended and (needs_outcome or self.caller != get_ident()):
                raise QueuedError(
                    f"task.{member} cannot be used, because task {self.row.id} has ended; "
                    "a service must wait for its threads and asyncio tasks before it returns"
                )
            yield
