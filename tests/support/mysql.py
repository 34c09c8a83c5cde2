"""A throwaway MariaDB or MySQL on loopback, from the installed binaries."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import sqlalchemy

from tests.support.ports import free_port
from tests.support.server import DatabaseServer
from tests.support.waiting import wait_until

USER, ADMINISTRATOR, PASSWORD = "queue", "administrator", "sesame"
# Unfriendly but common: not UTC, not UTF-8, and with the binary log on.
_ALWAYS = {
    "default-time-zone": "+05:30",
    "character-set-server": "latin1",
    "log-bin": "binlog",
    "server-id": 1,
    "skip-name-resolve": "ON",
    "performance-schema": "OFF",
    "max-connections": 500,
}
# A commit reaches the operating system, so it survives the server's crash.
_QUICK = {
    "innodb-flush-log-at-trx-commit": 2,
    "innodb-flush-method": "nosync",
    "innodb-doublewrite": 0,
    "innodb-file-per-table": 0,
    "innodb-buffer-pool-size": "64M",
    "innodb-stats-persistent": 0,
    "innodb-use-native-aio": 0,
    "sync-binlog": 0,
}
_DURABLE = {"innodb-flush-log-at-trx-commit": 1, "sync-binlog": 1}


def is_mysql(url) -> bool:
    return url.startswith("mysql")


def as_administrator(url, statement):
    """Run what an ordinary user may not, such as CREATE TRIGGER while the binary log is on."""
    url = sqlalchemy.make_url(url).set(drivername="mysql+pymysql", username=ADMINISTRATOR)
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
        result = connection.execute(sqlalchemy.text(statement))
        return list(result) if result.returns_rows else []


def rows_read(session) -> int:
    """Count the rows and index entries that one of the store's sessions has read so far."""
    counters = session.script("SHOW SESSION STATUS LIKE 'Handler_read%'").fetchall()
    return sum(int(count) for _, count in counters)


class ServerMissing(Exception):
    """The server's binaries, or the driver, are not installed."""


class _Server(DatabaseServer):
    """A server with its own port and folder. Its URLs are those of a user who has all privileges on
    the databases named `queued_*`, and no others.

    with MariaDB() as server:
        url = server.create_database()
    """

    stop_signal = signal.SIGTERM
    crash_signal = signal.SIGKILL

    binary: Path
    quick: dict[str, object]
    always: dict[str, object]

    def __init__(self, durable: bool = False, **settings: object) -> None:
        try:
            self.driver = import_module("pymysql")
        except ImportError:
            raise ServerMissing("PyMySQL is not installed: pip install -e '.[test]'") from None
        self.port = free_port()
        speed = _DURABLE if durable else _QUICK | self.quick
        given = {name.replace("_", "-"): value for name, value in settings.items()}
        self.settings = _ALWAYS | self.always | speed | given  # read at each start
        self.folder = Path(tempfile.mkdtemp(prefix="queued-mysql-"))
        self.data = self.folder / "data"
        self.log = self.folder / "server.log"
        self._numbers = itertools.count(1)

    def url(self, database: str, user: str = USER) -> str:
        return f"mysql://{user}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def start(self) -> None:
        if self.process:
            return
        is_new = not self.data.exists()
        if is_new:
            done = subprocess.run(self._initialiser(), capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"the data folder was not made:\n{done.stdout}{done.stderr}")
        address = {"bind-address": "127.0.0.1", "port": self.port, "socket": self.folder / "s"}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [self.binary, *self._options(address | self.settings)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(self._accepts_connections, f"{type(self).__name__} to start", timeout=120)
        if is_new:
            self.create_user(USER)
            self.create_user(ADMINISTRATOR)
            self.sql(f"GRANT ALL ON *.* TO {ADMINISTRATOR}")
            self.sql(f"GRANT ALL ON `queued\\_%`.* TO {USER}")

    def create_user(self, name: str) -> None:
        self.sql(f"CREATE USER {name} IDENTIFIED BY '{PASSWORD}'")

    def create_database(self, name: str | None = None) -> str:
        """Create an empty database and return its URL."""
        name = name or f"queued_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE `{name}`")
        return self.url(name)

    def drop_database(self, url: str) -> None:
        name = url.rpartition("/")[2]
        self.kill_connections(name)
        self.sql(f"DROP DATABASE IF EXISTS `{name}`")

    def kill_connections(self, database: str = "%") -> bool:
        """End the connections to a database, or to all. Returns whether there were any."""
        found = self.sql(
            "SELECT id FROM information_schema.processlist WHERE db LIKE %s", [database]
        )
        for (connection_id,) in found:
            with contextlib.suppress(self.driver.OperationalError):  # It has ended meanwhile.
                self.sql(f"KILL {connection_id}")
        return bool(found)

    def sql(self, statement: str, parameters: Any = None) -> list[tuple[Any, ...]]:
        """Run one statement as root."""
        socket = str(self.folder / "s")
        with (
            self.driver.connect(unix_socket=socket, user="root", ssl_disabled=True) as connection,
            connection.cursor() as cursor,
        ):
            cursor.execute(statement, parameters)
            connection.commit()
            return list(cursor.fetchall())

    def _initialiser(self) -> list[Any]:
        raise NotImplementedError

    def _options(self, settings: dict[str, Any]) -> list[str]:
        user = {"user": "root"} if os.geteuid() == 0 else {}
        given = {"datadir": self.data, "tmpdir": self.folder, **user, **settings}
        return ["--no-defaults", *(f"--{name}={value}" for name, value in given.items())]

    def _accepts_connections(self) -> bool:
        assert self.process
        if self.process.poll() is not None:
            self.process = None
            raise RuntimeError(f"the server did not start:\n{self.log.read_text()[-2000:]}")
        with contextlib.suppress(self.driver.OperationalError):
            return bool(self.sql("SELECT 1"))
        return False


class MariaDB(_Server):
    """MariaDB, from the PATH or from where Debian installs it."""

    def __init__(self, durable: bool = False, **settings: object) -> None:
        path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
        found = [shutil.which(name, path=path) for name in ("mariadbd", "mariadb-install-db")]
        if not all(found):
            raise ServerMissing("MariaDB is not installed: put mariadbd on the PATH")
        self.binary, self._installer = map(Path, found)
        self.always = {
            "innodb-log-file-size": "96M" if durable else "32M",
            # Newer releases have this on by default, and the oldest do not know it.
            "loose-innodb-snapshot-isolation": "ON",
        }
        self.quick = {"debug-no-sync": "ON"}
        super().__init__(durable, **settings)

    def _initialiser(self) -> list[Any]:
        options = self._options({**self.always, "auth-root-authentication-method": "normal"})
        return [self._installer, *options, "--skip-test-db", "--skip-name-resolve"]


class MySQL(_Server):
    """MySQL, from $MYSQL_BIN, or from where `.ci/run` installs it: beside the Python packages."""

    def __init__(self, durable: bool = False, **settings: object) -> None:
        self.binary = Path(os.environ.get("MYSQL_BIN") or Path(sys.prefix, "mysql/bin"), "mysqld")
        if not self.binary.exists():
            raise ServerMissing("MySQL is not installed: set MYSQL_BIN to the folder with mysqld")
        self.always = {"mysqlx": "OFF"}
        self.quick = {"innodb-redo-log-capacity": "32M"}
        super().__init__(durable, **settings)

    def _initialiser(self) -> list[Any]:
        return [self.binary, *self._options(_QUICK | self.quick), "--initialize-insecure"]
