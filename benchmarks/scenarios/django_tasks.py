"""`django.tasks` on PostgreSQL, with queued's backend and with django-tasks-db."""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.harness import processes
from benchmarks.harness.bench import Bench
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.figures import Figure
from benchmarks.harness.processes import BenchmarkError, Command
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import DJANGO_TASKS_DB
from benchmarks.harness.trace import Trace

ORDER = 35


@dataclass(frozen=True)
class Backend:
    name: str
    worker: tuple[str, ...]
    count_done: str
    tasks: int
    processes: tuple[int, ...]
    peer: str | None = None
    switches: tuple[str, ...] = ()  # the environment variables that the site reads


BACKENDS = [
    Backend(
        "queued",
        ("queue", "processor", "--quiet"),
        "SELECT count(*) FROM queue WHERE status = 'Complete'",
        tasks=20_000,
        processes=(1,),
    ),
    # It slows down as its table grows, so a smaller backlog is in its favour.
    Backend(
        "django-tasks-db",
        ("db_worker", "--no-startup-delay", "--verbosity=0"),
        "SELECT count(*) FROM django_tasks_database_dbtaskresult WHERE status = 'SUCCESSFUL'",
        tasks=1000,
        processes=(1, 2, 4),
        peer=DJANGO_TASKS_DB.name,
    ),
]


@scenario("django", seconds=40, runs=3)
def django_tasks(bench: Bench) -> Iterator[Figure]:
    """`django.tasks`: `enqueue` and the drain, against django-tasks-db."""
    adding, draining = [], []
    for backend in BACKENDS:
        empty = bench.postgres()
        _manage(backend, empty, "migrate")
        enqueue = functools.partial(_enqueue, backend, empty, bench.size(1500) + 1)
        adding.append(Contender(backend.name, enqueue, peer=backend.peer))
        full, tasks = bench.cleanup.enter_context(empty.copy()), bench.size(backend.tasks) + 1
        _manage(backend, full, "fill", str(tasks))
        full.settle()
        for count in backend.processes:
            drain = functools.partial(_drain, backend, full, tasks, count)
            variant = f"{count} worker{'s' * (count > 1)}" if len(backend.processes) > 1 else ""
            draining.append(Contender(backend.name, drain, variant, backend.peer))
    for name, contenders, target in ("`enqueue`", adding, 1), ("drain", draining, 20):
        standings = bench.compare(*contenders)
        rates = standings.best("queued"), standings.best("django-tasks-db")
        yield Figure(f"`django.tasks`, {name}", "tasks/s", *rates, at_least=target)


@scenario("django-orm", seconds=45, runs=3)
def orm_writes(bench: Bench) -> Iterator[Figure]:
    """One ORM `INSERT` a task under Django's defaults, against the rate with `CONN_MAX_AGE`."""
    kept = replace(BACKENDS[0], worker=("queue", "processor"), switches=("BENCH_WRITES",))
    default = replace(kept, switches=(*kept.switches, "BENCH_DEFAULT_AGE"))
    for full in bench.postgres(), bench.sqlite():
        tasks = bench.size(2000) + 1
        _manage(kept, full, "migrate", "--run-syncdb")
        _manage(kept, full, "fill", str(tasks))
        full.settle()
        standings = bench.compare(
            Contender("queued", functools.partial(_drain, default, full, tasks, 1)),
            Contender("with `CONN_MAX_AGE`", functools.partial(_drain, kept, full, tasks, 1)),
        )
        rates = standings.best("queued"), standings.best("with `CONN_MAX_AGE`")
        yield Figure(f"{full.title}, one ORM `INSERT` a task", "tasks/s", *rates, at_least=0.6)


def _enqueue(backend: Backend, empty: Database, tasks: int) -> Metrics:
    with empty.copy() as database:
        return {"rate": float(_manage(backend, database, "enqueue", str(tasks)))}


def _drain(backend: Backend, full: Database, tasks: int, count: int) -> Metrics:
    """Time the tasks from the first one's start to the last commit."""
    with full.copy() as database, contextlib.ExitStack() as stack:
        trace = Trace(database.folder)
        connection = stack.enter_context(database.connect())
        env = _environment(backend, database) | trace.env
        command, log = _command(*backend.worker), database.folder / "log"
        daemons = [stack.enter_context(processes.daemon(command, log, env)) for _ in range(count)]
        if not trace.wait_for(tasks, 120, daemons):
            raise daemons[0].error(f"{backend.name} ran {trace.count()} of {tasks} tasks")
        give_up = time.monotonic() + 60
        while (end := time.monotonic()) < give_up:
            if connection.exec_driver_sql(backend.count_done).scalar() == tasks:
                break
            time.sleep(0.002)
        records = trace.records()
    if end >= give_up or sorted(record.number for record in records) != [*range(tasks)]:
        raise BenchmarkError(f"{backend.name} did not run and store each task once")
    return {"rate": tasks / (end - min(record.start for record in records))}


def _manage(backend: Backend, database: Database, *arguments: str) -> str:
    return processes.run(_command(*arguments), _environment(backend, database))


def _environment(backend: Backend, database: Database) -> dict[str, str]:
    site = {"BENCH_BACKEND": backend.name, "BENCH_FOLDER": str(database.folder)}
    return site | {"DATABASE_URL": database.url} | dict.fromkeys(backend.switches, "1")


def _command(*arguments: str) -> Command:
    return [DJANGO_TASKS_DB.program("python"), "-m", "benchmarks.django_site", *arguments]
