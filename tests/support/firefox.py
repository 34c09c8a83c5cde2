"""Drives Debian's Firefox through Marionette, its own protocol of JSON over a socket."""

import contextlib
import itertools
import json
import socket

from tests.support.ports import free_port
from tests.support.programs import require_program
from tests.support.waiting import wait_until

_ELEMENT = "element-6066-11e4-a52e-4f735466cecf"


class Firefox:
    """A headless browser with a profile of its own, which runs until the project ends."""

    def __init__(self, project):
        port = free_port()
        preferences = {
            "marionette.port": port,
            # Its own background requests go to a closed port. Loopback is never proxied.
            "network.proxy.type": 1,
            **{f"network.proxy.{scheme}": "127.0.0.1" for scheme in ("http", "ssl")},
            **{f"network.proxy.{scheme}_port": free_port() for scheme in ("http", "ssl")},
            "network.proxy.failover_direct": False,
        }
        lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in preferences.items())
        profile = project.write("firefox/user.js", "".join(lines)).parent
        options = ["--headless", "--marionette", "--no-remote", "--profile", profile]
        project.spawn(*options, program=require_program("firefox-esr"), env={"HOME": str(profile)})
        connection = wait_until(lambda: _connect(port), "Firefox to listen", timeout=90)
        with connection:
            self._stream = connection.makefile("rwb")
        self._numbers = itertools.count()
        self._read()
        self.call("NewSession", timeouts={"implicit": 30_000})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stream.close()

    def call(self, command, **parameters):
        body = json.dumps([0, next(self._numbers), f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(body), body))
        self._stream.flush()
        _, _, error, result = self._read()
        assert error is None, error
        return (result or {}).get("value")

    def click(self, selector):
        element = self.call("FindElement", using="css selector", value=selector)
        self.call("ElementClick", id=element[_ELEMENT])

    def evaluate(self, expression):
        return self.call("ExecuteScript", script=f"return {expression}", args=[])

    def _read(self):
        length = b"".join(itertools.takewhile(bytes.isdigit, iter(self._next_byte, b"")))
        return json.loads(self._stream.read(int(length)))

    def _next_byte(self):
        return self._stream.read(1)


def _connect(port):
    with contextlib.suppress(ConnectionRefusedError):
        return socket.create_connection(("127.0.0.1", port), timeout=90)
