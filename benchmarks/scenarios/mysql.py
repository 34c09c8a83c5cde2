"""MariaDB and MySQL, with the log and the binary log synced at every commit."""

import functools
import statistics
import time
from collections.abc import Iterator

import psutil

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import (
    SLOW_PEER_SECONDS,
    add_to_start,
    draining,
    draining_in_place,
    peer_draining,
)
from benchmarks.harness.contest import Contender
from benchmarks.harness.drain import working
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.fixtures import backlog, empty_queue, inserted
from benchmarks.harness.floor import bare_sql
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import HUEY, QUEUED
from benchmarks.harness.workload import Workload
from benchmarks.scenarios import big_table, footprint

ORDER = 46
TASKS = 20_000
MILLION = 1_000_000


@scenario("drain-mariadb", seconds=50, runs=3)
def on_mariadb(bench: Bench) -> Iterator[Figure]:
    """MariaDB, 8 ordered categories, against bare SQL, Huey, and queued on PostgreSQL."""
    ours = Workload(bench.size(TASKS), categories=8)
    theirs = Workload(bench.size(3000), seconds=bench.seconds(SLOW_PEER_SECONDS))
    fixture = inserted(bench.mariadb, ours)
    standings = bench.compare(
        draining("queued", fixture, ours),
        bare_sql(fixture, ours),
        draining("on PostgreSQL", inserted(bench.postgres, ours), ours),
        *peer_draining(HUEY, bench.mariadb, theirs),
    )
    against = functools.partial(
        Figure, "MariaDB, 8 ordered categories", "tasks/s", standings.best("queued")
    )
    yield against(standings.best("bare SQL"), at_least=0.5)
    yield against(standings.best("Huey unordered"))
    yield against(standings.best("on PostgreSQL"), at_least=0.25, control=True)


@scenario("drain-mysql", seconds=28)
def on_mysql(bench: Bench) -> Iterator[Figure]:
    """MySQL, 8 ordered categories, against bare SQL."""
    workload = Workload(bench.size(TASKS), categories=8)
    fixture = inserted(bench.mysql, workload)
    standings = bench.compare(draining("queued", fixture, workload), bare_sql(fixture, workload))
    rates = standings.best("queued"), standings.best("bare SQL")
    yield Figure("MySQL, 8 ordered categories", "tasks/s", *rates, at_least=0.5)


@scenario("million-waiting-mariadb", seconds=45, runs=3)
def million_waiting(bench: Bench) -> Iterator[Figure]:
    """The first 20,000 of a million waiting tasks on MariaDB, against a backlog of 20,000."""
    workload = Workload(bench.size(MILLION), 8, stop_after=bench.size(TASKS))
    big = draining_in_place(inserted(bench.mariadb, workload), workload)
    yield from big_table.against_small(bench, bench.mariadb, "a million waiting", big)


@scenario("latency-mariadb", seconds=5)
def latency(bench: Bench) -> Iterator[Figure]:
    """Add to start on MariaDB."""
    database = functools.partial(empty_queue, bench.mariadb)
    standings = bench.compare(
        Contender("queued", lambda: add_to_start(QUEUED, database(), Workload(), bench.seconds(3)))
    )
    p50 = standings.best("queued", metric="p50")
    yield Figure("MariaDB, add to start, p50", "ms", p50, at_most=60)


@scenario("idle-mariadb", seconds=13)
def idle(bench: Bench) -> Iterator[Figure]:
    """The CPU of an idle processor on MariaDB, and what it causes in the server."""
    database = backlog(bench.mariadb, footprint.ONE_TASK)
    with working(QUEUED, database, footprint.ONE_TASK) as (trace, daemons):
        trace.wait_for_first(daemons)
        time.sleep(1)
        pids = daemons[0].process.pid, database.server.process.pid
        samples = [_cpu_percent(pids, bench.seconds(10)) for _ in range(bench.runs)]
    own, server = map(statistics.median, zip(*samples, strict=True))
    unit = "% of a core"
    yield Figure(
        "MariaDB, idle, all processes", unit, Reading("queued", own, bench.runs), at_most=2
    )
    yield Figure("MariaDB, idle, the server", unit, Reading("MariaDB", server, bench.runs))


def _cpu_percent(pids: tuple[int, ...], seconds: float) -> list[float]:
    before = {pid: footprint.cpu_seconds(psutil.Process(pid)) for pid in pids}
    time.sleep(seconds)
    return [
        (footprint.cpu_seconds(psutil.Process(pid)) - before[pid]) / seconds * 100 for pid in pids
    ]
