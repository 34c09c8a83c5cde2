"""From the call that adds a task to its handler's start, on an idle queue."""

import functools
from collections.abc import Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import add_to_start, at_its_best
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import NewDatabase, backlog
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import HUEY, LOGGING, PGQUEUER, Peer, System
from benchmarks.harness.workload import Workload

ORDER = 40


@scenario("latency", seconds=42, runs=3)
def on_postgres(bench: Bench) -> Iterator[Figure]:
    """Add to start on PostgreSQL, against PGQueuer."""
    # A small batch is PGQueuer's quickest here.
    yield from _compare(bench, "PostgreSQL", bench.postgres, PGQUEUER, Workload(concurrency=10), 1)


@scenario("latency-sqlite", seconds=13)
def on_sqlite(bench: Bench) -> Iterator[Figure]:
    """Add to start on SQLite, against Huey with its default polling."""
    yield from _compare(bench, "SQLite", bench.sqlite, HUEY, Workload(), 0.25)


def _compare(
    bench: Bench, title: str, new: NewDatabase, peer: Peer, workload: Workload, target: float
) -> Iterator[Figure]:
    def sample(system: System) -> Metrics:
        return add_to_start(system, backlog(new, workload, system), workload, bench.seconds(3))

    standings = bench.compare(
        Contender("queued", functools.partial(sample, LOGGING)),
        *at_its_best(peer, peer.name, sample),
    )
    for metric in ("p50", "p99"):
        ours, theirs = (standings.best(name, metric=metric) for name in ("queued", peer.name))
        yield Figure(f"{title}, add to start, {metric}", "ms", ours, theirs, at_most=target)
