"""The main thread's wait: for workers, signals and other threads."""

import contextlib
import selectors
import signal
import socket
from collections import deque
from collections.abc import Callable
from time import monotonic

Callback = Callable[[], None]

_LONGEST_WAIT = 60.0


class EventLoop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._watched: dict[int, int] = {}
        self._calls: deque[Callback] = deque()
        self._ear, self._bell = socket.socketpair()
        self._ear.setblocking(False)
        self._bell.setblocking(False)
        self.watch(self._ear.fileno(), self._hear)
        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)

    def on_signal(self, number: int, callback: Callback) -> None:
        signal.signal(number, lambda *_: self.call(callback))

    def call(self, callback: Callback) -> None:
        """From any thread: have the main thread call it."""
        self._calls.append(callback)
        with contextlib.suppress(BlockingIOError):
            self._bell.send(b".")

    def watch(self, fd: int, callback: Callback, *, writing: bool = False) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if writing else 0)
        if self._watched.get(fd) != events:
            change = self._selector.modify if fd in self._watched else self._selector.register
            change(fd, events, callback)
            self._watched[fd] = events

    def forget(self, fd: int) -> None:
        if self._watched.pop(fd, None):
            self._selector.unregister(fd)

    def wait(self, until: float, first: Callback = lambda: None) -> None:
        """Wait for something to happen, call `first`, and then see to it."""
        ready = self._selector.select(max(0, min(until - monotonic(), _LONGEST_WAIT)))
        first()
        for key, _ in ready:
            if key.fd in self._watched:
                key.data()
        for _ in range(len(self._calls)):
            self._calls.popleft()()

    def _hear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._ear.recv(4096)
