"""Runs tasks side by side: async services on one event loop, and sync services on threads."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any

from queued.domain.execution import Outcome, TaskRow
from queued.services.around import Attempt, around_async, attempt, resolved, value_of
from queued.services.commands.program import Command
from queued.services.context import running
from queued.services.runner import Runner, check_return
from queued.services.service import Service
from queued.services.task import Task


class SharedRunner(Runner):
    """Calls services for a shared worker. `run_here` is for threads, `run_async` for its loop.

    Whatever a thread's service or hook gives to be awaited runs on that loop too, so that all
    tasks can use the same async clients.
    """

    def __init__(
        self,
        services: dict[str, Service],
        around_task: Callable[[Task], Any] | None,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        super().__init__(services, around_task)
        # By task id, the asyncio task whose cancellation would stop it.
        self.cancellable: dict[int, asyncio.Task[Any]] = {}
        self._loop = loop

    def is_async(self, row: TaskRow) -> bool:
        service = self._service_for(row.model)
        return service is not None and row.phase in service.async_steps

    def is_command(self, row: TaskRow) -> bool:
        service = self._service_for(row.model)
        return service is not None and isinstance(service.target, Command)

    async def run_async(self, task: Task) -> Outcome:
        """Run the phase of an async service, in an asyncio task that has its own context."""
        began = monotonic()
        try:
            step = self._read_documents(task)
            running.set(task)
            if self._around_task is None:
                value = await self._call_service(step, task)
            else:
                manager = await resolved(self._around_task(task))
                value = await around_async(manager, partial(self._call_for_hook, step, task))
            check_return(task, value)
        except BaseException as error:
            return self._failed(task, error, began)[0]
        return self._succeeded(task, value, began)

    def _wait_for(self, task: Task, result: Any) -> Any:
        """Return the result itself, or await it on the shared loop while this thread waits."""
        if result is None or not isinstance(result, Awaitable):
            return result
        task_id = task.id

        async def cancellable() -> Attempt:
            current = asyncio.current_task()
            assert current
            self.cancellable[task_id] = current
            try:
                return await attempt(result)
            finally:
                del self.cancellable[task_id]

        return value_of(asyncio.run_coroutine_threadsafe(cancellable(), self._loop).result())
