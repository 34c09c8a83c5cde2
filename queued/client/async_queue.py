"""Provides the client for asyncio."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast

from queued.client.base import producer_of
from queued.client.overloads import typed_as_add, typed_as_schedule
from queued.client.queue import Queue
from queued.client.waiting import is_wait_over, pauses_until, result_of
from queued.errors import InvalidInput
from queued.parsing.times import Duration

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine
    from sqlalchemy.ext.asyncio import AsyncEngine

    from queued.config import Config

P = ParamSpec("P")
T = TypeVar("T")


def _as_coroutine(
    method: Callable[Concatenate[Queue, P], T],
) -> Callable[Concatenate[AsyncQueue, P], Coroutine[Any, Any, T]]:
    """Make a method of `Queue` run on a thread, or in the transaction of its `connection`."""

    async def call(self: AsyncQueue, /, *args: P.args, **kwargs: P.kwargs) -> T:
        work = functools.partial(method, self._queue, *args, **kwargs)
        if (connection := kwargs.get("connection")) is None:
            return await self._to_thread(work)
        return await self._in_transaction(connection, work)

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

    async def wait(self, task_id: int, timeout: Duration | None = None) -> Any:
        """Return the task's result, once it is Complete. It holds no thread while it waits."""
        pauses = pauses_until(timeout, task_id)
        while not await self._to_thread(is_wait_over, producer_of(self._queue), task_id):
            await asyncio.sleep(next(pauses))
        return result_of(await self.get(task_id))

    add = typed_as_add(_as_coroutine(cast(Callable[..., int], Queue.add)))
    schedule = typed_as_schedule(_as_coroutine(cast(Callable[..., None], Queue.schedule)))
    unschedule = _as_coroutine(Queue.unschedule)
    add_many = _as_coroutine(Queue.add_many)
    publish = _as_coroutine(Queue.publish)
    signal = _as_coroutine(Queue.signal)
    retry = _as_coroutine(Queue.retry)
    cancel = _as_coroutine(Queue.cancel)
    edit = _as_coroutine(Queue.edit)
    add_stream = _as_coroutine(Queue.add_stream)
    get = _as_coroutine(Queue.get)
    list = _as_coroutine(Queue.list)
    count = _as_coroutine(Queue.count)
    history = _as_coroutine(Queue.history)
    logs = _as_coroutine(Queue.logs)
    audit = _as_coroutine(Queue.audit)
    details = _as_coroutine(Queue.details)
    document = _as_coroutine(Queue.document)
    now = _as_coroutine(Queue.now)
    status = _as_coroutine(Queue.status)
    errors = _as_coroutine(Queue.errors)
    processors = _as_coroutine(Queue.processors)
    paused = _as_coroutine(Queue.paused)
    schedules = _as_coroutine(Queue.schedules)
    run_schedule = _as_coroutine(Queue.run_schedule)
    activity = _as_coroutine(Queue.activity)
    totals = _as_coroutine(Queue.totals)
    timings = _as_coroutine(Queue.timings)
    reload = _as_coroutine(Queue.reload)
    pause = _as_coroutine(Queue.pause)
    resume = _as_coroutine(Queue.resume)
    set_limit = _as_coroutine(Queue.set_limit)
    reset_limit = _as_coroutine(Queue.reset_limit)
    limits = _as_coroutine(Queue.limits)
    cleanup = _as_coroutine(Queue.cleanup)
    close = _as_coroutine(Queue.close)

    async def _to_thread(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(call, *args, **kwargs)

    async def _in_transaction(self, connection: Any, work: Callable[..., T]) -> T:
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
        result: T = await connection.run_sync(lambda synchronous: work(connection=synchronous))
        return result
