"""Lets the main thread wait for workers, signals and other threads at once."""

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
    """Calls back when a file descriptor is ready, a signal has come, or another thread asks.

    asyncio would not do: the daemon must check its lease after each wait, before any callback.
    """

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._watched: dict[int, int] = {}
        self._calls: deque[Callback] = deque()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self.watch(self._wakeup_reader.fileno(), self._clear_wakeups)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)

    def on_signal(self, number: int, callback: Callback) -> None:
        signal.signal(number, lambda *_: self.call(callback))

    def call(self, callback: Callback) -> None:
        """Have the main thread call it. Any thread may ask."""
        self._calls.append(callback)
        self.wake()

    def wake(self) -> None:
        """End the main thread's wait. Any thread may ask."""
        with contextlib.suppress(BlockingIOError):
            self._wakeup_writer.send(b".")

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
        """Wait for something to happen, call `first`, and then make the callbacks."""
        ready = self._selector.select(max(0, min(until - monotonic(), _LONGEST_WAIT)))
        first()
        for key, _ in ready:
            if key.fd in self._watched:
                key.data()
        for _ in range(len(self._calls)):
            self._calls.popleft()()

    def _clear_wakeups(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)
