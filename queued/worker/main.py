"""Sets a worker process up: loads the services, starts the executor, and calls the stop hook."""

import contextlib
import faulthandler
import fcntl
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from queued.domain.services import Supervision
from queued.errors import ConfigError
from queued.logs.handler import forward_by_default
from queued.services.log_capture import capture_records
from queued.services.loop import await_if_needed
from queued.services.registry import Registry
from queued.services.runner import Runner
from queued.services.task import context_here, named_logger
from queued.worker import stacks
from queued.worker.channel import ProcessorChannel
from queued.worker.process_state import SettingsJournal, open_standard_streams, tie_threads_to_tasks
from queued.worker.protocol import HooksKnown, Loaded, LoadFailed, LoadStuck, WorkerSettings
from queued.worker.serial import SerialExecutor

_REPORT_AFTER = 30.0
# Code that blocks without releasing the GIL keeps our thread from running. This much later,
# faulthandler prints the stack and exits.
_BACKSTOP_SECONDS = 5.0
_FRAMES_SHOWN = 6
_OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"


def main() -> None:
    socket_fd, pipe_fd, stack_fd, lifeline = map(int, sys.argv[1:])
    _die_with(lifeline)
    channel = ProcessorChannel(socket_fd, pipe_fd)
    settings = channel.receive()
    if not isinstance(settings, WorkerSettings):
        return
    channel.quiet = settings.quiet
    channel.keeps_logs = settings.keeps_logs
    _forward_logging(channel)
    stacks.report_on_signal(stack_fd)
    tie_threads_to_tasks()
    open_standard_streams()
    journal = SettingsJournal()
    pid = os.getpid()
    try:
        with _watch_loading(channel, settings.import_timeout):
            registry = Registry(settings.sources)
        if os.getpid() != pid:
            os._exit(0)  # A module has forked, and its child must not go on as a worker.
        if not settings.slots:
            registry.prepare_programs(_supervision(channel, settings))
    except ConfigError as error:
        channel.send_and_wake(LoadFailed(str(error)))
        return
    serve = _choose_executor(channel, registry, settings, journal)
    try:
        channel.send_and_wake(Loaded(registry.options()))
        serve()
        registry.stop_programs()
        _call_stop_hook(registry, channel)
    except OSError:
        os._exit(1)  # The processor has died, or a service has closed the channel.


def _choose_executor(
    channel: ProcessorChannel,
    registry: Registry,
    settings: WorkerSettings,
    journal: SettingsJournal,
) -> Callable[[], None]:
    """Return the function that runs tasks until the worker is told to stop."""
    tracing = None
    if settings.tracing:
        from queued.worker.tracing import WorkerTracing

        tracing = WorkerTracing(channel)
    if settings.slots:
        from queued.worker.shared import SharedExecutor  # Importing asyncio takes a while.

        open_standard_streams()
        return SharedExecutor(channel, registry, settings, tracing).serve
    runner = Runner(registry.services, registry.around_task)
    # If a command is slow to start again, a new worker takes over, and reports that as it loads.
    timeout = min(settings.import_timeout, _REPORT_AFTER)
    supervision = replace(_supervision(channel, settings), timeout=timeout)
    prepare = partial(registry.prepare_programs, supervision)
    return SerialExecutor(channel, runner, settings, journal, prepare, tracing).serve


def _supervision(channel: ProcessorChannel, settings: WorkerSettings) -> Supervision:
    return Supervision(
        settings.import_timeout,
        _REPORT_AFTER,
        partial(_report_stuck, channel),
        settings.max_memory,
        lambda model, hooks: channel.send(HooksKnown(model, hooks)),
    )


def _report_stuck(channel: ProcessorChannel, problem: str) -> None:
    channel.logger().error("import is stuck", reason=problem)
    channel.send_and_wake(LoadStuck(problem))


def _forward_logging(channel: ProcessorChannel) -> None:
    """Send the records of the standard `logging` module to the running task's log."""

    def logger() -> Any:
        context = context_here()
        return named_logger(context) if context and not context.has_ended else channel.logger()

    forward_by_default(logger)
    capture_records(context_here)


def _call_stop_hook(registry: Registry, channel: ProcessorChannel) -> None:
    if registry.worker_stop:
        try:
            await_if_needed(registry.worker_stop())
        except Exception:
            channel.logger().exception("the worker_stop hook failed")


def _die_with(lifeline: int) -> None:
    """Have Linux kill this process once both the processor and the guard are dead.

    Dying with the processor alone would orphan our descendants before the guard can find them.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            # It is opened again, because an open file signals only one process.
            fd = os.open(f"/proc/self/fd/{lifeline}", os.O_RDONLY | os.O_NONBLOCK)
            fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
    os.close(lifeline)


@contextlib.contextmanager
def _watch_loading(channel: ProcessorChannel, timeout: float) -> Iterator[None]:
    """Say where a block that takes long is stuck, and exit if it takes `timeout` seconds."""
    loaded = threading.Event()
    watcher = threading.Thread(target=_watch, args=(channel, timeout, loaded), daemon=True)
    watcher.start()
    faulthandler.dump_traceback_later(timeout + _BACKSTOP_SECONDS, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        loaded.set()
        watcher.join()


def _watch(channel: ProcessorChannel, timeout: float, loaded: threading.Event) -> None:
    if timeout > _REPORT_AFTER and not loaded.wait(_REPORT_AFTER):
        problem = f"the services have not loaded after {_REPORT_AFTER:g} s: {_where()}"
        _report_stuck(channel, problem)
        timeout -= _REPORT_AFTER
    if not loaded.wait(timeout):
        remedy = "move what blocks out of the import, or raise import_timeout in [processor]"
        problem = f"the services did not load within import_timeout: {_where()}; {remedy}"
        channel.send_and_wake(LoadFailed(problem))
        os._exit(1)


def _where() -> str:
    """Describe the main thread's stack, from the application's first frame to its last few."""
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    places = [
        f"{frame.filename}:{frame.lineno} ({frame.line or frame.name})"
        for frame in stack
        if not frame.filename.startswith(("<", _OUR_FOLDER))
    ]
    del places[_FRAMES_SHOWN // 2 : -_FRAMES_SHOWN // 2]
    return f"stuck at {' > '.join(places)}"
