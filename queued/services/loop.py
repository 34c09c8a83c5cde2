"""Running async services and hooks on one event loop, which is made when first needed."""

import threading
import weakref
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

_local = threading.local()


def await_if_needed(result: Any) -> Any:
    """The result itself, or what it gives once awaited."""
    if result is None or not isinstance(result, Awaitable):
        return result
    return run_until(event_loop().create_task(_awaited(result)))


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def event_loop() -> "AbstractEventLoop":
    import asyncio

    loop: AbstractEventLoop | None = getattr(_local, "loop", None)
    if loop is None or loop.is_closed():
        loop = _local.loop = asyncio.new_event_loop()
        weakref.finalize(threading.current_thread(), loop.close)
    return loop


def run_until(done: "Future[Any]") -> Any:
    import asyncio

    loop = done.get_loop()
    try:
        if asyncio._get_running_loop() is None:
            return loop.run_until_complete(done)
        # Called from a coroutine, such as an async test, and a thread can run only one loop.
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as aside:
            return aside.submit(loop.run_until_complete, done).result()
    finally:
        # If the loop was stopped first, the step must not carry on during the next task.
        done.cancel()
