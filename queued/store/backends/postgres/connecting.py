"""Opens psycopg connections: from a URL, or like those of an application's Engine."""

import asyncio
import inspect
import os
import re
import ssl
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL, Engine, make_url
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.exc import ArgumentError
from sqlalchemy.util import await_only, greenlet_spawn

from queued.errors import ConfigError
from queued.store.backends.engine_arguments import connect_arguments

# Without these, a dead peer is noticed only after minutes or hours.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "queued",
}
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

_DRIVERS = ("asyncpg", "psycopg", "psycopg2")

_SETTINGS = ("role", "search_path")
_READ_SETTINGS = "SELECT " + ", ".join(f"current_setting('{name}')" for name in _SETTINGS)
_COPY_SETTING = (
    "SELECT set_config(%(name)s, %(value)s, false) WHERE current_setting(%(name)s) <> %(value)s"
)


def read_url(text: str) -> URL:
    """Read a URL as libpq does, or else as SQLAlchemy's users write it.

    Several hosts, or a socket's folder, become the options `host` and `port`.
    """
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


def connect(given: dict[str, Any]) -> psycopg.Connection[Any]:
    """Open a connection with libpq's keywords, and our defaults for those that are left out."""
    options: dict[str, Any] = {**_CONNECTION_DEFAULTS, **given, "client_encoding": "utf8"}
    if "connect_timeout" not in given and "PGCONNECT_TIMEOUT" in os.environ:
        del options["connect_timeout"]
    return psycopg.connect(**options)


class _Description(NamedTuple):
    """Holds libpq's keywords for a connection, its settings, and the certificates it trusts."""

    options: dict[str, Any]
    settings: dict[str, str]
    certificates: list[bytes]


def connect_like(engine: Engine, url: URL) -> psycopg.Connection[Any]:
    """Open a connection like those of an application's Engine on another driver.

    Its URL tells only a part: the rest is in `connect_args`, a creator or event listeners. So the
    Engine makes one connection, and ours copies its address, login, TLS, role and search path.
    """
    if engine.driver not in _DRIVERS:
        _refuse_other_tls(engine)
        return connect(connection_options(url))
    try:
        options, settings, certificates = _describe_on_own_loop(engine)
    except Exception as error:  # It is the application's driver or listener that raises.
        raise psycopg.OperationalError(str(error) or type(error).__name__) from None
    if certificates:
        with tempfile.NamedTemporaryFile("w", suffix=".pem") as file:
            file.writelines(map(ssl.DER_cert_to_PEM_cert, certificates))
            file.flush()
            connection = connect({**options, "sslrootcert": file.name})
    else:
        connection = connect(options)
    connection.autocommit = True
    for name, value in settings.items():
        connection.execute(_COPY_SETTING, {"name": name, "value": value}, prepare=False)
    return connection


def _refuse_other_tls(engine: Engine) -> None:
    """Raise if an Engine on an unknown driver has TLS options that its URL does not show."""
    given = {name for name, value in connect_arguments(engine).items() if value}
    if hidden := [name for name in given - engine.url.query.keys() if name.startswith("ssl")]:
        raise ConfigError(
            f"queued cannot apply {', '.join(hidden)} of a {engine.driver} Engine; give Queue a "
            "URL with sslmode and sslrootcert instead"
        )


def _describe_on_own_loop(engine: Engine) -> _Description:
    if not engine.dialect.is_async:
        return _describe(engine)
    # On a thread, since this one may be running the application's loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, greenlet_spawn(_describe, engine)).result()


def _describe(engine: Engine) -> _Description:
    # A copy of the pool, because the application's connections belong to its own loop.
    pool = engine.pool.recreate()
    pooled = pool.connect()
    try:
        cursor = pooled.cursor()
        cursor.execute(_READ_SETTINGS)
        settings = dict(zip(_SETTINGS, cursor.fetchall()[0], strict=True))
        cursor.close()
        driver: Any = pooled.driver_connection
        if engine.driver == "asyncpg":
            return _describe_asyncpg(driver, settings)
        info = driver.info
        options = info.dsn_parameters if engine.driver == "psycopg2" else info.get_parameters()
        return _Description({**options, "password": info.password or None}, settings, [])
    finally:
        pooled.close()
        pool.dispose()


def _describe_asyncpg(connection: Any, settings: dict[str, str]) -> _Description:
    # asyncpg has no public way to ask a connection for these.
    given, address = connection._params, connection._addr
    tls = connection._transport.get_extra_info("ssl_object")
    host, port = address.rsplit("/.s.PGSQL.", 1) if isinstance(address, str) else address
    password = given.password() if callable(given.password) else given.password
    options = {
        "host": host,
        "port": port,
        "user": given.user,
        "password": await_only(password) if inspect.isawaitable(password) else password,
        "dbname": given.database,
        "application_name": (given.server_settings or {}).get("application_name"),
        "sslmode": "require" if tls else "disable",
    }
    if not tls or tls.context.verify_mode == ssl.CERT_NONE:
        return _Description(options, settings, [])
    options["sslmode"] = "verify-full" if tls.context.check_hostname else "verify-ca"
    # The server's own certificate has just been verified. It is needed if it signed itself.
    trusted = [*tls.context.get_ca_certs(binary_form=True), tls.getpeercert(binary_form=True)]
    return _Description(options, settings, trusted)
