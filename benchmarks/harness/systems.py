"""The systems under test: how each is installed, fed and started, and where it keeps its tasks."""

import json
import sys
import sysconfig
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sqlalchemy import make_url

from benchmarks.harness import environments, processes
from benchmarks.harness.databases import Database
from benchmarks.harness.processes import ROOT, BenchmarkError, Command
from benchmarks.harness.trace import Record, check_order
from benchmarks.harness.workload import Workload
from tests.support.released import Installation, install_checkout, released


@dataclass(frozen=True)
class System:
    name: str
    table: str
    unfinished: str  # an SQL condition

    @property
    def package(self) -> str:
        return self.name.lower()

    @property
    def module(self) -> str:
        """The name of its driver."""
        return self.package

    def program(self, name: str) -> Path:
        raise NotImplementedError

    def workers(self, database: Database, workload: Workload) -> list[Command]:
        """The processes that run its tasks."""
        raise NotImplementedError

    def version(self) -> str:
        script = f"from importlib.metadata import version; print(version({self.package!r}))"
        return processes.run([self.program("python"), "-c", script]).strip()

    def drive(
        self,
        action: str,
        database: Database,
        workload: Workload,
        env: Mapping[str, str] | None = None,
        **arguments: Any,
    ) -> Any:
        """Perform one of the actions of `benchmarks.drivers.driver`, and return its answer."""
        return json.loads(processes.run(self._driver(action, database, workload, arguments), env))

    def _driver(
        self, action: str, database: Database, workload: Workload, arguments: Mapping[str, Any]
    ) -> Command:
        driver = {
            "url": database.url,
            "categories": workload.categories,
            "ordered": workload.ordered,
            "concurrency": workload.concurrency,
            "fails": workload.fails,
        }
        request = json.dumps({"action": action, "driver": driver, "arguments": arguments})
        # -P: the `queued` package in the current folder must not hide another version's.
        return [self.program("python"), "-P", "-m", f"benchmarks.drivers.{self.module}", request]


@dataclass(frozen=True)
class Peer(System):
    requirements: tuple[str, ...]
    processes: int = 1
    orders_across_processes: bool = True
    driver: str | None = None  # if it is not named after the package
    python_minor: int = 11  # the oldest Python 3 that it runs on
    distribution: str | None = None  # if PyPI has it under another name

    @property
    def package(self) -> str:
        return self.distribution or super().package

    @property
    def module(self) -> str:
        return self.driver or self.name.lower()

    def install(self) -> Path:
        return environments.install(self.package, self.requirements, self.python_minor)

    def program(self, name: str) -> Path:
        return self.install() / name

    def workers(self, database: Database, workload: Workload) -> list[Command]:
        return [self._driver("work", database, workload, {})] * self.processes


@dataclass(frozen=True)
class Queued(System):
    """Vary it with `dataclasses.replace(QUEUED, settings=...)`."""

    settings: str = ""  # TOML tables
    flags: tuple[str, ...] = ("--quiet",)
    imports: tuple[str, ...] = ("benchmarks.services",)
    installation: Installation | None = None  # of another version than this one
    port: int | None = None  # of a proxy through which its commands reach the database

    @property
    def package(self) -> str:
        return "queued"

    def program(self, name: str) -> Path:
        if self.installation:
            return self.installation.python.with_name(name)
        if name == "python":
            return Path(sys.executable)
        return Path(sysconfig.get_path("scripts"), name)

    def command(self, database: Database, *arguments: str) -> Command:
        url = make_url(database.url).set(port=self.port).render_as_string(hide_password=False)
        config = database.folder / "queued.toml"
        config.write_text(
            f"database_url = {json.dumps(url)}\n"
            f"imports = {json.dumps(list(self.imports))}\n{self.settings}\n"
        )
        return [self.program("queue"), "--config", config, *arguments]

    def workers(self, database: Database, workload: Workload) -> list[Command]:
        return [self.command(database, "processor", *self.flags)]

    def check(self, database: Database, workload: Workload, records: list[Record]) -> None:
        """Once it has stopped: what ran, ran once and in order, and the table agrees."""
        check_order(records, workload.categories)
        outcomes = database.sql(
            "SELECT status, number_of_trials, count(*) FROM queue"
            " WHERE id > :after AND NOT (status = 'Pending' AND number_of_trials = 0)"
            " GROUP BY status, number_of_trials",
            after=workload.after_id,
        )
        if outcomes != [("Error" if workload.fails else "Complete", 1, len(records))]:
            raise BenchmarkError(
                f"{len(records)} tasks ran, but the table has (status, trials, count) {outcomes}"
            )


QUEUED = Queued("queued", "queue", "status IN ('Pending', 'Processing')")
LOGGING = replace(QUEUED, flags=())
SHARED = replace(QUEUED, imports=("benchmarks.shared_services",))
PGQUEUER = Peer("PGQueuer", "pgqueuer", "true", ("pgqueuer", "asyncpg", "uvloop"))
PROCRASTINATE = Peer(
    "Procrastinate",
    "procrastinate_jobs",
    "status <> 'succeeded'",
    ("procrastinate", "psycopg[binary]", "uvloop"),
)
OBAN = Peer(
    "Oban",
    "oban_jobs",
    "state <> 'completed'",
    ("oban", "psycopg[binary]", "uvloop"),
    orders_across_processes=False,
    python_minor=12,
)
# Its table has no numeric id, so the driver adds a view that has one.
DBOS = Peer("DBOS", "workflows", "status <> 'SUCCESS'", ("dbos",))
DBOS_TASKS = replace(DBOS, driver="dbos_task")
DBOS_CALLS = replace(DBOS, driver="dbos_calls")
AWA = Peer("Awa", "awa.jobs", "state <> 'completed'", ("awa-pg", "uvloop"), distribution="awa-pg")
CELERY = Peer("Celery", "", "", ("celery", "gevent"))
HUEY = Peer("Huey", "task", "true", ("huey", "peewee", "pymysql"))
# queued's backend runs there too, from PYTHONPATH, so that both have the same Python and Django.
_OUR_DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
DJANGO_TASKS_DB = Peer(
    "django-tasks-db",
    "",
    "",
    ("django>=6", "django-tasks-db", "dj-database-url", *_OUR_DEPENDENCIES),
    python_minor=12,
)
PEERS = [PGQUEUER, PROCRASTINATE, OBAN, AWA, DBOS, CELERY, HUEY, DJANGO_TASKS_DB]


def release(number: str = "0.2.0") -> Queued:
    """queued as it was released."""
    return replace(QUEUED, name=number, installation=released(number))


def checkout(path: Path) -> Queued:
    """queued as it is in another folder."""
    return replace(QUEUED, name=str(path), installation=install_checkout(path))
