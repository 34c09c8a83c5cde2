"""Opens a psycopg connection like those of an application's Engine on another driver.

An Engine's URL tells only a part: the rest is in `connect_args`, a creator or event listeners. So
the Engine makes one connection, and ours copies its address, login, TLS, role and search path.
"""

import asyncio
import inspect
import ssl
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import psycopg
from sqlalchemy import Engine
from sqlalchemy.util import await_only, greenlet_spawn

from queued.errors import ConfigError
from queued.store.backends.engine_arguments import connect_arguments

DRIVERS = ("asyncpg", "psycopg", "psycopg2")

_SETTINGS = ("role", "search_path")
_READ_SETTINGS = "SELECT " + ", ".join(f"current_setting('{name}')" for name in _SETTINGS)
_COPY_SETTING = (
    "SELECT set_config(%(name)s, %(value)s, false) WHERE current_setting(%(name)s) <> %(value)s"
)


class _Description(NamedTuple):
    """Holds libpq's keywords for a connection, its settings, and the certificates it trusts."""

    options: dict[str, Any]
    settings: dict[str, str]
    certificates: list[bytes]


def connect_like(
    engine: Engine, connect: Callable[[dict[str, Any]], psycopg.Connection[Any]]
) -> psycopg.Connection[Any]:
    """Call `connect` with the keywords that lead to where the Engine's connections go."""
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


def refuse_other_tls(engine: Engine) -> None:
    """Raise if an Engine on none of DRIVERS has TLS options that its URL does not show."""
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
