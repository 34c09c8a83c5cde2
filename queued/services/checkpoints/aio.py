"""Gives async services checkpoints, sleeps and waits that leave the event loop free."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from time import monotonic
from typing import Any, ParamSpec, TypeVar, cast, overload

from queued.domain.checkpoints import SIGNAL, SLEEP, Record
from queued.domain.requests import Answer, CheckpointRequest, ReadCheckpoints
from queued.parsing.times import Duration, Moment
from queued.services.checkpoints.tracker import Checkpoints, Operation, outcome_of_wait
from queued.services.context import sync_caller

P = ParamSpec("P")
T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

# A coroutine that has ended one checkpoint begins its next within this many turns of the loop.
_TURNS_TO_GO_ON = 10


class MustBeAwaited(Coroutine[Any, Any, Any]):
    """Stands for a coroutine, and calls `on_dropped` if it is deleted without having been used.

    About a coroutine that is dropped without `await`, Python itself only warns.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any], on_dropped: Callable[[], None]) -> None:
        self._coroutine = coroutine
        self._on_dropped = on_dropped
        self._is_used = False

    def __await__(self) -> Generator[Any, None, Any]:
        return self._use().__await__()

    def send(self, value: Any) -> Any:
        return self._use().send(value)

    def throw(self, *error: Any) -> Any:
        return self._use().throw(*error)

    def close(self) -> None:
        self._use().close()

    def __del__(self) -> None:
        if not self._is_used:
            self._on_dropped()

    def _use(self) -> Coroutine[Any, Any, Any]:
        self._is_used = True
        return self._coroutine


def _must_be_awaited(method: Method) -> Method:
    """Make a forgotten `await` fail the task, which would otherwise go on as if it had waited."""

    @wraps(method)
    def wrapper(self: "AsyncCheckpoints", /, *args: Any, **kwargs: Any) -> MustBeAwaited:
        on_dropped = partial(self._checkpoints.not_awaited.append, method.__name__)
        return MustBeAwaited(method(self, *args, **kwargs), on_dropped)

    return cast(Method, wrapper)


class AsyncCheckpoints:
    """Offers `checkpoint`, `sleep` and `wait_for` as coroutines, as `task.aio`.

    Several may be under way at once. The task is suspended only when no checkpoint is.
    """

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._reading: asyncio.Future[Answer] | None = None
        self._under_way = 0
        self._is_idle = asyncio.Event()
        # The sleeps and waits that are about to suspend the task.
        self._waits: list[tuple[str, Record]] = []

    @overload
    async def checkpoint(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    async def checkpoint(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @_must_be_awaited
    async def checkpoint(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Do as `Task.checkpoint`. A function that is not async is called on a thread."""
        checkpoints = self._checkpoints
        with self._working():
            looking_up = checkpoints.look_up(name, function, asyncio.current_task())
            name, read, text = await self._run(looking_up)
            if text is None:
                began = monotonic()
                with checkpoints.calling(name):
                    value = await _called(function, args, kwargs)
                text = await self._run(checkpoints.save(name, value, monotonic() - began))
        return checkpoints.rebuilt(name, read, text)

    @_must_be_awaited
    async def sleep(self, name: str, duration: Duration | Moment) -> None:
        """Do as `Task.sleep`."""
        await self._wait(SLEEP, name, duration)

    @_must_be_awaited
    async def wait_for(self, signal: str, timeout: Duration | Moment | None = None) -> Any:
        """Do as `Task.wait_for`."""
        return await self._wait(SIGNAL, signal, timeout)

    async def _wait(self, kind: str, name: str, limit: Duration | Moment | None) -> Any:
        caller = asyncio.current_task()
        with self._working():
            wait = await self._run(self._checkpoints.begin_wait(kind, name, limit, caller))
        if wait[1].is_over:
            return outcome_of_wait(*wait)
        self._waits.append(wait)
        try:
            await self._until_idle()
            self._checkpoints.suspend(self._waits, caller)
        finally:
            self._waits.remove(wait)

    async def _until_idle(self) -> None:
        """Let the task's other coroutines get as far as they can, so that no call is cut short."""
        idle_turns = 0
        while idle_turns < _TURNS_TO_GO_ON:
            idle_turns = 0 if self._under_way else idle_turns + 1
            await (self._is_idle.wait() if self._under_way else asyncio.sleep(0))

    @contextmanager
    def _working(self) -> Iterator[None]:
        self._under_way += 1
        self._is_idle.clear()
        try:
            yield
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._is_idle.set()

    async def _run(self, operation: Operation[T]) -> T:
        try:
            request = next(operation)
            while True:
                request = operation.send(await self._ask(request))
        except StopIteration as stop:
            value: T = stop.value
            return value

    def _ask(self, request: CheckpointRequest) -> Awaitable[Answer]:
        if type(request) is not ReadCheckpoints:
            return self._send(request)
        # Coroutines that begin together share one reading.
        self._reading = self._reading or self._send(request)
        return asyncio.shield(self._reading)

    def _send(self, request: CheckpointRequest) -> "asyncio.Future[Answer]":
        channel = self._checkpoints.context.channel
        # A shared worker's channel has a thread that waits for all answers. Others need one each.
        if ask_on_loop := getattr(channel, "ask_on_loop", None):
            answer: asyncio.Future[Answer] = ask_on_loop(request)
            return answer
        if call := sync_caller.get():
            return asyncio.ensure_future(call(partial(channel.ask, request)))
        return asyncio.get_running_loop().run_in_executor(None, channel.ask, request)


async def _called(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    call: Any = sync_caller.get() or asyncio.to_thread
    value = await call(partial(function, *args, **kwargs))
    return await value if isinstance(value, Awaitable) else value
