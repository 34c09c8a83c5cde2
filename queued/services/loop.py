"""Runs async services and hooks on one event loop per thread, which is made on first use.

What a service leaves on the loop is not cancelled, because clients and connection pools keep
asyncio tasks for good. It resumes during later tasks, but cannot stop the loop under them.
"""

import os
import threading
import traceback
import weakref
from collections.abc import Awaitable
from contextvars import Context
from types import FrameType
from typing import TYPE_CHECKING, Any

from queued.domain.checkpoints import Stopped, Suspended
from queued.services.context import ExecutionContext, running
from queued.services.task import Task, context_of

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

_local = threading.local()


def await_if_needed(result: Any) -> Any:
    """Return the result itself, or its value if it is an awaitable."""
    if result is None or not isinstance(result, Awaitable):
        return result
    return _run_until(event_loop().create_task(_awaited(result)))


async def run_to_its_end(coroutine: Awaitable[Any], context: ExecutionContext) -> Any:
    """Await an async service, and then the records that it has left under way."""
    import asyncio

    context.main = asyncio.current_task()
    try:
        value = await coroutine
    except BaseException as error:
        if context.finish and not isinstance(error, GeneratorExit):
            await context.finish(error)
        raise
    if context.finish:
        await context.finish(None)
    return value


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def event_loop() -> "AbstractEventLoop":
    """Return this thread's event loop."""
    import asyncio

    loop: AbstractEventLoop | None = getattr(_local, "loop", None)
    if loop is None or loop.is_closed():
        loop = _local.loop = asyncio.new_event_loop()
        loop.set_exception_handler(_log_unhandled)
        weakref.finalize(threading.current_thread(), _close, loop, os.getpid())
    return loop


def _log_unhandled(loop: "AbstractEventLoop", details: dict[str, Any]) -> None:
    """Log what nothing on the loop has handled, unless it is only the end of a workflow's run.

    A stop or a suspension can reach several of a run's asyncio tasks, and its outcome reports it.
    """
    error = details.get("exception")
    if error is None or BaseExceptionGroup("", [error]).split((Stopped, Suspended))[1]:
        loop.default_exception_handler(details)


def _close(loop: "AbstractEventLoop", pid: int) -> None:
    """Close the loop of a thread that has ended, but not in a fork, which shares its selector."""
    if os.getpid() == pid:
        loop.close()


def _run_until(done: "Future[Any]") -> Any:
    """Run the future's loop until the future is done, and return its result."""
    import asyncio

    try:
        if asyncio._get_running_loop() is None:
            return _complete(done)
        # Called from a coroutine, such as an async test, and a thread can run only one loop.
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as other_thread:
            return other_thread.submit(_complete, done).result()
    finally:
        # If an error ended the run first, the step must not carry on during the next task.
        done.cancel()


def _complete(done: "Future[Any]") -> Any:
    """Run the loop until the future is done, even if it is stopped or a leftover calls sys.exit."""
    loop = done.get_loop()
    done.add_done_callback(lambda _: loop.stop())
    while not done.done():
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            task = _task_that_raised(error)
            # Outside a worker, a KeyboardInterrupt is the user's, wherever it lands.
            is_users = isinstance(error, KeyboardInterrupt) and task and context_of(task).caller
            if is_users or not (task and context_of(task).has_ended):
                raise
    return done.result()


def _task_that_raised(error: BaseException) -> Task | None:
    """Return the task in whose context the loop was making a callback."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if (context := callback_context(frame)) is not None:
            return context.get(running)
    return None


def callback_context(frame: FrameType) -> Context | None:
    """Return the context in which this frame makes an event loop's callback, if it makes one."""
    import asyncio

    is_callback = frame.f_code is asyncio.Handle._run.__code__
    return frame.f_locals["self"]._context if is_callback else None
