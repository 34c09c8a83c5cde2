"""Wakes processors when another connection has committed to the SQLite file."""

from __future__ import annotations

import hashlib
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property
from threading import Event
from typing import TYPE_CHECKING

from sqlalchemy import URL

from queued.store.backends.notifier import Notifier

if TYPE_CHECKING:
    from queued.store.backends.sqlite.backend import SQLite

# With the socket, polling is only for writers that send nothing to it.
_POLL_INTERVAL = 0.01
_POLL_INTERVAL_WITH_SOCKET = 0.1


class SQLiteNotifier(Notifier):
    """Polls `data_version`, which every commit changes. A client's datagram cuts the wait short."""

    can_listen = True

    def __init__(self, backend: SQLite) -> None:
        self._backend = backend

    def listen(self, wake: Callable[[str], None], stop: Event, direct_url: URL | None) -> None:
        with closing(self._backend.connect()) as connection, _datagram_socket() as receiver:
            receiver.settimeout(_POLL_INTERVAL)
            with suppress(OSError):  # It is not Linux, or another processor has the address.
                receiver.bind(self._address)
                receiver.settimeout(_POLL_INTERVAL_WITH_SOCKET)
            seen = None
            while not stop.is_set():
                version = connection.execute("PRAGMA data_version").fetchone()
                if version != seen:
                    seen = version
                    wake("")
                with suppress(TimeoutError):
                    receiver.recv(1)

    def committed(self) -> None:
        with suppress(OSError), _datagram_socket() as sender:
            sender.sendto(b".", socket.MSG_DONTWAIT, self._address)

    @cached_property
    def _address(self) -> bytes:
        """Name the socket in Linux's abstract namespace, so that it leaves no file behind."""
        return b"\0queued " + hashlib.sha256(bytes(self._backend.path.resolve())).digest()


def _datagram_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
