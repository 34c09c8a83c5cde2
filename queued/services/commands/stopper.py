"""Kills one running command, with all that it started, and leaves its worker alive.

The command stays in its worker's process group, because killing that group is what ends it if the
worker or the processor dies. What it started is therefore found by descent, and by a variable in
the environment, which a program keeps when its parent has exited.
"""

import contextlib
import threading
from collections.abc import Callable
from contextvars import ContextVar
from subprocess import Popen

import psutil

command_stopper: ContextVar["CommandStopper | None"] = ContextVar("queued.stopper", default=None)


class CommandStopper:
    """Lets any thread kill the command of one task. Set `command_stopper` to it for that task."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_stopped = False
        self._command: psutil.Process | None = None
        self._marker = ("", "")

    def start(
        self, launch: Callable[[], Popen[bytes]], marker: tuple[str, str]
    ) -> Popen[bytes] | None:
        """Launch the command, unless `stop` came first.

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
            suspended: set[psutil.Process] = set()
            # A suspended process starts no other, so the search comes to an end.
            while found := self._find_processes() - suspended:
                if not sum(_try(process.suspend) for process in found):
                    break
                suspended |= found
            for process in suspended:
                _try(process.kill)

    def _find_processes(self) -> set[psutil.Process]:
        if self._command is None:
            return set()
        name, value = self._marker
        found = {self._command}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.environ().get(name) == value:
                    found.add(process)
        descendants: set[psutil.Process] = set()
        for process in found:
            if process not in descendants:
                with contextlib.suppress(psutil.Error):
                    descendants.update(process.children(recursive=True))
        return found | descendants


def _try(send_signal: Callable[[], None]) -> bool:
    """Return False if the process has gone, or belongs to another user."""
    try:
        send_signal()
    except psutil.Error:
        return False
    return True
