"""Finds the backend for a URL. A new database needs one entry here."""

import re
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import NamedTuple

from sqlalchemy import URL
from sqlalchemy.exc import ArgumentError

from queued.errors import ConfigError
from queued.store.backends.base import Backend


class Entry(NamedTuple):
    """Describes a backend without importing it, since each driver takes a while to import."""

    backend: str
    # SQLAlchemy's name for the dialect and the driver that the backend connects with.
    drivername: str
    # The packages whose connections an application may pass as `connection`.
    packages: tuple[str, ...]
    # Set if the backend can connect through an application's Engine that uses this driver.
    engine_driver: str | None = None
    # The drivers that a URL may choose instead: SQLAlchemy's name, by the name after the "+".
    other_drivers: Mapping[str, str] = {}


# By SQLAlchemy's name for the dialect, which is also the scheme of a URL.
BACKENDS = {
    "postgresql": Entry(
        "queued.store.backends.postgres.backend:Postgres",
        "postgresql+psycopg",
        ("psycopg", "psycopg2"),
        engine_driver="psycopg",
    ),
    "sqlite": Entry("queued.store.backends.sqlite.backend:SQLite", "sqlite", ("sqlite3",)),
    "mysql": Entry(
        "queued.store.backends.mysql.backend:MySQL",
        "mysql+pymysql",
        ("pymysql", "MySQLdb"),
        other_drivers=dict.fromkeys(("mysqldb", "mysqlclient"), "mysql+mysqldb"),
    ),
}
_SCHEME_ALIASES = {"postgres": "postgresql", "mariadb": "mysql"}


def dialect_named(scheme: str) -> str:
    """Return the key in BACKENDS for a URL's scheme, or for SQLAlchemy's name of a dialect."""
    return _SCHEME_ALIASES.get(scheme, scheme)


def parse_url(given: str | URL, setting: str = "database_url") -> URL:
    """Check a URL, and make it name our own driver. An error names `setting`."""
    try:
        drivername = given.drivername if isinstance(given, URL) else given.partition("://")[0]
        scheme, _, driver = drivername.partition("+")
        entry = BACKENDS[dialect_named(scheme)]
        url = given if isinstance(given, URL) else resolve_name(entry.backend).read_url(given)
        url = url.set(drivername=entry.other_drivers.get(driver, entry.drivername))
        # Symfony's URLs have it, for Doctrine.
        url = url.difference_update_query(["serverVersion"])
    except (ArgumentError, KeyError, ValueError):
        url = None
    # The URL is not repeated: a password in it may not be recognised as one.
    if url is None or "@" in f"{url.host}" or (url.port and _has_raw_at(given, url)):
        raise ConfigError(
            f"{setting} should look like postgresql://user:password@host/name, "
            "mysql://user:password@host/name or sqlite:///queue.db, "
            "with any @, / or : in the password percent-encoded"
        )
    # Messages name the database, and would show the password.
    if re.search("[&;]password=", url.database or "", re.IGNORECASE):
        raise ConfigError(
            f'{setting} has a password in the database\'s name; start options with "?"'
        )
    return url


def _has_raw_at(given: str | URL, url: URL) -> bool:
    """Tell whether the database's name has an "@" that may be the end of a password."""
    return "@" in f"{url.database}" and "%40" not in f"{given}".rpartition("/")[2]


def backend_for(url: URL, schema: str | None) -> Backend:
    """Make the backend for a URL that `parse_url` has returned."""
    kind: type[Backend] = resolve_name(BACKENDS[url.get_backend_name()].backend)
    return kind(url, schema)


def dialect_of(connection: object) -> str | None:
    """Name the dialect of an application's driver connection. None if it is of no known driver."""
    packages = {kind.__module__.partition(".")[0] for kind in type(connection).__mro__}
    return next((name for name, entry in BACKENDS.items() if packages & {*entry.packages}), None)
