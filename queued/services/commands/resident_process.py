"""Runs one process of a resident command, and exchanges lines with it through two named pipes.

The pipes are named so that any language can open them as files. This side holds both ends of
each. So it can tell, after the process has ended, whether that had read the last line.
"""

import contextlib
import os
import select
import subprocess
from collections import deque
from collections.abc import Mapping
from math import inf
from time import monotonic

import psutil

from queued.services.commands import lines
from queued.services.commands.folder import private_folder
from queued.services.commands.streams import CommandStreams

_READ_BYTES = 1 << 16
# How long a process may take to exit once its input has ended.
_EXIT_SECONDS = 5.0
# How often to look for the exit of a process that has closed its streams.
_EXIT_CHECK_SECONDS = 0.005


class Exited(Exception):
    """The process has ended, and has left no line to read."""


class ResidentProcess:
    """Holds a running program. What it prints goes to whichever `streams` the caller gives."""

    def __init__(self, arguments: list[str], folder: str, env: Mapping[str, str]) -> None:
        """Start the program, or raise OSError."""
        with contextlib.ExitStack() as stack:
            private = stack.enter_context(private_folder())
            paths = {"QUEUED_INPUT": private / "input", "QUEUED_OUTPUT": private / "output"}
            pipes = []
            for path in paths.values():
                os.mkfifo(path, 0o600)
                pipes.append(stack.enter_context(open(path, "r+b", buffering=0)))
                os.set_blocking(pipes[-1].fileno(), False)
            self._popen = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=folder,
                env={**os.environ, **env, **{name: str(path) for name, path in paths.items()}},
                bufsize=0,
            )
            stack.enter_context(self._popen)
            self._resources = stack.pop_all()
        assert self._popen.stdout and self._popen.stderr
        self._input, self._output = pipes[0], pipes[1].fileno()
        self._printing = {
            self._popen.stdout.fileno(): "stdout",
            self._popen.stderr.fileno(): "stderr",
        }
        # The output is polled first, so that all that was printed before a line is seen with it.
        self._poll = select.poll()
        for fd in self._output, *self._printing:
            self._poll.register(fd, select.POLLIN)
        self._unsent = memoryview(b"")
        self._lines: deque[bytearray] = deque()
        self._unfinished_line = bytearray()

    @property
    def exit_code(self) -> int | None:
        return self._popen.poll()

    @property
    def has_unread_output(self) -> bool:
        return bool(self._lines or self._unfinished_line)

    def has_unread_input(self) -> bool:
        """Tell whether the process has left some of the last line unread. It must have ended."""
        return bool(self._unsent or self._input.read(1))

    def memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return int(psutil.Process(self._popen.pid).memory_info().rss)
        return 0

    def send(self, text: str) -> None:
        """Write a line. `receive` writes what does not fit into the pipe now."""
        self._unsent = memoryview(f"{text}\n".encode())
        self._poll.register(self._input, select.POLLOUT)
        self._write()

    def receive(self, streams: CommandStreams, give_up: float = inf) -> bytearray:
        """Return the next line. Raises Exited, TimeoutError, or InvalidInput if it is too long."""
        has_exited = False
        while not self._lines:
            wait = streams.check_seconds if self._printing else _EXIT_CHECK_SECONDS
            has_read = self._transfer(streams, 0 if has_exited else wait)
            if not self._lines:
                if has_exited and not has_read:
                    raise Exited
                if monotonic() > give_up:
                    raise TimeoutError
                has_exited = self.exit_code is not None
                streams.report_if_due()
        return self._lines.popleft()

    def stop(self, streams: CommandStreams) -> None:
        """End the process's input, which tells it to exit, and kill it if it does not."""
        with contextlib.suppress(KeyError):
            self._poll.unregister(self._input)
        self._poll.unregister(self._output)
        self._input.close()
        give_up = monotonic() + _EXIT_SECONDS
        while self.exit_code is None and monotonic() < give_up:
            self._transfer(streams, _EXIT_CHECK_SECONDS)
        self.kill()
        self._transfer(streams, 0)
        self._resources.close()

    def kill(self) -> None:
        """Kill the process with what it has started, unless it has ended."""
        if self.exit_code is None:
            started = []
            with contextlib.suppress(psutil.Error):
                started = psutil.Process(self._popen.pid).children(recursive=True)
            self._popen.kill()
            for each in started:
                with contextlib.suppress(psutil.Error):
                    each.kill()
            self._popen.wait()

    def _transfer(self, streams: CommandStreams, seconds: float) -> bool:
        """Wait so long to read or write, and tell whether QUEUED_OUTPUT had anything."""
        has_read = False
        for fd, _ in self._poll.poll(seconds * 1000):
            if fd == self._output:
                self._add_output(os.read(fd, _READ_BYTES))
                has_read = True
            elif fd not in self._printing:
                self._write()
            elif chunk := os.read(fd, _READ_BYTES):
                streams.add(self._printing[fd], chunk)
            else:
                self._poll.unregister(fd)
                del self._printing[fd]
        return has_read

    def _write(self) -> None:
        self._unsent = self._unsent[self._input.write(self._unsent) or 0 :]
        if not self._unsent:
            self._poll.unregister(self._input)

    def _add_output(self, chunk: bytes) -> None:
        *line_ends, rest = chunk.split(b"\n")
        for line_end in line_ends:
            line, self._unfinished_line = self._unfinished_line + line_end, bytearray()
            if not lines.is_blank(line):
                self._lines.append(line)
        self._unfinished_line += rest
        lines.check_length(self._unfinished_line)
