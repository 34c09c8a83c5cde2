"""Running async services and hooks on one event loop, which is made when first needed."""

import threading
import weakref
from collections.abc import Awaitable
from contextvars import Context
from typing import Any

_local = threading.local()


def finish(result: Any, context: Context | None = None) -> Any:
    """The result itself, or what it gives once awaited."""
    if result is None or not isinstance(result, Awaitable):
        return result
    import asyncio

    async def awaited() -> Any:
        return await result

    loop = getattr(_local, "loop", None)
    if loop is None or loop.is_closed():
        loop = _local.loop = asyncio.new_event_loop()
        weakref.finalize(threading.current_thread(), loop.close)
    step = loop.create_task(awaited(), context=context)
    if asyncio._get_running_loop() is None:
        return loop.run_until_complete(step)
    # Called from a coroutine, such as an async test, and a thread can run only one loop.
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as aside:
        return aside.submit(loop.run_until_complete, step).result()
