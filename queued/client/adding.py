"""Defines the methods of `Queue` that add tasks, messages, signals and schedules."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Unpack, overload

from queued.client.base import QueueBase
from queued.domain.message import new_message
from queued.domain.new_task import ScheduleOptions, TaskOptions, new_task
from queued.domain.service_types import (
    ClassTaking,
    FunctionTaking,
    Given,
    Payload,
    TakesAnything,
    TakesNothing,
)
from queued.payloads.values import check_name, dump_json

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

    from queued.services.task import Task


class Adding(QueueBase):
    """Adds tasks, messages, signals and schedules."""

    @overload
    def add(
        self,
        model: TakesAnything[Task],
        payload: object = None,
        *,
        connection: Any = None,
        **options: Unpack[TaskOptions],
    ) -> int: ...
    @overload
    def add(
        self,
        model: ClassTaking[Payload],
        payload: Given[Payload],
        *,
        connection: Any = None,
        **options: Unpack[TaskOptions],
    ) -> int: ...
    @overload
    def add(
        self,
        model: FunctionTaking[Payload],
        payload: Given[Payload],
        *,
        connection: Any = None,
        **options: Unpack[TaskOptions],
    ) -> int: ...
    @overload
    def add(
        self,
        model: TakesNothing,
        payload: None = None,
        *,
        connection: Any = None,
        **options: Unpack[TaskOptions],
    ) -> int: ...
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

    def add_many(self, tasks: Iterable[Mapping[str, Any]], *, connection: Any = None) -> list[int]:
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

    def signal(self, name: str, value: object = None, *, connection: Any = None) -> bool:
        """Send a signal to every task that waits for it, now or later. False if it was sent."""
        name = check_name(name, "the name of a signal")
        return self._producer.signal(name, dump_json(value, "the signal's value"), connection)

    @overload
    def schedule(
        self,
        name: str,
        cron: str,
        model: TakesAnything[Task],
        payload: object = None,
        *,
        connection: Any = None,
        **options: Unpack[ScheduleOptions],
    ) -> None: ...
    @overload
    def schedule(
        self,
        name: str,
        cron: str,
        model: ClassTaking[Payload],
        payload: Given[Payload],
        *,
        connection: Any = None,
        **options: Unpack[ScheduleOptions],
    ) -> None: ...
    @overload
    def schedule(
        self,
        name: str,
        cron: str,
        model: FunctionTaking[Payload],
        payload: Given[Payload],
        *,
        connection: Any = None,
        **options: Unpack[ScheduleOptions],
    ) -> None: ...
    @overload
    def schedule(
        self,
        name: str,
        cron: str,
        model: TakesNothing,
        payload: None = None,
        *,
        connection: Any = None,
        **options: Unpack[ScheduleOptions],
    ) -> None: ...
    def schedule(
        self,
        name: str,
        cron: str,
        model: Any,
        payload: object = None,
        *,
        run_category: str | None = None,
        timezone: str | ZoneInfo | None = None,
        connection: Any = None,
    ) -> None:
        """Store a schedule, or replace the one of that name.

        The zone is UTC unless given. Under Django it is the stored one, or else TIME_ZONE.
        """
        from queued.client.scheduling import new_schedule

        task = {"model": model, "payload": payload, "run_category": run_category}
        implied = self.config.framework_zone if timezone is None else None
        schedule = new_schedule(name, cron, implied or timezone, **task)
        self._schedules().store(schedule, connection, keeps_zone=bool(implied))

    def unschedule(self, name: str, *, connection: Any = None) -> bool:
        """Remove a stored schedule. False if there was none."""
        return self._schedules().remove(name, connection)

    def run_schedule(self, name: str) -> int:
        """Add a schedule's task now and return its id, or that of its unfinished last task."""
        return self._schedules().run_now(name)
