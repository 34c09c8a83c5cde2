"""The worker's end of the line to its processor."""

import os
import threading
from typing import Any

from queued.logs import make_logger
from queued.model.batch import MetaUpdate, TaskUpdate
from queued.worker import protocol

# Less than a pipe holds: past this, the processor must be reading.
_PIPE_ROOM = 48 * 1024


class ProcessorChannel:
    def __init__(self, socket_fd: int, pipe_fd: int) -> None:
        self.quiet = False
        self._socket, self._pipe = socket_fd, pipe_fd
        self._buffer = bytearray()
        self._unheard = 0
        self._logger: Any = None
        # A service's threads may all use its task.
        self._sending, self._asking = threading.Lock(), threading.Lock()
        os.set_inheritable(socket_fd, False)
        os.set_inheritable(pipe_fd, False)

    def receive(self) -> Any:
        """None once the processor has closed the line."""
        while not (messages := protocol.decode(self._buffer)):
            try:
                chunk = os.read(self._socket, 1 << 18)
            except ConnectionError:
                return None
            if not chunk:
                return None
            self._buffer += chunk
        return messages[0]

    def send(self, *message: Any) -> None:
        data = protocol.encode(message)
        with self._sending:
            self._unheard += len(data)
            if self._unheard > _PIPE_ROOM:
                self.ring()
            while data:
                data = data[os.write(self._pipe, data) :]

    def ring(self) -> None:
        self._unheard = 0
        os.write(self._socket, b".")

    def ask(self, question: str, *arguments: Any) -> Any:
        with self._asking:
            self.send(protocol.QUESTION, question, *arguments)
            self.ring()
            return self.receive()

    def note(self, note: TaskUpdate) -> None:
        self.send(protocol.META if isinstance(note, MetaUpdate) else protocol.PROGRESS, *note)

    def logger(self) -> Any:
        if self._logger is None:
            self._logger = make_logger(quiet=self.quiet)
        return self._logger
