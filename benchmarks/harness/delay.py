"""A loopback proxy that makes a server seem far away, in a process of its own.

It holds back each reply for the whole round trip. To both ends that looks like half the delay each
way, and it takes half as many timers.
"""

import asyncio
import contextlib
import selectors
import socket
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness.processes import environment

HOST = "127.0.0.1"


@contextlib.contextmanager
def delayed(server_port: int, round_trip: float) -> Iterator[int]:
    """Yield a port that leads to the server's, with `round_trip` seconds added to each exchange."""
    with socket.create_server((HOST, 0)) as listener:
        arguments = map(str, [listener.fileno(), server_port, round_trip])
        command = [sys.executable, "-m", __name__, *arguments]
        with subprocess.Popen(command, env=environment(), pass_fds=[listener.fileno()]) as proxy:
            try:
                yield listener.getsockname()[1]
            finally:
                proxy.kill()


class Relay(asyncio.Protocol):
    """Passes on what one socket receives, and its closing, after a delay."""

    def __init__(self, target: asyncio.Transport, delay: float) -> None:
        self._target = target
        self._delay = delay
        self._loop = asyncio.get_running_loop()

    def data_received(self, data: bytes) -> None:
        if self._delay:
            self._loop.call_later(self._delay, self._target.write, data)
        else:
            self._target.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._loop.call_later(self._delay, self._target.close)


async def _serve(listener: socket.socket, server_port: int, round_trip: float) -> None:
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    while True:
        accepted, _ = await loop.sock_accept(listener)
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The server says nothing until the client has, so nothing is lost before its relay is set.
        server, _ = await loop.create_connection(asyncio.Protocol, HOST, server_port)
        client, _ = await loop.connect_accepted_socket(lambda to=server: Relay(to, 0), accepted)
        server.set_protocol(Relay(client, round_trip))


if __name__ == "__main__":
    descriptor, port, seconds = sys.argv[1:]
    # select() times to the microsecond, where epoll rounds up to the millisecond.
    asyncio.SelectorEventLoop(selectors.SelectSelector()).run_until_complete(
        _serve(socket.socket(fileno=int(descriptor)), int(port), float(seconds))
    )
