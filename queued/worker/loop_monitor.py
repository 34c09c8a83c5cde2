"""Notices when a task blocks a shared worker's event loop, and names that task."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Sized

from queued.services.loop import callback_context
from queued.services.task import running
from queued.worker.channel import ProcessorChannel
from queued.worker.protocol import LoopBlocked

_CHECK_SECONDS = 0.25
_BLOCKED_SECONDS = 0.5
_FRAMES_SHOWN = 5


class LoopMonitor:
    """Asks the loop for a sign of life while it has tasks. It runs on a thread of its own."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, channel: ProcessorChannel, tasks: Sized
    ) -> None:
        self._loop = loop
        self._loop_thread = threading.get_ident()
        self._channel = channel
        self._tasks = tasks

    def run(self, is_closed: threading.Event) -> None:
        while not is_closed.wait(_CHECK_SECONDS):
            if self._tasks:
                self._check()

    def _check(self) -> None:
        has_turned = threading.Event()
        self._loop.call_soon_threadsafe(has_turned.set)
        if not has_turned.wait(_BLOCKED_SECONDS):
            self._channel.send_and_wake(LoopBlocked(True))
            self._warn()
            has_turned.wait()
            self._channel.send_and_wake(LoopBlocked(False))

    def _warn(self) -> None:
        """Log where the loop's thread is, as the task in whose context it is making a callback."""
        log = self._channel.logger()
        stack = []
        for frame, line in traceback.walk_stack(sys._current_frames()[self._loop_thread]):
            if (context := callback_context(frame)) is not None:
                task = context.get(running)
                log = task.log if task else log
                break
            stack.append(f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}")
        log.warning(
            "event loop blocked",
            at=stack[:_FRAMES_SHOWN],
            remedy="await asyncio.to_thread(...) for blocking calls, or make the service sync",
        )
