"""Runs tasks side by side: async services on one event loop, and sync services on threads."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import Context, copy_context
from functools import partial
from time import monotonic
from typing import Any

from queued.domain.execution import Outcome, TaskRow
from queued.services.around import around_sync, checked_manager
from queued.services.commands.program import Command
from queued.services.runner import Runner, check_return
from queued.services.service import Service
from queued.services.task import Task, running

# A value, or the exception that was raised instead. SystemExit must not reach the loop by itself.
_Attempt = tuple[Any, BaseException | None]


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
        service = self._services.get(row.model)
        return service is not None and row.phase in service.async_steps

    def is_command(self, row: TaskRow) -> bool:
        service = self._services.get(row.model)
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
                manager = await _resolved(self._around_task(task))
                value = await _around(manager, partial(self._call_for_hook, step, task))
            check_return(task, value)
        except BaseException as error:
            return self._failed(task, error, began)[0]
        return self._succeeded(task, value, began)

    def _call_with_hook(self, step: str, task: Task) -> Any:
        def call() -> Any:
            return self._wait_for(self._call_for_hook(step, task), task.id)

        if self._around_task is None:
            return self._wait_for(self._call_service(step, task), task.id)
        manager = checked_manager(self._wait_for(self._around_task(task), task.id))
        if isinstance(manager, AbstractContextManager):
            return around_sync(manager, call)
        return self._call_inside(manager, call)

    def _wait_for(self, result: Any, task_id: int) -> Any:
        """Return the result itself, or await it on the loop while this thread waits."""
        if result is None or not isinstance(result, Awaitable):
            return result

        async def cancellable() -> Any:
            current = asyncio.current_task()
            assert current
            self.cancellable[task_id] = current
            try:
                return await result
            finally:
                del self.cancellable[task_id]

        return _value_of(self._on_loop(cancellable()).result())

    def _call_inside(self, manager: Any, call: Callable[[], Any]) -> Any:
        """Enter an async hook on the loop, and make the call on this thread while it is open."""
        entered: Future[Context] = Future()
        called: Future[_Attempt] = Future()
        called.set_running_or_notify_cancel()  # A thread cannot be cancelled.

        async def wait_for_thread() -> Any:
            entered.set_result(copy_context())
            return _value_of(await asyncio.wrap_future(called))

        whole = self._on_loop(_around(manager, wait_for_thread))
        either: list[Future[Any]] = [entered, whole]
        wait(either, return_when=FIRST_COMPLETED)
        if entered.done():
            try:
                called.set_result((entered.result().run(call), None))
            except BaseException as error:
                called.set_result((None, error))
        return _value_of(whole.result())

    def _on_loop(self, awaitable: Awaitable[Any]) -> Future[_Attempt]:
        async def attempt() -> _Attempt:
            try:
                return await awaitable, None
            except BaseException as error:
                return None, error

        return asyncio.run_coroutine_threadsafe(attempt(), self._loop)


async def _around(manager: Any, call: Callable[[], Awaitable[Any]]) -> Any:
    """Await a call inside a hook of either kind, which may see an exception but not suppress it."""
    raised: list[BaseException] = []

    async def watched() -> Any:
        try:
            return await call()
        except BaseException as error:
            raised.append(error)
            raise

    if isinstance(checked_manager(manager), AbstractAsyncContextManager):
        async with manager:
            return await watched()
    else:
        with manager:
            return await watched()
    raise raised[0]


async def _resolved(result: Any) -> Any:
    return await result if isinstance(result, Awaitable) else result


def _value_of(attempt: _Attempt) -> Any:
    value, error = attempt
    if error is not None:
        raise error
    return value
