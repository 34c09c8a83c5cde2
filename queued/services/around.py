"""Runs a service inside the context manager that the around_task hook returns.

`call` calls the service, and returns its value or its awaitable. A hook may see an exception, but
cannot suppress it.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import copy_context
from typing import Any

from queued.errors import ConfigError
from queued.services.loop import await_if_needed, event_loop, run_until


def around(manager: Any, call: Callable[[], Any]) -> Any:
    manager = checked_manager(await_if_needed(manager))
    if isinstance(manager, AbstractContextManager):
        return around_sync(manager, call)
    return _around_async(manager, call)


def checked_manager(manager: Any) -> Any:
    """Return what the hook returned, if that is a context manager of either kind."""
    if isinstance(manager, AbstractContextManager | AbstractAsyncContextManager):
        return manager
    raise ConfigError(
        f"the around_task hook returned {type(manager).__name__}, not a context manager; "
        "make it a generator under @contextlib.contextmanager"
    )


def around_sync(manager: AbstractContextManager[Any], call: Callable[[], Any]) -> Any:
    with manager:
        try:
            return await_if_needed(call())
        except BaseException as error:
            raised = error
            raise
    raise raised


def _around_async(manager: AbstractAsyncContextManager[Any], call: Callable[[], Any]) -> Any:
    """Run the hook and an async service in one asyncio task, as cancel scopes require.

    That task pauses while `call` is called outside the loop, where a sync service has to run.
    """
    loop = event_loop()
    context = copy_context()
    paused = loop.create_future()
    called = loop.create_future()

    def pause(*_: object) -> None:
        if not paused.done():
            paused.set_result(None)

    async def enclosed() -> Any:
        async with manager:
            pause()
            try:
                value, failure = await called
                if failure is not None:
                    raise failure
                return await value if isinstance(value, Awaitable) else value
            except BaseException as error:
                raised = error
                raise
        raise raised

    whole = loop.create_task(enclosed(), context=context)
    whole.add_done_callback(pause)
    run_until(paused)
    if not whole.done() and not called.done():
        try:
            called.set_result((context.run(call), None))
        except BaseException as error:
            called.set_result((None, error))
    return run_until(whole)
