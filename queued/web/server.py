"""Runs the HTTP server for `queue web`, and keeps its password."""

import logging
import secrets
import signal
import socket
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from wsgiref.types import WSGIApplication

from waitress.server import create_server

from queued.errors import ConfigError, InvalidInput, QueuedError
from queued.logs import make_logger
from queued.logs.handler import StructlogHandler
from queued.private_files import create_file, create_folder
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


def stored_password(file: Path) -> str:
    """Return the password in this file. If there is no file, first make one with a random one."""
    try:
        create_folder(file.parent)
        create_file(file, secrets.token_urlsafe().encode(), 0o600)
        password, mode = file.read_text(errors="replace").strip(), file.stat().st_mode
    except OSError as error:
        raise ConfigError(
            f"cannot keep the dashboard's password in {file}: {error.strerror}; check state_dir "
            "and its owner, or set QUEUED_WEB_PASSWORD"
        ) from None
    if not password or mode & (stat.S_IROTH | stat.S_IWOTH):
        fault = "is open to every user" if password else "is empty"
        raise ConfigError(f"{file} {fault}; delete it to get a new password")
    return password


def serve(
    app: WSGIApplication, host: str, port: int, prefix: str, announce: Callable[[str], None]
) -> None:
    """Serve the application until SIGTERM or SIGINT. `announce` is given its URL at the start."""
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
        # The access checks read a proxy's headers, but never take one as proof of who is asking.
        clear_untrusted_proxy_headers=False,
        max_request_body_size=MAX_REQUEST_BYTES,
    )
    name = _EVERY_ADDRESS.get(host, host)
    authority = f"[{name}]" if ":" in name else name
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        url = f"http://{authority}:{listener.getsockname()[1]}{prefix}/"
        announce(url)
        log.info("dashboard started", url=url)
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
