"""Tells where a task is, so that its error and its log can say where it was stopped.

An ordinary worker answers a signal, through faulthandler, which works even while C code blocks.
A shared worker has a thread to spare, and looks for itself. Both write faulthandler's format.
"""

import faulthandler
import os
import re
import signal
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

# It is ignored by default, so it cannot hurt a worker that does not expect it.
STACK_SIGNAL = signal.SIGURG

_FRAME = re.compile(r'  File "(.*)", line \d+ in .*')
_OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MOST_STACKS = 8
_SECONDS_UNTIL_KILLED = 5.0


def report_on_signal(fd: int) -> None:
    """Write all threads' stacks to a pipe on STACK_SIGNAL, and then those of asyncio's tasks."""

    def report_coroutines(*_: object) -> None:
        asyncio = sys.modules.get("asyncio")
        if loop := asyncio and asyncio._get_running_loop():
            stacks = "".join(map(coroutine_stack, asyncio.all_tasks(loop)))
            os.write(fd, stacks.encode(errors="backslashreplace")[:32768])
        # The signal may have ended a wait in C code. The task must not go on as if that were over.
        time.sleep(_SECONDS_UNTIL_KILLED)

    os.set_inheritable(fd, False)
    signal.signal(STACK_SIGNAL, report_coroutines)
    faulthandler.register(STACK_SIGNAL, fd, chain=True)


def coroutine_stack(task: Any) -> str:
    """Describe what an asyncio task awaits. One that is running is in its thread's stack."""
    frames, coroutine = [], task.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) and not coroutine.cr_running:
        frames.append(frame)
        coroutine = coroutine.cr_await
    return _described(reversed(frames))


def thread_stack(thread_id: int) -> str:
    def outwards(frame: FrameType | None) -> Iterator[FrameType]:
        while frame:
            yield frame
            frame = frame.f_back

    return _described(outwards(sys._current_frames().get(thread_id)))


def _described(frames: Iterator[FrameType]) -> str:
    lines = (
        f'  File "{each.f_code.co_filename}", line {each.f_lineno} in {each.f_code.co_name}\n'
        for each in frames
    )
    return "\nStack:\n" + "".join(lines)


def readable(report: str) -> str:
    """Return a report's stacks from the application's first frame on, as in a traceback."""
    stacks = []
    for section in re.split(r"^\S.*$", report, flags=re.MULTILINE):
        frames = [each for each in _FRAME.finditer(section) if not each[1].startswith(_OUR_FOLDER)]
        while frames and _is_pythons(frames[-1][1]):
            frames.pop()
        if frames:
            stacks.append("\n".join(each[0] for each in reversed(frames)))
    heading = "It was stopped at (most recent call last):\n"
    return heading + "\nand at:\n".join(stacks[::-1][:_MOST_STACKS]) if stacks else ""


def _is_pythons(file: str) -> bool:
    return file.startswith(("<frozen", _STANDARD_LIBRARY)) and "-packages" not in file
