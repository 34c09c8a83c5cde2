"""Reads PostgreSQL's URLs as libpq does, and the spellings that SQLAlchemy's users write."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL, make_url
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.exc import ArgumentError

from queued.errors import ConfigError

# Only SQLAlchemy takes a "/" in a password, `host=name:port`, or `host` more than once.
_SQLALCHEMY_ONLY = re.compile(
    r"^[^?@]*/[^?]*@|[?&]host=.*&host=|[?&]host=[\w.-]+(:|%3A)\d+(&|$)", re.IGNORECASE
)
# `options` always has spaces. If none is written as libpq wants it, they are written as "+".
_OPTIONS_WITH_PLUS = re.compile(r"(?<=[?&]options=)(?![^&]*%20)[^&]*")
# The options of an asyncpg URL, with libpq's name for each. None if it only tunes that driver.
_ASYNCPG_OPTIONS = {
    "ssl": "sslmode",
    "database": "dbname",
    "timeout": "connect_timeout",
    "command_timeout": None,
    "prepared_statement_cache_size": None,
    "statement_cache_size": None,
    "async_fallback": None,
}
# libpq would let this replace a stricter sslmode before it.
_SSL_AFTER_MODE = re.compile(r"([?&]sslmode=verify.*)&ssl=true(?=&|$)")
_SSL_MODES = {"true": "require", "false": "disable"}


def read_url(text: str) -> URL:
    """Read a URL. Several hosts, or a socket's folder, become the options `host` and `port`."""
    scheme, _, rest = text.partition("://")
    if _SQLALCHEMY_ONLY.search(rest) or ("+" in scheme and "+" in rest.partition("?")[2]):
        return make_url(text)
    rest = _OPTIONS_WITH_PLUS.sub(lambda match: match[0].replace("+", "%20"), rest)
    rest = _SSL_AFTER_MODE.sub(r"\1", rest)
    try:
        options = {k: str(v) for k, v in conninfo_to_dict(f"postgresql://{rest}").items()}
    except (psycopg.Error, UnicodeError):
        return make_url(text)
    hosts, ports = options.get("host", "").split(","), options.get("port", "").split(",")
    if any("@" in host[1:] for host in hosts) or not all(re.fullmatch(r"\d*", p) for p in ports):
        raise ValueError("a password has been taken for an address")
    host = port = None
    if len(hosts) == len(ports) == 1 and not hosts[0].startswith(("/", "@")):
        host, port = options.pop("host", None), options.pop("port", None)
    return URL.create(
        scheme,
        options.pop("user", None),
        options.pop("password", None),
        host,
        int(port) if port else None,
        options.pop("dbname", None),
        options,
    )


def connection_options(url: URL) -> dict[str, Any]:
    """Turn a URL into libpq's keywords."""
    query = dict(url.query)
    query.pop("charset", None)  # Symfony's URLs have it, and libpq does not know it.
    # libpq pairs lists of hosts and ports by itself, and allows one port for all.
    has_list = any("," in query.get(key, "") for key in ("host", "port"))
    as_given = {key: query.pop(key) for key in ("host", "port") if has_list and key in query}
    try:
        _, options = PGDialect_psycopg().create_connect_args(url.set(query=query))  # type: ignore[no-untyped-call]
    except ArgumentError:
        raise ConfigError("give the hosts in database_url as in db1:5432,db2:5432") from None
    for theirs, ours in _ASYNCPG_OPTIONS.items():
        if (value := options.pop(theirs, None)) is not None and ours:
            options[ours] = _ssl_mode(value, options.get(ours, "")) if theirs == "ssl" else value
    return {**options, **as_given}


def _ssl_mode(ssl: str, sslmode: str) -> str:
    """Return the mode that the option `ssl` asks for, unless `sslmode` asks for a check."""
    return sslmode if sslmode.startswith("verify") else _SSL_MODES.get(ssl.lower(), ssl)
