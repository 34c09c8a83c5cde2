"""A throwaway PostgreSQL on loopback, from the installed binaries."""

import contextlib
import glob
import itertools
import os
import pwd
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import psycopg

from tests.support.ports import free_port
from tests.support.server import DatabaseServer
from tests.support.waiting import wait_until

_OFF_PATH = [
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
]

# Production databases rarely sort bytewise, so prefer one that does not.
_LOCALES = [
    ["--locale=en_US.UTF-8"],
    ["--locale=C", "--locale-provider=icu", "--icu-locale=en-US"],
    ["--locale=C"],
]


class PostgresMissing(Exception):
    """The server's binaries are not installed."""


def find_binaries() -> Path:
    """The folder with `initdb` and `postgres`: $POSTGRES_BIN, the PATH, or the newest installed."""
    installed = [folder for pattern in _OFF_PATH for folder in glob.glob(pattern)]
    installed.sort(key=lambda folder: [int(n) for n in re.findall(r"\d+", folder)], reverse=True)
    for folder in [os.environ.get("POSTGRES_BIN"), *os.get_exec_path(), *installed]:
        if folder and all(shutil.which(name, path=folder) for name in ("initdb", "postgres")):
            return Path(folder)
    raise PostgresMissing(
        "PostgreSQL is not installed: put initdb and postgres on the PATH, or set POSTGRES_BIN"
    )


def unprivileged() -> dict[str, Any]:
    """`Popen` arguments for a server that refuses to run as root; empty for anyone else."""
    if os.geteuid() != 0:
        return {}
    try:
        account = pwd.getpwnam("postgres")
    except KeyError:
        account = pwd.getpwnam("nobody")
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


class Postgres(DatabaseServer):
    """A server with its own port and folder, fully durable unless `settings` say otherwise.

    with Postgres(fsync="off") as server:
        url = server.create_database()
    """

    stop_signal = signal.SIGINT
    crash_signal = signal.SIGQUIT

    def __init__(self, **settings: object) -> None:
        self.binaries = find_binaries()
        self.port = free_port()
        self.settings = settings  # read at each start
        # The user's own temporary folder may be closed to the account that runs the server.
        parent = "/tmp" if unprivileged() else None
        self.folder = Path(tempfile.mkdtemp(prefix="queued-postgres-", dir=parent))
        self.data = self.folder / "data"
        self.log = self.folder / "postgres.log"
        self._numbers = itertools.count(1)
        if account := unprivileged():
            os.chown(self.folder, account["user"], account["group"])

    def url(self, database: str = "postgres", user: str = "postgres") -> str:
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}"

    def start(self) -> None:
        if self.process:
            return
        if not self.data.exists():
            self._initialise()
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            **self.settings,
        }
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [self.binaries / "postgres", "-D", self.data]
                + [f"--{name}={value}" for name, value in settings.items()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env={**os.environ, "LC_ALL": "C"},  # on macOS it will not start without one
                start_new_session=True,
                **unprivileged(),
            )
        wait_until(self._accepts_connections, "PostgreSQL to start", timeout=120)

    def create_database(self, name: str | None = None) -> str:
        """Create an empty database and return its URL."""
        name = name or f"queued_{next(self._numbers)}"
        self.sql(f'CREATE DATABASE "{name}"')
        return self.url(name)

    def drop_database(self, url: str) -> None:
        self.sql(f'DROP DATABASE IF EXISTS "{url.rpartition("/")[2]}" WITH (FORCE)')

    def kill_connections(self, database: str = "%") -> bool:
        """End the connections to a database, or to all. Returns whether there were any."""
        kill = (
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity"
            " WHERE backend_type = 'client backend' AND datname <> 'postgres' AND datname LIKE %s"
        )
        return bool(self.sql(kill, [database]))

    def sql(self, statement: str, parameters: Any = None) -> list[tuple[Any, ...]]:
        """Run one statement as the superuser, in the maintenance database."""
        with psycopg.connect(self.url(), autocommit=True, connect_timeout=10) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else []

    def _initialise(self) -> None:
        initdb = [self.binaries / "initdb", "-D", self.data, "-U", "postgres", "--no-sync"]
        for locale in _LOCALES:
            attempt = subprocess.run(
                [*initdb, "--auth=trust", "--encoding=UTF8", *locale],
                capture_output=True,
                text=True,
                cwd=self.folder,
                **unprivileged(),
            )
            if attempt.returncode == 0:
                return
        raise RuntimeError(f"initdb failed:\n{attempt.stderr}")

    def _accepts_connections(self) -> bool:
        assert self.process
        if self.process.poll() is not None:
            self.process = None
            raise RuntimeError(f"PostgreSQL did not start:\n{self.log.read_text()[-2000:]}")
        with contextlib.suppress(psycopg.OperationalError):
            return bool(self.sql("SELECT 1"))
        return False
