"""Turns an entry of Django's DATABASES into a URL. It imports neither Django nor a driver."""

import os
import re
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from queued.errors import ConfigError
from queued.parsing.urls import escape_path

_FILE_VENDOR = "sqlite"
# The OPTIONS that are Django's own, or that say nothing about how to reach the server.
_NOT_FOR_THE_DRIVER = {
    "assume_role",
    "autocommit",
    "isolation_level",
    "pool",
    "prepare_threshold",
    "server_side_binding",
    "use_unicode",
}


def is_file(connection: Any) -> bool:
    """Tell whether a Django connection is to a database with one write lock."""
    return bool(connection.vendor == _FILE_VENDOR)


def is_in_memory(connection: Any) -> bool:
    return is_file(connection) and connection.is_in_memory_db()


def url_of(connection: Any, schema: str | None) -> str:
    """Return the URL of a Django connection's database, as its settings stand."""
    settings = connection.settings_dict
    options = dict(settings["OPTIONS"])
    if is_file(connection):
        if schema:
            raise ConfigError("schema is for PostgreSQL; remove it")
        return f"{_FILE_VENDOR}:///{escape_path(_file_of(connection))}"
    if connection.vendor == "postgresql":
        if role := options.get("assume_role"):
            escaped = re.sub(r"([\\ ])", r"\\\1", role)
            options["options"] = f"{options.get('options', '')} -c role={escaped}".strip()
        return _server_url("postgresql", settings, options, socket_option="host")
    if connection.vendor == "mysql":
        if schema:
            raise ConfigError(
                "on MySQL, schema names another database, which Django's tests would share with "
                "the project; remove it"
            )
        # PyMySQL can stand in for mysqlclient.
        is_mysqlclient = connection.Database.__name__ == "MySQLdb"
        options = _spelled_out(options.pop("ssl", None), is_mysqlclient) | options
        scheme = "mysql+mysqldb" if is_mysqlclient else "mysql"
        return _server_url(scheme, settings, options, socket_option="unix_socket")
    raise ConfigError(
        f'the database "{connection.alias}" is {connection.display_name}; set "database" to the '
        "alias of one on PostgreSQL, MySQL, MariaDB or SQLite"
    )


def _spelled_out(tls: object, is_mysqlclient: bool) -> dict[str, Any]:
    """Turn MySQL's option "ssl" into options that a URL can hold."""
    if isinstance(tls, Mapping):
        given = {f"ssl_{name}": value for name, value in tls.items()}
        # With mysqlclient, Django's own connections check the host name only if ssl_mode says so.
        return given and given | ({"ssl_mode": "REQUIRED"} if is_mysqlclient else {"ssl": True})
    if tls is None or isinstance(tls, int):
        return {"ssl": tls if is_mysqlclient else tls or None}
    if isinstance(tls, ssl.SSLContext):
        return {"ssl_context": "queued.django.host:ssl_context"}
    raise ConfigError('the option "ssl" in DATABASES must be a dictionary, True or an SSLContext')


def _file_of(connection: Any) -> str:
    if is_in_memory(connection):
        return f"{os.devnull}/in-memory"  # Only Django's connection reaches it: this cannot open.
    name = os.fspath(connection.settings_dict["NAME"])
    return os.path.abspath(unquote(urlsplit(name).path) if name.startswith("file:") else name)


def _server_url(
    scheme: str, settings: Mapping[str, Any], options: Mapping[str, Any], socket_option: str
) -> str:
    query = {
        name: _as_text(value)
        for name, value in options.items()
        if name not in _NOT_FOR_THE_DRIVER
        and isinstance(value, str | bytes | int | float | os.PathLike)
        and value != ""
    }
    user, password, name = (
        quote(_as_text(settings[key] or ""), safe="") for key in ("USER", "PASSWORD", "NAME")
    )
    login = f"{user}:{password}@" if password else f"{user}@" if user else ""
    host, port = settings["HOST"] or "", str(settings["PORT"] or "")
    if re.fullmatch(r"[\w.-]+", host):
        address = f"{host}:{port}" if port else host
    else:
        address = ""
        given = {socket_option if host.startswith("/") else "host": host, "port": port}
        query |= {key: value for key, value in given.items() if value}
    return f"{scheme}://{login}{address}/{name}?{urlencode(query, quote_via=quote)}".rstrip("?")


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return os.fsdecode(value)
    return str(int(value) if isinstance(value, bool) else value)
