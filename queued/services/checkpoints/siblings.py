"""Tells whether a run's asyncio tasks can get any further without the end of a record.

asyncio has no public way to ask what a task awaits, so this reads its coroutines' frames. What it
does not recognise counts as able to go on, which only delays a suspension.
"""

import asyncio
import gc
from collections.abc import Container, Iterator
from contextvars import Context
from enum import IntEnum
from types import FrameType
from typing import Any

from queued.services.context import ExecutionContext, running

_PRIMITIVES = ("asyncio.locks", "asyncio.queues")


class Activity(IntEnum):
    """Lists what the busiest of a run's asyncio tasks is doing."""

    NONE = 0
    # Nothing awaits it. It may be a client's own, which never ends.
    BACKGROUND = 1
    AWAITED = 2


def activity_of(context: ExecutionContext, records: Container[object]) -> Activity:
    """Look at a run's asyncio tasks, but for the calling one. `records` are futures of ours."""
    tasks = {each for each in asyncio.all_tasks() if _run_of(each) is context}
    others = tasks - {asyncio.current_task()}
    active: list[Any] = [each for each in others if not _is_blocked(each, tasks, records)]
    if any(each._callbacks or each is context.main for each in active):
        return Activity.AWAITED
    return Activity.BACKGROUND if active else Activity.NONE


def _run_of(task: Any) -> ExecutionContext | None:
    # Before Python 3.12 a task does not tell its context.
    held = [task.get_context()] if hasattr(task, "get_context") else gc.get_referents(task)
    for each in held:
        if type(each) is Context:
            owner = each.get(running)
            return owner._context if owner else None
    return None


def _is_blocked(task: Any, tasks: set[Any], records: Container[object]) -> bool:
    """Tell whether an asyncio task waits only for a record, or for others of its run."""
    awaited = task._fut_waiter
    if awaited is None or awaited.done():
        return False
    if awaited in records or awaited in tasks:
        return True
    if hasattr(awaited, "_children"):  # asyncio.gather
        return _are_among(awaited._children, tasks)
    frames = list(_frames(task.get_coro()))
    modules = [each.f_globals.get("__name__", "") for each in frames]
    if not frames or modules[-1] in _PRIMITIVES:
        # A library that waits on one of these may be waiting for the network.
        packages = [each.partition(".")[0] for each in modules if not each.startswith("asyncio")]
        users = [each for each in packages if each != "queued"]
        return bool(frames) and users[:1] == users[-1:]
    names, function = frames[-1].f_locals, (modules[-1], frames[-1].f_code.co_name)
    if function == ("asyncio.tasks", "_wait"):
        return names["timeout"] is None and _are_among(names["fs"], tasks)
    if function == ("asyncio.tasks", "wait_for"):
        return names["fut"] in tasks
    return str(modules[-1]) == "asyncio.taskgroups"


def _are_among(futures: Any, tasks: set[Any]) -> bool:
    return (
        all(
            each.done()
            or each in tasks
            or _are_among(getattr(each, "_children", ()) or None, tasks)
            for each in futures
        )
        if futures
        else False
    )


def _frames(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
