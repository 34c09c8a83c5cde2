"""Holds the state of one start of a task, which the public `Task` and the executors share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from queued.model.batch import TaskUpdate
from queued.model.execution import TaskRow
from queued.model.new_task import NewTask
from queued.model.requests import Request

if TYPE_CHECKING:
    from sqlalchemy import Connection


class Channel(Protocol):
    """Connects a running task to the database and the log."""

    def ask(self, request: Request) -> Any:
        """Wait for the answer to a request, and return it."""

    def update(self, update: TaskUpdate) -> None:
        """Have an update stored soon, without waiting for that."""

    def logger(self) -> Any:
        """Return the structlog logger from which the task's own is made."""


class ExecutionContext:
    """Holds a task's row, its channel, and what its service has asked for so far."""

    __slots__ = "changed_root", "channel", "children", "connection", "inherited", "messages", "row"

    def __init__(self, row: TaskRow, inherited: list[str], channel: Channel) -> None:
        self.row = row
        # The ancestors' meta_data, from the root down.
        self.inherited = inherited
        self.channel = channel
        # Only a transactional service has a connection.
        self.connection: Connection | None = None
        # Children and messages are stored only together with a success.
        self.children: list[NewTask] = []
        self.messages: list[tuple[str, str, str]] = []
        # True once the service has changed the meta_data of the tree's root.
        self.changed_root = False
