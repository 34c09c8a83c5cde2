"""Tells systemd that the processor is ready, alive, reloading or stopping."""

import contextlib
import os
import socket
import time
from math import inf

_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
# Enough to store the last outcomes, stop the workers and send the last messages.
_EXIT_SECONDS = 15
# Enough for a worker to start before its imports, and to be ended if they hang.
_WORKER_SECONDS = 30


def without_systemd() -> dict[str, str]:
    """Return the environment for child processes, which must not notify systemd themselves."""
    return {name: value for name, value in os.environ.items() if name not in _VARIABLES}


class Systemd:
    """Sends sd_notify messages. Outside a unit of `Type=notify` it does nothing."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._interval = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6 / 3
        self._next_ping = 0.0 if self._address and self._interval else inf
        self._is_stopping = False

    def say_reloading(self) -> None:
        """Say that a reload has begun. A unit of `Type=notify-reload` then waits for READY=1."""
        self.say(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def say_loading(self, seconds: float) -> None:
        """Extend the time limit of a start or a reload, whose imports may take so many seconds."""
        self.say(f"EXTEND_TIMEOUT_USEC={(seconds + _WORKER_SECONDS) * 1e6:.0f}")

    def say_stopping(self, seconds: float = 0) -> None:
        """Say that the processor exits once its tasks have had so many more seconds.

        This starts systemd's stop timeout, so it must not be said while a task may run for longer.
        """
        self.say(f"STOPPING=1\nEXTEND_TIMEOUT_USEC={(seconds + _EXIT_SECONDS) * 1e6:.0f}")
        self._is_stopping = True

    def say(self, state: str) -> None:
        if self._address and (state == "WATCHDOG=1" or not self._is_stopping):
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
            ):
                sender.setblocking(False)
                sender.sendto(state.encode(), self._address)

    def ping(self, now: float) -> float:
        """Ping the watchdog if that is due, and return when it next is."""
        if self._next_ping <= now:
            self.say("WATCHDOG=1")
            self._next_ping = now + self._interval
        return self._next_ping
