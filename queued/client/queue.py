"""Provides `Queue`, the client that applications and the command line use."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from queued.client.control import ControlMethods
from queued.client.overloads import typed_as_add
from queued.client.reading import ReadingMethods
from queued.domain.message import new_message
from queued.domain.new_task import TaskOptions, new_task

if TYPE_CHECKING:
    pass


class Queue(ReadingMethods, ControlMethods):
    """Adds, inspects, retries, cancels and pauses tasks.

    It connects on first use, and is safe across threads and across fork.
    """

    @typed_as_add
    def add(
        self,
        model: Any,
        payload: object = None,
        *,
        connection: Any = None,
        **options: Unpack[TaskOptions],
    ) -> int:
        """Add a task and return its id, or that of the task that holds its `unique_key`."""
        task = new_task({"model": model, "payload": payload, **options})
        return self._producer.add(task, connection)

    def add_many(
        self, tasks: Iterable[Mapping[str, Any]], *, connection: Any = None
    ) -> builtins.list[int]:
        """Add all of the tasks or none, and return their ids in order."""
        return self._producer.add_many(tasks, connection)

    def add_stream(self, tasks: Iterable[Mapping[str, Any]]) -> int:
        """Add all of the tasks or none, in constant memory. Returns how many it was given."""
        return self._producer.add_stream(tasks)

    def publish(self, routing_key: str, body: object, *, connection: Any = None) -> str:
        """Store a message for RabbitMQ, which a processor sends. Returns its message id."""
        message = new_message(routing_key, body)
        self._producer.publish(message, connection)
        return message.message_id
