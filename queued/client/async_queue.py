"""Provides the client for asyncio."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, overload

from queued.client.base import producer_of
from queued.client.queue import Queue
from queued.client.waiting import is_wait_over, pauses_until, result_of
from queued.domain.new_task import ScheduleOptions, TaskOptions
from queued.domain.selection import Filters
from queued.domain.service_types import (
    ClassTaking,
    FunctionTaking,
    Given,
    Payload,
    TakesAnything,
    TakesNothing,
)
from queued.errors import InvalidInput
from queued.parsing.times import Duration
from queued.payloads.keys import Change
from queued.reports.types import Changes, Edits

if TYPE_CHECKING:
    import builtins
    from zoneinfo import ZoneInfo

    from sqlalchemy import URL, Engine
    from sqlalchemy.ext.asyncio import AsyncEngine

    from queued.config import Config
    from queued.services.task import Task

P = ParamSpec("P")
T = TypeVar("T")


def _in_thread(
    method: Callable[Concatenate[Queue, P], T],
) -> Callable[Concatenate[AsyncQueue, P], Coroutine[Any, Any, T]]:
    async def call(self: AsyncQueue, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._to_thread(method, self._queue, *args, **kwargs)

    functools.update_wrapper(call, method)
    return call


class AsyncQueue:
    """Offers every method of `Queue` as a coroutine that leaves the event loop free."""

    def __init__(
        self,
        target: str | URL | Engine | AsyncEngine,
        *,
        schema: str | None = None,
        auto_migrate: bool = True,
        notify: bool = True,
        tracing: bool = False,
    ) -> None:
        engine_or_url: Any = getattr(target, "sync_engine", target)
        self._queue = Queue(
            engine_or_url, schema=schema, auto_migrate=auto_migrate, notify=notify, tracing=tracing
        )

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str] | Config | None = None, database_url: str | None = None
    ) -> Self:
        queue = cls.__new__(cls)
        queue._queue = Queue.from_config(path, database_url)
        return queue

    @property
    def config(self) -> Config:
        return self._queue.config

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @overload
    async def add(
        self,
        model: TakesAnything[Task],
        payload: object = None,
        *,
        connection: Any = None,
        **options: Unpack[TaskOptions],
    ) -> int: ...
    @overload
    async def add(
        self,
        model: ClassTaking[Payload],
        payload: Given[Payload],
        *,
        connection: Any = None,
        **options: Unpack[TaskOptions],
    ) -> int: ...
    @overload
    async def add(
        self,
        model: FunctionTaking[Payload],
        payload: Given[Payload],
        *,
        connection: Any = None,
        **options: Unpack[TaskOptions],
    ) -> int: ...
    @overload
    async def add(
        self,
        model: TakesNothing,
        payload: None = None,
        *,
        connection: Any = None,
        **options: Unpack[TaskOptions],
    ) -> int: ...
    async def add(
        self,
        model: Any,
        payload: object = None,
        *,
        connection: Any = None,
        **options: Unpack[TaskOptions],
    ) -> int:
        """Add a task and return its id, or that of the task that holds its `unique_key`."""
        add: Callable[..., int] = self._queue.add
        return await self._write(lambda c: add(model, payload, connection=c, **options), connection)

    async def add_many(
        self, tasks: Iterable[Mapping[str, Any]], *, connection: Any = None
    ) -> builtins.list[int]:
        """Add all of the tasks or none, and return their ids in order."""
        return await self._write(lambda c: self._queue.add_many(tasks, connection=c), connection)

    async def publish(self, routing_key: str, body: object, *, connection: Any = None) -> str:
        """Store a message for RabbitMQ, which a processor sends. Returns its message id."""
        publish = self._queue.publish
        return await self._write(lambda c: publish(routing_key, body, connection=c), connection)

    async def signal(self, name: str, value: object = None, *, connection: Any = None) -> bool:
        """Send a signal to every task that waits for it, now or later. False if it was sent."""
        signal = self._queue.signal
        return await self._write(lambda c: signal(name, value, connection=c), connection)

    @overload
    async def schedule(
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
    async def schedule(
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
    async def schedule(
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
    async def schedule(
        self,
        name: str,
        cron: str,
        model: TakesNothing,
        payload: None = None,
        *,
        connection: Any = None,
        **options: Unpack[ScheduleOptions],
    ) -> None: ...
    async def schedule(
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
        """Store a schedule, or replace the one of that name. The zone is UTC unless given."""
        schedule = functools.partial(
            self._queue.schedule, name, cron, model, payload, run_category=run_category
        )
        await self._write(lambda c: schedule(timezone=timezone, connection=c), connection)

    async def unschedule(self, name: str, *, connection: Any = None) -> bool:
        """Remove a stored schedule. False if there was none."""
        return await self._write(lambda c: self._queue.unschedule(name, connection=c), connection)

    async def retry(
        self,
        ids: int | Iterable[int] | None = None,
        *,
        all: bool = False,
        dry_run: bool = False,
        from_start: bool = False,
        connection: Any = None,
        **filters: Unpack[Filters],
    ) -> Changes:
        """Run tasks again with a fresh set of trials. Without ids or a status: those in Error."""
        retry = functools.partial(self._queue.retry, ids, all=all, dry_run=dry_run, **filters)
        return await self._write(lambda c: retry(from_start=from_start, connection=c), connection)

    async def cancel(
        self,
        ids: int | Iterable[int] | None = None,
        *,
        all: bool = False,
        dry_run: bool = False,
        connection: Any = None,
        **filters: Unpack[Filters],
    ) -> Changes:
        """Cancel tasks that are unfinished or in Error, with their descendants."""
        cancel = functools.partial(self._queue.cancel, ids, all=all, dry_run=dry_run, **filters)
        return await self._write(lambda c: cancel(connection=c), connection)

    async def edit(
        self,
        change: Change,
        ids: int | Iterable[int] | None = None,
        *,
        all: bool = False,
        dry_run: bool = False,
        connection: Any = None,
        **filters: Unpack[Filters],
    ) -> Edits:
        """Give tasks that are not running the payload that `change`, a plain function, returns."""
        edit = functools.partial(self._queue.edit, change, ids, all=all, dry_run=dry_run, **filters)
        return await self._write(lambda c: edit(connection=c), connection)

    async def wait(self, task_id: int, timeout: Duration | None = None) -> Any:
        """Return the task's result, once it is Complete. It holds no thread while it waits."""
        pauses = pauses_until(timeout, task_id)
        while not await self._to_thread(is_wait_over, self._queue, task_id):
            await asyncio.sleep(next(pauses))
        return result_of(await self.get(task_id))

    add_stream = _in_thread(Queue.add_stream)
    get = _in_thread(Queue.get)
    list = _in_thread(Queue.list)
    count = _in_thread(Queue.count)
    history = _in_thread(Queue.history)
    details = _in_thread(Queue.details)
    document = _in_thread(Queue.document)
    now = _in_thread(Queue.now)
    status = _in_thread(Queue.status)
    errors = _in_thread(Queue.errors)
    processors = _in_thread(Queue.processors)
    paused = _in_thread(Queue.paused)
    schedules = _in_thread(Queue.schedules)
    run_schedule = _in_thread(Queue.run_schedule)
    activity = _in_thread(Queue.activity)
    totals = _in_thread(Queue.totals)
    timings = _in_thread(Queue.timings)
    reload = _in_thread(Queue.reload)
    pause = _in_thread(Queue.pause)
    resume = _in_thread(Queue.resume)
    cleanup = _in_thread(Queue.cleanup)
    close = _in_thread(Queue.close)

    async def _to_thread(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(call, *args, **kwargs)

    async def _write(self, work: Callable[[Any], T], connection: Any) -> T:
        if connection is None:
            return await self._to_thread(work, None)
        if hasattr(connection, "registry"):
            connection = connection()  # an async_scoped_session
        if not hasattr(connection, "run_sync"):
            raise InvalidInput(
                "connection must be SQLAlchemy's AsyncSession or AsyncConnection, not "
                f"{type(connection).__module__}.{type(connection).__name__}; "
                "give any other to a Queue"
            )
        producer = producer_of(self._queue)
        if producer.database.backend.capabilities.row_locks and not producer.has_tables:
            await self._to_thread(producer.ready)
        result: T = await connection.run_sync(work)
        return result
