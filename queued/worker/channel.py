"""Connects a worker to its processor."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable
from itertools import count
from select import PIPE_BUF
from typing import Any

from queued.domain.batch import TaskUpdate
from queued.domain.requests import Request
from queued.domain.task_log import Logged
from queued.errors import QueuedError
from queued.logs import make_logger
from queued.worker import protocol


class ProcessorChannel:
    """Sends a worker's messages, and is the only reader of its socket. Any thread may use it.

    It has no thread of its own, which would delay every batch. One of the threads that wait for a
    message reads the socket, and sorts what arrives for the others.
    """

    def __init__(self, socket_fd: int, pipe_fd: int) -> None:
        self.quiet = False
        self.keeps_logs = True
        self._socket = socket_fd
        self._pipe = pipe_fd
        self._logger: Any = None
        self._request_ids = count(1)
        self._sending = threading.RLock()
        self._is_sending = False
        self._room = select.poll()
        self._room.register(pipe_fd, select.POLLOUT)
        # The condition protects the attributes below it.
        self._arrival = threading.Condition()
        self._buffer = bytearray()
        self._instructions: deque[object] = deque()
        self._replies: dict[int, Any] = {}
        self._on_reply: dict[int, Callable[[Any], None]] = {}
        self._is_reading = False
        self._is_closed = False
        os.set_inheritable(socket_fd, False)
        os.set_inheritable(pipe_fd, False)
        os.set_blocking(pipe_fd, False)

    def receive(self) -> object:
        """Wait for the next message that is not a reply. Return None once the socket is closed."""
        if self._wait_until(lambda: bool(self._instructions)):
            return self._instructions.popleft()
        return None

    def stays_silent(self, seconds: float) -> bool:
        """Wait so long for a message, without taking it, and tell whether none has come."""
        arrival = select.poll()
        arrival.register(self._socket, select.POLLIN)
        return not (self._instructions or arrival.poll(seconds * 1000))

    def send(self, message: protocol.FromWorker) -> None:
        """Write a message, which the processor reads when it is next awake."""
        data = protocol.encode(message)
        with self._sending:
            if self._is_sending:  # A signal handler or a finalizer has interrupted this thread.
                return
            is_atomic = len(data) <= PIPE_BUF
            try:
                self._is_sending = True
                while data:
                    try:
                        data = data[os.write(self._pipe, data) :]
                    except BlockingIOError:  # The pipe is full.
                        self._wake_processor()
                        self._room.poll()
            except BaseException:
                if is_atomic:
                    raise
                # A signal handler has raised, and the processor would wait for the frame's rest.
                os._exit(1)
            finally:
                self._is_sending = False

    def send_and_wake(self, message: protocol.FromWorker) -> None:
        self.send(message)
        self._wake_processor()

    def ask(self, request: Request) -> Any:
        request_id = next(self._request_ids)
        self.send_and_wake(request._replace(request_id=request_id))
        if not self._wait_until(lambda: request_id in self._replies):
            raise QueuedError(f"cannot read about task {request.task_id}: its worker is stopping")
        return self._replies.pop(request_id)

    def ask_then(self, request: Request, on_reply: Callable[[Any], None]) -> None:
        """Send a request, and have whichever thread reads the answer pass it to `on_reply`."""
        request_id = next(self._request_ids)
        self._on_reply[request_id] = on_reply
        self.send_and_wake(request._replace(request_id=request_id))

    def update(self, update: TaskUpdate) -> None:
        self.send(update)

    def flush(self) -> None:
        """Do nothing: each update has been sent."""

    def keep(self, logged: Logged) -> None:
        self.send(logged)

    def logger(self) -> Any:
        if self._logger is None:
            self._logger = make_logger(quiet=self.quiet)
        return self._logger

    def _wake_processor(self) -> None:
        os.write(self._socket, b".")

    def _wait_until(self, has_arrived: Callable[[], bool]) -> bool:
        """Read, or wait for the thread that does. Return False if the socket closes first."""
        with self._arrival:
            while not (has_arrived() or self._is_closed):
                if self._is_reading:
                    self._arrival.wait()
                else:
                    self._route(self._read())
            return has_arrived()

    def _read(self) -> bytes:
        """Wait for bytes from the socket, with the condition's lock released meanwhile."""
        self._is_reading = True
        self._arrival.release()
        try:
            return os.read(self._socket, 1 << 18)
        except ConnectionError:
            return b""
        finally:
            self._arrival.acquire()
            self._is_reading = False
            self._arrival.notify_all()

    def _route(self, chunk: bytes) -> None:
        self._is_closed = not chunk
        self._buffer += chunk
        for message in protocol.decode(self._buffer):
            if isinstance(message, protocol.Reply):
                if on_reply := self._on_reply.pop(message.request_id, None):
                    on_reply(message.value)
                else:
                    self._replies[message.request_id] = message.value
            elif isinstance(message, protocol.BadFrame):
                self._is_closed = True
            else:
                self._instructions.append(message)
