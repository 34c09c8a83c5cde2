"""Starts, kills and reaps the processor's child processes, and moves their messages."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Container

from queued.processor.deploy.systemd import without_systemd
from queued.processor.event_loop import EventLoop
from queued.services.commands.folder import delete_abandoned_folders
from queued.worker import protocol
from queued.worker.guard import kill_worker, mark_worker
from queued.worker.stacks import STACK_SIGNAL


class WorkerProcess:
    """Starts a worker process, and exchanges messages with it without ever blocking."""

    def __init__(self, loop: EventLoop, on_readable: Callable[[], None], lifeline: int) -> None:
        self.hung_up = False
        self._is_garbled = False
        self._loop = loop
        self._on_readable = on_readable
        self._unread = bytearray()
        self._unsent = bytearray()
        self._socket, theirs = socket.socketpair()
        self._pipe, their_pipe = os.pipe()
        self._stacks, their_stacks = os.pipe()
        for fd in self._stacks, their_stacks:
            os.set_blocking(fd, False)
        ends = theirs.fileno(), their_pipe, their_stacks, lifeline
        try:
            # -P: a queue.py or signal.py in the current folder must not hide the standard one.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "queued.worker", *map(str, ends)],
                stdin=subprocess.DEVNULL,
                pass_fds=ends,
                start_new_session=True,
                env=without_systemd(),
            )
        except OSError:
            self._socket.close()
            os.close(self._pipe)
            os.close(self._stacks)
            raise
        finally:
            theirs.close()
            os.close(their_pipe)
            os.close(their_stacks)
        self._process = ProcessTree(process)
        self.pid = process.pid
        self.mark = self._process.mark
        self._socket.setblocking(False)
        os.set_blocking(self._pipe, False)
        loop.watch(self._socket.fileno(), self._on_socket)

    def send(self, message: protocol.ToWorker) -> None:
        self._unsent += protocol.encode(message)
        self._flush()

    def read(self) -> list[protocol.Message | protocol.BadFrame]:
        if self._is_garbled:
            return []
        with contextlib.suppress(BlockingIOError):
            # The limit keeps a worker that writes without pause from stalling the processor.
            for _ in range(64):
                if not (chunk := os.read(self._pipe, 1 << 16)):
                    self._hang_up()
                    break
                self._unread += chunk
        return protocol.decode(self._unread)

    def stop_reading(self) -> None:
        """Ignore all that the worker has written and will write."""
        self._is_garbled = True
        self._hang_up()

    def watch_pipe(self, enabled: bool) -> None:
        """Choose whether every message wakes the processor, or only a byte on the socket."""
        if enabled and not self.hung_up:
            self._loop.watch(self._pipe, self._on_readable)
        else:
            self._loop.forget(self._pipe)

    def end_input(self) -> None:
        """Close the socket for writing, which tells the worker to exit."""
        self._process.is_exit_expected = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        self._process.kill()

    def ask_for_stacks(self) -> None:
        self.read_stacks()
        self._process.send_signal(STACK_SIGNAL)

    def read_stacks(self) -> bytes:
        """Return what the worker has written of its stacks since the last call."""
        try:
            return os.read(self._stacks, 1 << 16)
        except BlockingIOError:
            return b""

    def exit_reason(self) -> str | None:
        """Describe how the process ended. Return None while it is alive."""
        if (code := self._process.poll()) is None:
            return None
        if code >= 0:
            return f"exited with status {code}"
        hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
        return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

    def memory(self) -> int:
        """Return the resident size in bytes."""
        import psutil

        try:
            return int(psutil.Process(self.pid).memory_info().rss)
        except psutil.Error:
            return 0

    def close(self) -> None:
        """Close the dead worker's socket and pipe, and delete its commands' files."""
        delete_abandoned_folders()
        self._hang_up()
        self._socket.close()
        os.close(self._pipe)
        os.close(self._stacks)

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
        self._on_readable()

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


class ProcessTree:
    """Controls a new worker, which leads its own session, and every process that it starts.

    Signals are sent only before the worker is reaped, because its id may be reused afterwards.
    """

    def __init__(self, worker: "subprocess.Popen[bytes]") -> None:
        self.pid = worker.pid
        # Set it once the worker has been told to exit.
        self.is_exit_expected = False
        self._worker = worker
        self.mark = mark_worker(self.pid)

    def kill(self) -> None:
        if self._worker.returncode is None:
            kill_worker(self.pid, self.mark)

    def send_signal(self, number: int) -> None:
        if self._worker.returncode is None:
            os.kill(self.pid, number)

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
