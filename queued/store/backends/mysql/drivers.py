"""Opens connections with PyMySQL or mysqlclient, and hides how the two differ."""

import contextlib
import os
import socket
import ssl
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from inspect import signature
from typing import Any

from sqlalchemy import URL

from queued.model.errors import ConfigError

# By SQLAlchemy's name for the driver: its module, and what installs that.
_PACKAGES = {"pymysql": ("pymysql", "'queued[mysql]'"), "mysqldb": ("MySQLdb", "mysqlclient")}
_CONNECT_SECONDS = 5
# Without these, a dead peer is noticed only after minutes or hours.
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 30_000,
}


def load(url: URL) -> Any:
    """Import the driver that a URL names."""
    module, package = _PACKAGES[url.get_driver_name()]
    try:
        return import_module(module)
    except ImportError:
        raise ConfigError(
            f"MySQL and MariaDB need a driver that is not installed; run: pip install {package}"
        ) from None


def connect(url: URL, **defaults: Any) -> Any:
    """Open a driver connection, whose row counts are of rows matched and not of rows changed."""
    driver = load(url)
    _, given = url.get_dialect()(dbapi=driver).create_connect_args(url)  # type: ignore[call-arg]
    options = {"connect_timeout": _CONNECT_SECONDS, **defaults, **given, "charset": "utf8mb4"}
    try:
        if url.get_driver_name() == "mysqldb":
            return driver.connect(**options)
        return _connect_pymysql(driver, options)
    except TypeError as error:
        raise ConfigError(f"the driver does not take an option in database_url: {error}") from None
    except (OSError, RuntimeError) as error:  # A certificate, or a way to log in that is missing.
        raise driver.OperationalError(0, str(error)) from None


def _connect_pymysql(driver: Any, options: dict[str, Any]) -> Any:
    signature(driver.Connection).bind(**options)
    # Its connect_timeout does not cover the server's greeting.
    waiting = {"read_timeout": options["connect_timeout"]}
    connection = _pymysql_class(driver)(**options | waiting)
    connection._read_timeout = options.get("read_timeout")
    return connection


@cache
def _pymysql_class(driver: Any) -> Any:
    class Connection(driver.Connection):  # type: ignore[misc]
        """Spares each connection the 50 ms that it takes to load certificates it will not check."""

        def _create_ssl_ctx(self, options: Any) -> Any:
            if options:
                return super()._create_ssl_ctx(options)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            return context

    return Connection


def plain_cursor(connection: Any) -> Any:
    """Open a cursor that returns tuples, whatever the connection's default is."""
    is_pymysql = hasattr(connection, "_sock")
    return connection.cursor(import_module("pymysql" if is_pymysql else "MySQLdb").cursors.Cursor)


def file_number(connection: Any) -> int | None:
    """Return the number of a connection's socket, or None if the driver has closed it."""
    if not connection.open:
        return None
    number: int = getattr(connection, "_sock", connection).fileno()
    return number if number >= 0 else None


def notice_dead_peers(connection: Any) -> None:
    with contextlib.suppress(OSError), _socket_of(connection) as duplicate:  # It may not be TCP.
        duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):
                duplicate.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def shut_down(connection: Any) -> None:
    """Make whatever waits on a connection's socket fail."""
    with contextlib.suppress(OSError), _socket_of(connection) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _socket_of(connection: Any) -> Iterator[socket.socket]:
    if (number := file_number(connection)) is None:
        raise ConnectionError
    with socket.socket(fileno=os.dup(number)) as duplicate:
        yield duplicate
