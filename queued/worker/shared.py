"""Runs a shared worker's tasks, many at once, and watches the event loop that they share."""

import asyncio
import contextlib
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pkgutil import resolve_name
from queue import SimpleQueue
from subprocess import Popen
from time import monotonic
from typing import TYPE_CHECKING, Any

import psutil

from queued.domain.execution import Outcome, new_tuple
from queued.domain.requests import Request
from queued.services.baseline import Baseline
from queued.services.commands.program import command_starter
from queued.services.context import ExecutionContext, running
from queued.services.loop import callback_context, event_loop
from queued.services.outcomes import failure
from queued.services.registry import Registry
from queued.services.shared_runner import SharedRunner
from queued.services.task import Task
from queued.worker import stacks
from queued.worker.channel import ProcessorChannel
from queued.worker.guard import kill_all, with_descendants
from queued.worker.protocol import (
    BatchBegan,
    CannotStop,
    LoopBlocked,
    RunShared,
    StackReport,
    StopTask,
    TaskEnded,
    WorkerSettings,
)

if TYPE_CHECKING:
    from queued.worker.tracing import WorkerTracing

_CHECK_SECONDS = 0.25
_BLOCKED_SECONDS = 0.5
_FRAMES_SHOWN = 5


class SharedExecutor:
    """Runs async services on the main thread's event loop, and other services on threads.

    One more thread reads the processor's messages, so a blocked loop holds up only async tasks.
    """

    def __init__(
        self,
        channel: ProcessorChannel,
        registry: Registry,
        settings: WorkerSettings,
        tracing: "WorkerTracing | None" = None,
    ) -> None:
        slots, framework = settings.slots, settings.sources.framework
        self._channel = channel
        self._task_channel = SharedChannel(channel)
        self._loop = event_loop()
        # asyncio's own pool has too few threads for so many tasks' `to_thread` and DNS calls.
        self._loop.set_default_executor(ThreadPoolExecutor(slots + 4, "asyncio"))
        self._runner = SharedRunner(registry.services, registry.around_task, self._loop)
        run, run_async = self._runner.run_here, self._runner.run_async
        self._run = partial(tracing.run, run) if tracing else run
        self._run_async = partial(tracing.run_async, run_async) if tracing else run_async
        self._threads = ThreadPoolExecutor(slots, "task")
        self._baseline = Baseline(resolve_name(framework).save_thread_state if framework else None)
        # The tasks that are on threads. A command has its stopper.
        self._on_threads: dict[int, CommandStopper | None] = {}
        self._thread_ids: dict[int, int] = {}
        self._is_closed = threading.Event()

    def serve(self) -> None:
        """Run tasks until the processor closes the socket."""
        gc.freeze()  # So many live tasks set off full collections, which would stall the loop.
        monitor = LoopMonitor(self._loop, self._channel, self._runner.cancellable)
        threading.Thread(target=monitor.run, args=[self._is_closed], daemon=True).start()
        threading.Thread(target=self._read_instructions, daemon=True).start()
        while not self._is_closed.is_set():
            # An asyncio task that calls sys.exit ends the loop's run, and also fails its awaiter.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()

    def _read_instructions(self) -> None:
        try:
            while (message := self._channel.receive()) is not None:
                if isinstance(message, RunShared):
                    self._start(message)
                elif isinstance(message, StopTask):
                    self._stop(message.task_id)
        finally:
            self._loop.call_soon_threadsafe(self._close)

    def _close(self) -> None:
        """End `serve`. It runs on the loop, so that no stop is left over for the stop hook."""
        self._is_closed.set()
        self._loop.stop()

    def _start(self, message: RunShared) -> None:
        self._channel.send(BatchBegan(monotonic()))
        for_loop = []
        for row, inherited, members in message.tasks:
            task = Task(ExecutionContext(row, inherited, self._task_channel, members))
            if self._runner.is_async(row):
                for_loop.append(task)
                continue
            self._on_threads[row.id] = CommandStopper() if self._runner.is_command(row) else None
            self._threads.submit(self._start_on_thread, row.id, task)
        if for_loop:
            self._loop.call_soon_threadsafe(self._start_on_loop, for_loop)

    def _start_on_thread(self, task_id: int, task: Task) -> None:
        self._baseline.new_context().run(self._run_on_thread, task_id, task)

    def _run_on_thread(self, task_id: int, task: Task) -> None:
        if stopper := self._on_threads[task_id]:
            command_starter.set(stopper.start)
        self._thread_ids[task_id] = threading.get_ident()
        outcome = self._run(task)[0]
        del self._on_threads[task_id], self._thread_ids[task_id]
        self._report(task_id, outcome)

    def _start_on_loop(self, tasks: list[Task]) -> None:
        for task in tasks:
            coroutine = self._run_on_loop(task.id, task)
            future = self._loop.create_task(coroutine, context=self._baseline.new_context())
            future.add_done_callback(partial(self._report_if_never_run, task.id))
            self._runner.cancellable[task.id] = future

    async def _run_on_loop(self, task_id: int, task: Task) -> None:
        outcome = await self._run_async(task)
        del self._runner.cancellable[task_id]
        self._report(task_id, outcome)

    def _report_if_never_run(self, task_id: int, future: "asyncio.Task[None]") -> None:
        """Report an asyncio task that was cancelled before its first step."""
        if self._runner.cancellable.get(task_id) is future:
            del self._runner.cancellable[task_id]
            self._report(task_id, failure(asyncio.CancelledError(), 0))

    def _report(self, task_id: int, outcome: Outcome) -> None:
        self._channel.send(new_tuple(TaskEnded, (task_id, 0.0, True, outcome)))

    def _stack_of(self, task_id: int) -> str:
        future = self._runner.cancellable.get(task_id)
        if future is None:
            return stacks.thread_stack(self._thread_ids.get(task_id, 0))
        if future is asyncio.current_task(self._loop):
            return stacks.thread_stack(threading.main_thread().ident or 0)
        return stacks.coroutine_stack(future)

    def _stop(self, task_id: int) -> None:
        self._channel.send(StackReport(task_id, self._stack_of(task_id)))
        if stopper := self._on_threads.get(task_id):
            threading.Thread(target=stopper.stop, daemon=True).start()
        elif task_id in self._on_threads and task_id not in self._runner.cancellable:
            self._channel.send_and_wake(CannotStop(task_id))
        else:
            self._loop.call_soon_threadsafe(self._cancel, task_id)

    def _cancel(self, task_id: int) -> None:
        if future := self._runner.cancellable.get(task_id):
            future.cancel()


class SharedChannel:
    """Hands each answer straight to the thread or the coroutine that waits for it.

    It relies on the worker's thread that is always reading the socket.
    """

    def __init__(self, channel: ProcessorChannel) -> None:
        self.update = channel.update
        self.flush = channel.flush
        self.keep = channel.keep
        self.keeps_logs = channel.keeps_logs
        self.logger = channel.logger
        self._channel = channel

    def ask(self, request: Request) -> Any:
        answers: SimpleQueue[Any] = SimpleQueue()
        self._channel.ask_then(request, answers.put)
        return answers.get()

    def ask_on_loop(self, request: Request) -> "asyncio.Future[Any]":
        future = asyncio.get_running_loop().create_future()
        self._channel.ask_then(request, partial(_pass_to_loop, future))
        return future


def _pass_to_loop(future: "asyncio.Future[Any]", answer: Any) -> None:
    with contextlib.suppress(RuntimeError):  # It was a service's own loop, which has closed.
        future.get_loop().call_soon_threadsafe(_set_result, future, answer)


def _set_result(future: "asyncio.Future[Any]", answer: Any) -> None:
    if not future.cancelled():
        future.set_result(answer)


class LoopMonitor:
    """Notices when a task blocks the event loop, and names that task.

    It asks the loop for a sign of life while it has tasks, and runs on a thread of its own.
    """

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


class CommandStopper:
    """Lets any thread kill one task's command with all that it started, and spare the worker.

    The command stays in its worker's process group, because killing that group is what ends it if
    the worker or the processor dies. What it started is therefore found by descent, and by a
    variable in the environment, which a program keeps when its parent has exited.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_stopped = False
        self._command: psutil.Process | None = None
        self._marker = ("", "")

    def start(
        self, launch: Callable[[], Popen[bytes]], marker: tuple[str, str]
    ) -> Popen[bytes] | None:
        """Launch the command, unless `stop` came first. Set `command_starter` to this method.

        `marker` is the name and value of a variable that only this command is given.
        """
        with self._lock:
            if self._is_stopped:
                return None
            process = launch()
            self._command = psutil.Process(process.pid)
            self._marker = marker
            return process

    def stop(self) -> None:
        """Kill the command, or keep it from starting. This reads the host's list of processes."""
        with self._lock:
            self._is_stopped = True
            kill_all(self._find_processes)

    def _find_processes(self) -> set[int]:
        if self._command is None:
            return set()
        name, value = self._marker
        found = {self._command.pid} if self._command.is_running() else set()
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if psutil.Process(pid).environ().get(name) == value:
                    found.add(pid)
        return with_descendants(found)
