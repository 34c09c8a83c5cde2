"""One worker process, and the processor's end of its line."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from queued.processor.event_loop import EventLoop
from queued.processor.systemd import without_systemd
from queued.worker import protocol
from queued.worker.guard import end_group


class WorkerProcess:
    def __init__(self, loop: EventLoop, attend: Callable[[], None], lifeline: int) -> None:
        """`attend` is called when there may be something to read."""
        self.hung_up = False
        self._loop = loop
        self._attend = attend
        self._unread, self._unsent = bytearray(), bytearray()
        self._socket, theirs = socket.socketpair()
        self._pipe, their_pipe = os.pipe()
        ends = theirs.fileno(), their_pipe, lifeline
        try:
            # -P: a queue.py or signal.py in the current folder must not hide the standard one.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "queued.worker", *map(str, ends)],
                stdin=subprocess.DEVNULL,
                pass_fds=ends,
                start_new_session=True,
                env=without_systemd(),
            )
        except OSError:
            self._socket.close()
            os.close(self._pipe)
            raise
        finally:
            theirs.close()
            os.close(their_pipe)
        self.pid = self._process.pid
        self._socket.setblocking(False)
        os.set_blocking(self._pipe, False)
        loop.watch(self._socket.fileno(), self._on_socket)

    def send(self, message: Any) -> None:
        self._unsent += protocol.encode(message)
        self._flush()

    def read(self) -> list[Any]:
        with contextlib.suppress(BlockingIOError):
            # Bounded, so that a worker that never stops talking cannot keep us here.
            for _ in range(64):
                if not (chunk := os.read(self._pipe, 1 << 16)):
                    self._hang_up()
                    break
                self._unread += chunk
        return protocol.decode(self._unread)

    def listen(self, closely: bool) -> None:
        """Whether to be woken for each message, or only when it rings."""
        if closely and not self.hung_up:
            self._loop.watch(self._pipe, self._attend)
        else:
            self._loop.forget(self._pipe)

    def dismiss(self) -> None:
        """Let it end in good order."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        if self._process.returncode is None:
            end_group(self.pid)

    def ending(self) -> str | None:
        """How it ended. None while it lives."""
        if (code := self._process.poll()) is None:
            return None
        if code >= 0:
            return f"exited with status {code}"
        hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
        return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

    def memory(self) -> int:
        import psutil

        try:
            return int(psutil.Process(self.pid).memory_info().rss)
        except psutil.Error:
            return 0

    def close(self) -> None:
        """Once it has ended. What it started ends too."""
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        self._hang_up()
        self._socket.close()
        os.close(self._pipe)

    def _on_socket(self) -> None:
        if self._unsent:
            self._flush()
        try:
            if not self._socket.recv(4096):
                self._hang_up()
        except BlockingIOError:
            return
        except OSError:
            self._hang_up()
        self._attend()

    def _flush(self) -> None:
        if self.hung_up:
            return
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        self._loop.watch(self._socket.fileno(), self._on_socket, writing=bool(self._unsent))

    def _hang_up(self) -> None:
        self.hung_up = True
        self._loop.forget(self._socket.fileno())
        self._loop.forget(self._pipe)
