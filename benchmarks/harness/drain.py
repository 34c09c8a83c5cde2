"""One timed run, the same for every system: from the first handler's start to the last commit."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
from sqlalchemy import Connection, text

from benchmarks.harness.databases import Database
from benchmarks.harness.processes import BenchmarkError, Daemon, daemon
from benchmarks.harness.systems import Queued, System
from benchmarks.harness.trace import Record, Trace
from benchmarks.harness.workload import Workload


@dataclass(frozen=True)
class Drain:
    records: list[Record]
    finished: int
    end: float
    megabytes: float  # of the first daemon, at the end
    total_megabytes: float  # with its workers and its guard

    @property
    def seconds(self) -> float:
        return self.end - min(record.start for record in self.records)

    @property
    def rate(self) -> float:
        return self.finished / self.seconds


@contextlib.contextmanager
def working(
    system: System, database: Database, workload: Workload
) -> Iterator[tuple[Trace, list[Daemon]]]:
    """Have the system run tasks meanwhile. queued is then stopped, and held to its promises."""
    trace = Trace(database.folder, workload.sleep)
    with contextlib.ExitStack() as stack:
        daemons = [
            stack.enter_context(daemon(command, database.folder / "log", trace.env))
            for command in system.workers(database, workload)
        ]
        yield trace, daemons
        if isinstance(system, Queued):
            daemons[0].stop()
            system.check(database, workload, trace.records())


def drain(system: System, database: Database, workload: Workload) -> Drain:
    """Run the tasks that the database holds."""
    with database.connect() as connection, working(system, database, workload) as (trace, daemons):
        database.prefer_indexes(connection)
        trace.wait_for_first(daemons)
        trace.wait_for(workload.stop_after or workload.tasks, workload.seconds, daemons)
        if trace.count() >= workload.tasks:
            end = _last_commit(connection, system, workload)
            finished = workload.tasks
        else:
            # A query sees the table as it was when it began, so its own duration does not count.
            end = time.monotonic()
            finished = workload.tasks - _count_unfinished(connection, system, workload)
        first = psutil.Process(daemons[0].process.pid)
        sizes = [each.memory_info().rss / 1e6 for each in (first, *first.children(recursive=True))]
    return Drain(trace.records(), finished, end, sizes[0], sum(sizes))


def _last_commit(connection: Connection, system: System, workload: Workload) -> float:
    """Wait until no task is unfinished, and return when that was.

    Each look goes down the primary key from where the last one stopped, so it costs one index
    probe whatever the system's other indexes. Only the final one scans, and it is not timed.
    """
    newest_unfinished = text(
        f"SELECT id FROM {system.table} WHERE id > :low AND id <= :high AND {system.unfinished}"
        " ORDER BY id DESC LIMIT 1"
    )
    high, deadline = 2**31 - 1, time.monotonic() + 60
    while (now := time.monotonic()) < deadline:
        high = connection.scalar(newest_unfinished, {"low": workload.after_id, "high": high})
        if high is None:
            return now
        time.sleep(0.002)
    raise BenchmarkError(f"Every handler has run, but {system.name} left task {high} unfinished")


def _count_unfinished(connection: Connection, system: System, workload: Workload) -> int:
    query = text(f"SELECT count(*) FROM {system.table} WHERE id > :low AND {system.unfinished}")
    return connection.execute(query, {"low": workload.after_id}).scalar_one()
