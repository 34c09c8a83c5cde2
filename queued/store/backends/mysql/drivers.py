"""Opens connections with PyMySQL or mysqlclient, and hides how the two differ."""

import configparser
import contextlib
import os
import re
import socket
import ssl
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine
from sqlalchemy.util import asbool

from queued.errors import ConfigError
from queued.store.backends.engine_arguments import connect_arguments
from queued.store.backends.mysql import tls

# By SQLAlchemy's name for the driver: its module, and what installs that.
_PACKAGES = {"pymysql": ("pymysql", "'queued[mysql]'"), "mysqldb": ("MySQLdb", "mysqlclient")}
_CONNECT_SECONDS = 5
_FOUND_ROWS = 2
_FIXED = {"charset": "utf8mb4", "use_unicode": True}
_SYNONYMS = {"db": "database", "passwd": "password", "username": "user"}
# The options that every driver has, and that say where to connect and as whom.
_LOGIN = {
    *("host", "port", "unix_socket", "user", "password", "database"),
    *("read_default_file", "read_default_group", "connect_timeout", "server_public_key"),
}
# A URL has only text.
_TYPES: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(
        ("port", "client_flag", "connect_timeout", "read_timeout", "write_timeout"), int
    ),
    **dict.fromkeys(("compress", "local_infile", "multi_statements"), asbool),
}
# Without these, a dead peer is noticed only after minutes or hours.
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 30_000,
}

_OPTION_LINE = re.compile(r"""(?:loose[-_])?([\w-]+)\s*(?:[=:]\s*(["']?)(.*?)\2)?(?:\s+#.*)?""")


def load(url: URL) -> Any:
    """Import the driver that a URL names."""
    module, package = _PACKAGES[url.get_driver_name()]
    try:
        return import_module(module)
    except ImportError:
        raise ConfigError(
            f"MySQL and MariaDB need a driver that is not installed; run: pip install {package}"
        ) from None


def database_of(url: URL) -> str | None:
    """Return the database that a URL names: in an option, in its path, or in an option file."""
    options = _options_of(url)
    return options.get("database") or _from_option_file(options).get("database")


def connect(url: URL, **defaults: Any) -> Any:
    """Open a driver connection, whose row counts are of rows matched and not of rows changed."""
    return _connect(url, defaults | _options_of(url))


def connect_like(url: URL, engine: Engine) -> Any:
    """Open a connection with the address, login and TLS options of another driver's Engine."""
    theirs = _with_usual_names(connect_arguments(engine))
    return _connect(url, {k: v for k, v in theirs.items() if k in _LOGIN or tls.is_option(k)})


def _options_of(url: URL) -> dict[str, Any]:
    given = url.translate_connect_args(username="user") | _with_usual_names(url.query)
    try:
        return given | {name: read(given[name]) for name, read in _TYPES.items() if name in given}
    except (TypeError, ValueError) as error:
        raise ConfigError(f"an option in database_url has a wrong value: {error}") from None


def _with_usual_names(options: Mapping[str, Any]) -> dict[str, Any]:
    return {_SYNONYMS.get(name, name): value for name, value in options.items()}


def _connect(url: URL, given: dict[str, Any]) -> Any:
    driver = load(url)
    is_mysqlclient = url.get_driver_name() == "mysqldb"
    from_file = _from_option_file(given)
    # mysqlclient's library applies the rest of a file's TLS options by itself.
    usable = tls.is_known if is_mysqlclient else tls.is_option
    security = tls.Tls(
        {name: value for name, value in from_file.items() if usable(name)},
        {name: value for name, value in given.items() if tls.is_option(name)},
    )
    options = {name: value for name, value in given.items() if not tls.is_option(name)}
    options = {"connect_timeout": _CONNECT_SECONDS, **options, **_FIXED}
    options["client_flag"] = options.get("client_flag", 0) | _FOUND_ROWS
    try:
        security.check_files()
        if is_mysqlclient:
            connection = driver.connect(**options, **security.for_mysqlclient())
        else:
            options["password"] = options.get("password") or from_file.get("password", "")
            connection = _connect_pymysql(driver, options | security.for_pymysql())
        security.check_offered(connection)
    except (TypeError, NotImplementedError) as error:
        raise ConfigError(f"the driver does not take an option in database_url: {error}") from None
    except configparser.Error:  # Its message quotes a line, which may hold the password.
        raise ConfigError(
            "the driver cannot read read_default_file; start it with [client], without a byte "
            "order mark, and give each group and option once"
        ) from None
    except (OSError, RuntimeError) as error:  # A certificate, or a way to log in that is missing.
        raise driver.OperationalError(0, str(error)) from None
    return connection


def _connect_pymysql(driver: Any, options: dict[str, Any]) -> Any:
    signature(driver.Connection).bind(**options)
    # It would encode a password as Latin-1, though other clients send UTF-8.
    for name in ("password", "server_public_key"):
        if isinstance(options.get(name), str):
            options[name] = options[name].encode()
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


def socket_of(connection: Any) -> int:
    """Return the number of a connection's socket, or raise OSError if the driver has closed it."""
    number: int = getattr(connection, "_sock", connection).fileno() if connection.open else -1
    if number < 0:
        raise ConnectionError
    return number


def notice_dead_peers(connection: Any) -> None:
    # It may not be TCP.
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(socket_of(connection))) as copy:
        copy.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):
                copy.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _from_option_file(options: Mapping[str, Any]) -> dict[str, str]:
    """Return the client's options from the file that a connection's options name, if they do.

    The drivers read it too. But they do not tell which database it names, and PyMySQL ignores some
    of its TLS options.
    """
    group = options.get("read_default_group")
    if not (file := options.get("read_default_file") or (group and "/etc/my.cnf")):
        return {}
    try:
        return dict(_options_in(Path(file).expanduser(), {"client", group and group.lower()}))
    except (OSError, UnicodeError, RecursionError) as error:
        if "read_default_file" not in options:
            return {}
        # A driver would go on without the file, and so without its TLS options.
        raise ConfigError(f"cannot read read_default_file: {error}") from None


def _options_in(file: Path, groups: Collection[object]) -> Iterator[tuple[str, str]]:
    group = ""
    for line in map(str.strip, file.read_text("utf-8-sig").splitlines()):
        directive, _, path = line.expandtabs().partition(" ")
        if directive == "!include" and Path(path.strip()).exists():
            yield from _options_in(Path(path.strip()), groups)
        elif directive == "!includedir":
            for included in sorted(Path(path.strip()).glob("*.cnf")):
                yield from _options_in(included, groups)
        elif line.startswith("["):
            group = line[1:].partition("]")[0].strip().lower()
        elif group in groups and (option := _OPTION_LINE.fullmatch(line)):
            yield option[1].lower().replace("-", "_"), "true" if option[3] is None else option[3]
