"""This code beside the release, or beside the checkouts given with `--against`."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import add_to_start, draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.delay import delayed
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import NewDatabase, backlog
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED, Queued, checkout, release
from benchmarks.harness.workload import Workload

ORDER = 45
TASKS = 20_000
ROUND_TRIP = 0.005


@scenario("released", seconds=105, runs=3)
def beside_release(bench: Bench) -> Iterator[Figure]:
    """Beside the release. Rows: 8, 1, 1000, each, sqlite, latency, latency-sqlite."""
    systems = _systems(bench)
    tasks = bench.size(TASKS)
    drains = {
        "8": ("PostgreSQL, 8 categories", bench.postgres, 8),
        "1": ("PostgreSQL, 1 category", bench.postgres, 1),
        "1000": ("PostgreSQL, 1,000 categories", bench.postgres, bench.size(1000)),
        "each": ("PostgreSQL, one task per category", bench.postgres, tasks),
        "sqlite": ("SQLite, 8 categories", bench.sqlite, 8),
    }
    for row, (title, new, categories) in drains.items():
        if bench.includes(row):
            yield from _drain(bench, title, new, Workload(tasks, categories), systems)
    if bench.includes("latency"):
        yield from _latency(bench, "PostgreSQL", bench.postgres, systems)
    if bench.includes("latency-sqlite"):
        yield from _latency(bench, "SQLite", bench.sqlite, systems)


@scenario("distant", seconds=35)
def distant_database(bench: Bench) -> Iterator[Figure]:
    """Beside the release, with PostgreSQL 5 ms away. Rows: no-op, 20ms."""
    port = bench.cleanup.enter_context(delayed(bench.server().port, ROUND_TRIP))
    systems = [replace(system, port=port) for system in _systems(bench)]
    if bench.includes("no-op"):
        workload = Workload(bench.size(TASKS), categories=8, seconds=bench.seconds(10))
        yield from _drain(bench, "5 ms away, 8 categories", bench.postgres, workload, systems)
    if bench.includes("20ms"):
        workload = Workload(8 * bench.size(150), categories=8, sleep=0.02)
        systems = [replace(system, flags=("--quiet", "--workers=8")) for system in systems]
        title = "5 ms away, 20 ms tasks, 8 categories, 8 workers"
        yield from _drain(bench, title, bench.postgres, workload, systems)


def _systems(bench: Bench) -> list[Queued]:
    """This code, and then what it is compared with."""
    others = [checkout(path) for path in bench.against] or [release()]
    return [QUEUED, *others]


def _drain(
    bench: Bench, title: str, new: NewDatabase, workload: Workload, systems: list[Queued]
) -> Iterator[Figure]:
    fixture = backlog(new, workload, release())  # which every later version can open
    standings = bench.compare(*(draining(s.name, fixture, workload, s) for s in systems))
    ours, *others = (standings.best(system.name) for system in systems)
    for theirs in others:
        yield Figure(title, "tasks/s", ours, theirs, at_least=0.9)


def _latency(bench: Bench, title: str, new: NewDatabase, systems: list[Queued]) -> Iterator[Figure]:
    def sample(system: Queued) -> Metrics:
        database = backlog(new, Workload(), release())
        return add_to_start(system, database, Workload(), bench.seconds(3))

    standings = bench.compare(
        *(Contender(s.name, functools.partial(sample, s), once=True) for s in systems)
    )
    ours, *others = (standings.best(system.name, metric="p50") for system in systems)
    for theirs in others:
        yield Figure(f"{title}, add to start, p50", "ms", ours, theirs, at_most=1.1)
