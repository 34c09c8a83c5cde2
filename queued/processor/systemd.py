"""Telling systemd that the processor is ready, alive or stopping."""

import contextlib
import os
import socket
from math import inf

_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


def without_systemd() -> dict[str, str]:
    """The environment for children, which must not speak for the unit."""
    return {name: value for name, value in os.environ.items() if name not in _VARIABLES}


class Systemd:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._interval = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6 / 3
        self._next_ping = 0.0 if self._address and self._interval else inf

    def say(self, state: str) -> None:
        if self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line,
            ):
                line.setblocking(False)
                line.sendto(state.encode(), self._address)

    def ping(self, now: float) -> float:
        """Returns when to call it again."""
        if self._next_ping <= now:
            self.say("WATCHDOG=1")
            self._next_ping = now + self._interval
        return self._next_ping
