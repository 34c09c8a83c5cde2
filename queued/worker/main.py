"""Sets a worker process up: loads the services, starts the executor, and calls the stop hook."""

import contextlib
import fcntl
import logging
import os
import signal
import sys
from typing import Any

from queued.logs.handler import StructlogHandler
from queued.model.errors import ConfigError
from queued.services.loop import await_if_needed
from queued.services.registry import Registry
from queued.services.runner import Runner
from queued.services.task import worker_current
from queued.worker.channel import ProcessorChannel
from queued.worker.protocol import Loaded, LoadFailed, WorkerSettings
from queued.worker.serial import SerialExecutor


def main() -> None:
    socket_fd, pipe_fd, lifeline = map(int, sys.argv[1:])
    _die_with(lifeline)
    channel = ProcessorChannel(socket_fd, pipe_fd)
    settings = channel.receive()
    if not isinstance(settings, WorkerSettings):
        return
    channel.quiet = settings.quiet
    _forward_logging(channel)
    try:
        registry = Registry(settings.sources)
    except ConfigError as error:
        channel.send_and_wake(LoadFailed(str(error)))
        return
    executor = SerialExecutor(channel, Runner(registry.services, registry.around_task), settings)
    try:
        channel.send_and_wake(Loaded(registry.options()))
        executor.serve()
        _call_stop_hook(registry, channel)
    except OSError:
        os._exit(1)  # The processor has died, or a service has closed the channel.


def _forward_logging(channel: ProcessorChannel) -> None:
    """Send the records of the standard `logging` module to the running task's log."""

    def logger() -> Any:
        task = worker_current.task
        return task.log if task else channel.logger()

    logging.basicConfig(level=logging.INFO, handlers=[StructlogHandler(logger)])
    logging.captureWarnings(True)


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
