"""Kills and reaps the processor's child processes."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Container

from queued.worker.guard import kill_worker, mark_worker


class ProcessTree:
    """Controls a new worker, which leads its own session, and every process that it starts.

    Signals are sent only before the worker is reaped, because its id may be reused afterwards.
    """

    def __init__(self, worker: "subprocess.Popen[bytes]") -> None:
        self.pid = worker.pid
        # Set it once the worker has been told to exit.
        self.is_exit_expected = False
        self._worker = worker
        mark_worker(self.pid)

    def kill(self) -> None:
        if self._worker.returncode is None:
            kill_worker(self.pid)

    def poll(self) -> int | None:
        """Return the worker's exit code, or None while it is alive.

        What a dead worker has left running is killed first. After an orderly exit that spares
        the programs that a service has detached on purpose.
        """
        if self._worker.returncode is None and _has_exited(self.pid):
            if self.is_exit_expected:
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
            else:
                self.kill()
            self._worker.wait()
        return self._worker.returncode


def reap_orphans(own: Container[int]) -> None:
    """Reap the dead processes that a processor inherits as PID 1. Call it on every SIGCHLD.

    It stops at one of its `own` children, whose SIGCHLD is yet to be handled.
    """
    if sys.platform == "linux" and os.getpid() == 1:
        with contextlib.suppress(ChildProcessError):
            while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if dead.si_pid in own:
                    return
                os.waitpid(dead.si_pid, 0)


def _has_exited(pid: int) -> bool:
    """Tell whether a child has exited, without reaping it."""
    if hasattr(os, "waitid"):
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    import psutil  # macOS has no waitid before Python 3.13.

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
