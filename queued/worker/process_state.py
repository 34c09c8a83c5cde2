"""Putting back what a service may have done to its process, before its neighbour runs."""

import contextlib
import fcntl
import os
import select
import signal
import sys
from typing import Any

_STREAMS = {"stdin": 0, "stdout": 1, "stderr": 2}


class ProcessState:
    def __init__(self) -> None:
        self._copies = {fd: os.dup(fd) for fd in _STREAMS.values()}
        self._folder = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        self._closed = select.poll()
        for fd in self._copies:
            self._closed.register(fd, 0)
        self._forked = False
        self._streams: tuple[Any, ...] = ()
        self._restore_streams()
        os.register_at_fork(after_in_child=self._note_fork)

    def after_task(self) -> None:
        """Only what would make the next task fail: this runs thousands of times a second."""
        if self._forked:
            os._exit(0)  # A service's forked child has returned, and must not go on as a worker.
        os.fchdir(self._folder)
        if self._closed.poll(0) or not self._streams_intact():
            self._restore_descriptors()
            self._restore_streams()

    def after_batch(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._restore_descriptors()

    def _streams_intact(self) -> bool:
        stdin, stdout, stderr = self._streams
        if sys.stdin is not stdin or sys.stdout is not stdout or sys.stderr is not stderr:
            return False
        try:
            return not (stdin.closed or stdout.closed or stderr.closed)
        except ValueError:  # detached
            return False

    def _restore_descriptors(self) -> None:
        for fd, copy in self._copies.items():
            os.dup2(copy, fd)

    def _restore_streams(self) -> None:
        self._streams = tuple(
            open(fd, "w" if fd else "r", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            for fd in _STREAMS.values()
        )
        for name, stream in zip(_STREAMS, self._streams, strict=True):
            setattr(sys, name, stream)

    def _note_fork(self) -> None:
        self._forked = True


def die_with(lifeline: int) -> None:
    """Backs the guard up on Linux, for when it is killed together with the processor.

    To die with the processor alone would orphan our descendants before the guard can find them.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            # Opened anew, because an open file signals only one process.
            fd = os.open(f"/proc/self/fd/{lifeline}", os.O_RDONLY | os.O_NONBLOCK)
            fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
    os.close(lifeline)
