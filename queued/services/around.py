"""Runs a service inside the context manager that the around_task hook returns.

The manager may be sync or async, and so may the service. A hook sees an exception, but cannot
suppress it.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from contextvars import Context, copy_context
from typing import Any

from queued.errors import ConfigError
from queued.services.baseline import apply

# A value, or the exception that was raised instead. SystemExit must not reach a loop by itself.
Attempt = tuple[Any, BaseException | None]


def around(manager: Any, call: Callable[[], Any], wait_for: Callable[[Any], Any]) -> Any:
    """Make a call on this thread, inside a hook. `wait_for` resolves an awaitable on a loop."""
    manager = _checked(wait_for(manager))
    if not isinstance(manager, AbstractContextManager):
        return _around_on_loop(manager, call, wait_for)
    with manager:
        try:
            return wait_for(call())
        except BaseException as error:
            raised = error
            raise
    raise raised


async def around_async(manager: Any, call: Callable[[], Awaitable[Any]]) -> Any:
    """Await a call inside a hook. Both run in one asyncio task, as cancel scopes require."""
    async with AsyncExitStack() as hook:
        if isinstance(_checked(manager), AbstractAsyncContextManager):
            await hook.enter_async_context(manager)
        else:
            hook.enter_context(manager)
        try:
            return await call()
        except BaseException as error:
            raised = error
            raise
    raise raised


def _around_on_loop(manager: Any, call: Callable[[], Any], wait_for: Callable[[Any], Any]) -> Any:
    """Keep an async hook open on the loop while this thread calls a service, which may be sync."""
    import asyncio

    async def hand_over(entered: asyncio.Future[Context], called: asyncio.Future[Attempt]) -> Any:
        entered.set_result(context := copy_context())
        attempted = await called
        apply(context)  # The hook sees the variables that the service has set.
        return await resolved(value_of(attempted))

    async def enter() -> tuple[Any, Any, asyncio.Task[Attempt]]:
        loop = asyncio.get_running_loop()
        entered, called = loop.create_future(), loop.create_future()
        whole = loop.create_task(attempt(around_async(manager, lambda: hand_over(entered, called))))
        try:
            await asyncio.wait([entered, whole], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            whole.cancel()
            called.cancel()
        return entered, called, whole

    async def leave(attempted: Attempt) -> Attempt:
        if not called.done():
            called.set_result(attempted)
        return await whole

    whole: asyncio.Task[Attempt]
    entered, called, whole = wait_for(enter())
    attempted: Attempt = None, None
    # Otherwise the hook has failed, or has been cancelled.
    if not (whole.done() or called.done()):
        try:
            attempted = entered.result().run(call), None
        except BaseException as error:
            attempted = None, error
    return value_of(wait_for(leave(attempted)))


def _checked(manager: Any) -> Any:
    """Return what the hook returned, if that is a context manager of either kind."""
    if isinstance(manager, AbstractContextManager | AbstractAsyncContextManager):
        return manager
    raise ConfigError(
        f"the around_task hook returned {type(manager).__name__}, not a context manager; "
        "make it a generator under @contextlib.contextmanager"
    )


async def resolved(result: Any) -> Any:
    return await result if isinstance(result, Awaitable) else result


async def attempt(awaitable: Awaitable[Any]) -> Attempt:
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


def value_of(attempted: Attempt) -> Any:
    value, error = attempted
    if error is not None:
        raise error
    return value
