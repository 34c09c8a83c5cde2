"""Runs the HTTP server for `queue web`."""

import logging
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from wsgiref.types import WSGIApplication

from waitress.server import create_server

from queued.logs import make_logger
from queued.logs.handler import StructlogHandler
from queued.model.errors import InvalidInput, QueuedError
from queued.web.access import is_loopback
from queued.web.app import MAX_REQUEST_BYTES

_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def check_address(host: str, allowed_hosts: Sequence[str], *, has_password: bool) -> list[str]:
    """Return the host names to answer to. Refuse to let other machines in without a password."""
    if is_loopback(host) and not allowed_hosts:
        return []
    if not has_password:
        flag = "--allow-host" if is_loopback(host) else f"--host {host}"
        raise InvalidInput(
            f"{flag} lets other machines read and change tasks; "
            "set a password in the environment variable QUEUED_WEB_PASSWORD"
        )
    return [*allowed_hosts, host, socket.gethostname()]


def serve(app: WSGIApplication, host: str, port: int, prefix: str) -> None:
    """Serve the application until SIGTERM or SIGINT."""
    log = make_logger()
    logging.getLogger().addHandler(StructlogHandler(lambda: log))
    # It warns whenever a request waits for a thread.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    prefix = f"/{prefix.strip('/')}".rstrip("/")
    listener = _listen(host, port)
    server = create_server(
        app,
        sockets=[listener],
        url_prefix=prefix,
        threads=8,
        ident="queued",
        # X-Forwarded-Proto marks the sender's cookies as secure. No other such header is read.
        clear_untrusted_proxy_headers=False,
        max_request_body_size=MAX_REQUEST_BYTES,
    )
    name = _EVERY_ADDRESS.get(host, host)
    authority = f"[{name}]" if ":" in name else name
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        log.info(
            "dashboard started", url=f"http://{authority}:{listener.getsockname()[1]}{prefix}/"
        )
        server.run()
    log.info("dashboard stopped")


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise QueuedError(
            f"cannot listen on {host}, port {port}: {cause}; choose another --host or --port"
        ) from None
