"""MariaDB and MySQL, with the log and the binary log synced at every commit."""

import functools
import statistics
import time
from collections.abc import Iterator

import psutil

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import add_to_start, draining, peer_draining
from benchmarks.harness.contest import Contender
from benchmarks.harness.drain import working
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.fixtures import backlog, empty_queue, insert_finished, insert_workload
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import HUEY, QUEUED
from benchmarks.harness.workload import Workload
from benchmarks.scenarios import big_table, footprint, overhead, throughput

ORDER = 110
TASKS = 20_000
MILLION = 1_000_000


@scenario("drain-mariadb")
def on_mariadb(bench: Bench) -> Iterator[Figure]:
    """MariaDB, 8 ordered categories, against queued on PostgreSQL, and against Huey."""
    ours = Workload(bench.size(TASKS), categories=8)
    theirs = Workload(ours.tasks, seconds=bench.seconds(throughput.SLOW_PEER_SECONDS))
    standings = bench.compare(
        draining("queued", backlog(bench.mariadb, ours), ours),
        draining("on PostgreSQL", backlog(bench.postgres, ours), ours),
        *peer_draining(HUEY, bench.mariadb, theirs),
    )
    name, rate = "MariaDB, 8 ordered categories", standings.best("queued")
    yield Figure(name, "tasks/s", rate, standings.best("on PostgreSQL"), at_least=0.25)
    yield Figure(name, "tasks/s", rate, standings.best("Huey unordered"))


@scenario("floor-mysql")
def floor(bench: Bench) -> Iterator[Figure]:
    """Our share of the rate of bare SQL, on MariaDB and on MySQL."""
    yield from overhead.share_of_floor(bench, [bench.mariadb, bench.mysql], at_least=0.5)


@scenario("million-mariadb")
def million(bench: Bench) -> Iterator[Figure]:
    """20,000 tasks on MariaDB behind a million finished ones, and of a million waiting."""
    finished, waiting, small = (empty_queue(bench.mariadb) for _ in range(3))
    few = Workload(bench.size(TASKS), 8)
    insert_finished(finished, bench.size(MILLION), big_table.SAME_CATEGORIES)
    many = Workload(bench.size(MILLION), 8, stop_after=few.tasks)
    standings = bench.compare(
        draining("a million finished", finished, insert_workload(finished, few)),
        draining("a million waiting", waiting, insert_workload(waiting, many)),
        draining("20,000 in all", small, insert_workload(small, few)),
    )
    for name in "a million finished", "a million waiting":
        rates = standings.best(name), standings.best("20,000 in all")
        yield Figure(f"MariaDB, {name}", "tasks/s", *rates, at_least=0.8)


@scenario("latency-mariadb")
def latency(bench: Bench) -> Iterator[Figure]:
    """Add to start on MariaDB."""
    database = functools.partial(empty_queue, bench.mariadb)
    standings = bench.compare(
        Contender("queued", lambda: add_to_start(QUEUED, database(), Workload(), bench.seconds(3)))
    )
    p50 = standings.best("queued", metric="p50")
    yield Figure("MariaDB, add to start, p50", "ms", p50, Reading("the limit", 60), at_most=1)


@scenario("idle-mariadb")
def idle(bench: Bench) -> Iterator[Figure]:
    """The CPU of an idle processor on MariaDB, and what it causes in the server."""
    database = backlog(bench.mariadb, footprint.ONE_TASK)
    with working(QUEUED, database, footprint.ONE_TASK) as (trace, daemons):
        trace.wait_for_first(daemons)
        time.sleep(1)
        pids = daemons[0].process.pid, database.server.process.pid
        samples = [_cpu_percent(pids, bench.seconds(10)) for _ in range(bench.runs)]
    own, server = map(statistics.median, zip(*samples, strict=True))
    unit, limit = "% of a core", Reading("the limit", 2)
    yield Figure("MariaDB, idle, all processes", unit, Reading("queued", own), limit, at_most=1)
    yield Figure("MariaDB, idle, the server", unit, Reading("MariaDB", server), limit)


def _cpu_percent(pids: tuple[int, ...], seconds: float) -> list[float]:
    before = {pid: footprint.cpu_seconds(psutil.Process(pid)) for pid in pids}
    time.sleep(seconds)
    return [
        (footprint.cpu_seconds(psutil.Process(pid)) - before[pid]) / seconds * 100 for pid in pids
    ]
