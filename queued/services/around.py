"""Enclosing a step in what the around_task hook returns.

`begin` calls the step, and gives its value or its awaitable. A hook may observe a failure, but not
make a success of it.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import copy_context
from typing import Any

from queued.model.errors import ConfigError
from queued.services.loop import await_if_needed, event_loop, run_until


def around(manager: Any, begin: Callable[[], Any]) -> Any:
    manager = await_if_needed(manager)
    if isinstance(manager, AbstractContextManager):
        return _around_sync(manager, begin)
    if isinstance(manager, AbstractAsyncContextManager):
        return _around_async(manager, begin)
    raise ConfigError(
        f"the around_task hook returned {type(manager).__name__}, not a context manager; "
        "make it a generator under @contextlib.contextmanager"
    )


def _around_sync(manager: AbstractContextManager[Any], begin: Callable[[], Any]) -> Any:
    with manager:
        try:
            return await_if_needed(begin())
        except BaseException as error:
            raised = error
            raise
    raise raised


def _around_async(manager: AbstractAsyncContextManager[Any], begin: Callable[[], Any]) -> Any:
    """One asyncio task holds the hook and an async step, as timeouts and cancel scopes require.

    It pauses while `begin` is called outside the loop, where a sync step has to run.
    """
    loop, context = event_loop(), copy_context()
    paused, begun = loop.create_future(), loop.create_future()

    def pause(*_: object) -> None:
        if not paused.done():
            paused.set_result(None)

    async def enclosed() -> Any:
        async with manager:
            pause()
            try:
                value, failure = await begun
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
    if not whole.done() and not begun.done():
        try:
            begun.set_result((context.run(begin), None))
        except BaseException as error:
            begun.set_result((None, error))
    return run_until(whole)
