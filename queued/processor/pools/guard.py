"""Starts the guard, and keeps it informed. `queued.worker.guard` is the program itself."""

import contextlib
import os
import subprocess
import sys

from queued import worker
from queued.processor.deploy.systemd import without_systemd


class GuardProcess:
    """Tells the guard which workers exist, and until when they may run.

    The guard shares the processor's lock, so a successor waits until it has killed the workers.
    """

    def __init__(self, lock_fd: int) -> None:
        self._lock_fd = lock_fd
        # Nothing is written to it. It closes once both this process and the guard are dead.
        self.lifeline, self._lifeline_held = os.pipe()
        self._marks: dict[int, int] = {}
        self._until: float | None = None
        self._process = self._start()

    @property
    def pids(self) -> set[int]:
        """Return the ids of the guard and of all workers, which are the processor's children."""
        return {self._process.pid, *self._marks}

    def add(self, pid: int, mark: int) -> None:
        self._marks[pid] = mark
        self._send(f"+{pid} {mark}")

    def remove(self, pid: int) -> None:
        self._marks.pop(pid, None)
        self._send(f"-{pid}")

    def allow_until(self, instant: float) -> None:
        """Have the workers killed at this monotonic time, unless a later call extends it."""
        self._until = instant
        self._send(f"={instant}")

    def restart_if_dead(self) -> None:
        if self._process.poll() is not None:
            self._close_input()
            self._process = self._start()
            for pid, mark in self._marks.items():
                self._send(f"+{pid} {mark}")
            if self._until is not None:
                self._send(f"={self._until}")

    def close(self) -> None:
        self._close_input()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            # The package's path follows a reload into a new release, unlike a module's file.
            [sys.executable, "-P", os.path.join(worker.__path__[0], "guard.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=[self._lock_fd, self._lifeline_held],
            start_new_session=True,
            env=without_systemd(),
        )

    def _send(self, command: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{command}\n".encode())

    def _close_input(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
