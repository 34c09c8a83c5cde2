"""Runs async services and hooks on one event loop per thread, which is made on first use."""

import threading
import weakref
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

_local = threading.local()


def await_if_needed(result: Any) -> Any:
    """Return the result itself, or its value if it is an awaitable."""
    if result is None or not isinstance(result, Awaitable):
        return result
    return run_until(event_loop().create_task(_awaited(result)))


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def event_loop() -> "AbstractEventLoop":
    """Return this thread's event loop."""
    import asyncio

    loop: AbstractEventLoop | None = getattr(_local, "loop", None)
    if loop is None or loop.is_closed():
        loop = _local.loop = asyncio.new_event_loop()
        weakref.finalize(threading.current_thread(), loop.close)
    return loop


def run_until(done: "Future[Any]") -> Any:
    """Run the future's loop until the future is done, and return its result."""
    import asyncio

    loop = done.get_loop()
    try:
        if asyncio._get_running_loop() is None:
            return loop.run_until_complete(done)
        # Called from a coroutine, such as an async test, and a thread can run only one loop.
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as other_thread:
            return other_thread.submit(loop.run_until_complete, done).result()
    finally:
        # If the loop was stopped first, the step must not carry on during the next task.
        done.cancel()
