"""Ports for throwaway servers."""

import random
import socket

# Below the range given to outgoing connections, so a stopped server finds its port still free.
_PORTS = range(20_000, 32_000)


def free_port() -> int:
    """A loopback port on which nothing listens."""
    while True:
        port = random.SystemRandom().choice(_PORTS)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
