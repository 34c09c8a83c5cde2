"""Runs the mix on some processors, and samples the backlog, latency, CPU, memory and sizes."""

import contextlib
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import psutil
from sqlalchemy import Connection, text

from benchmarks.harness.databases import Database
from benchmarks.harness.processes import Daemon, daemon
from benchmarks.harness.systems import Queued

RATE = 300
LIMITS = '[limits.partner]\nrate = "100/s"\n'
WARM_UP_SECONDS = 5

_NEW_TASKS = text(
    "SELECT id, created, first_processed, unique_key IS NULL AND parent_id IS NULL, finished"
    " FROM queue WHERE id > :after ORDER BY id"
)


@dataclass(frozen=True)
class Sample:
    """Describes the period that has just ended. CPU is in seconds, and sizes in MB."""

    at: float  # seconds since the first sample began
    tasks: int  # that have had their first start
    backlog: int  # due, and not started
    p50: float  # seconds from add to start
    p99: float
    processors_cpu: float
    database_cpu: float
    memory: float  # of the processors and their workers
    sizes: dict[str, float]


class Mix:
    """Watches a running mix."""

    def __init__(self, database: Database, watcher: Connection, daemons: Sequence[Daemon]) -> None:
        self._database = database
        self._watcher = watcher
        *self._processors, self._producer = daemons
        # The tasks up to this id have all started, and so have those in `_started`.
        self._after = 0
        self._started: set[int] = set()
        self._began = time.monotonic()
        self._cpu = 0.0, 0.0

    def warm_up(self) -> None:
        self.sample(WARM_UP_SECONDS)
        self._began = time.monotonic()

    def sample(self, seconds: float) -> Sample:
        time.sleep(seconds)
        for each in *self._processors, self._producer:
            each.check_alive()
        waits, tasks, backlog = self._read_tasks()
        ours = [p for each in self._processors for p in _tree(each.process.pid)]
        server = _tree(self._database.server_pid) if self._database.server_pid else []
        before, self._cpu = self._cpu, (_cpu_seconds(ours), _cpu_seconds(server))
        percentiles = statistics.quantiles(waits, n=100, method="inclusive")
        return Sample(
            at=time.monotonic() - self._began,
            tasks=tasks,
            backlog=backlog,
            p50=percentiles[49],
            p99=percentiles[98],
            processors_cpu=self._cpu[0] - before[0],
            database_cpu=self._cpu[1] - before[1],
            memory=sum(each.memory_info().rss for each in ours) / 1e6,
            sizes=self._database.sizes(),
        )

    def _read_tasks(self) -> tuple[list[float], int, int]:
        """Return the waits of the tasks that have started since, their number, and the backlog.

        A debounced task is meant to wait, and a child is not added by the producer.
        """
        rows = self._watcher.execute(_NEW_TASKS, {"after": self._after}).all()
        started = [row for row in rows if row.first_processed and row.id not in self._started]
        waits = [_seconds(row.first_processed) - _seconds(row.created) for row in started if row[3]]
        unstarted = [row for row in rows if not (row.first_processed or row.finished)]
        # A lower id may commit later, so the last hundred are read again.
        self._after = min(row.id for row in (*unstarted, rows[-1])) - 100
        self._started = {row.id for row in rows if row.first_processed and row.id > self._after}
        return waits, len(started), sum(bool(row[3]) for row in unstarted)


@contextlib.contextmanager
def running(
    system: Queued, database: Database, processors: int = 1, rate: float = RATE
) -> Iterator[Mix]:
    """Run the mix with default logging, on a database that has the system's tables."""
    settings = system.settings + LIMITS
    system = replace(system, imports=("benchmarks.mix.services",), settings=settings)
    with contextlib.ExitStack() as stack:
        daemons = []
        for name in map(str, range(processors)):
            command = system.command(database, "processor", f"--name={name}")
            daemons.append(stack.enter_context(daemon(command, database.folder / "log", {})))
        while database.scalar("SELECT count(*) FROM queue_processors") < processors:
            daemons[-1].check_alive()
            time.sleep(0.1)
        producer = [system.program("python"), "-P", "-m", "benchmarks.mix.producer"]
        command = [*producer, database.url, str(rate)]
        daemons.append(stack.enter_context(daemon(command, database.folder / "log", {})))
        watcher = stack.enter_context(database.connect())
        database.prefer_indexes(watcher)
        mix = Mix(database, watcher, daemons)
        mix.warm_up()
        yield mix


def show(sample: Sample) -> None:
    each = 1000 / max(1, sample.tasks)
    print(
        f"  {sample.at:5.0f} s: {sample.tasks} tasks, {sample.backlog} waiting,"
        f" p50 {sample.p50:.3f} s, p99 {sample.p99:.3f} s; ms of CPU a task:"
        f" processors {sample.processors_cpu * each:.2f},"
        f" database {sample.database_cpu * each:.2f}",
        file=sys.stderr,
    )


def _tree(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def _cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    """Add up the time of processes, with that of their children that have ended."""
    total = 0.0
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def _seconds(instant: datetime | str) -> float:
    return (datetime.fromisoformat(instant) if isinstance(instant, str) else instant).timestamp()
