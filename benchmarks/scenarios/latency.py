"""From the call that adds a task to its handler's start, on an idle queue."""

import functools
import statistics
from collections.abc import Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import at_its_best
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.drain import working
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import NewDatabase, backlog
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import HUEY, PGQUEUER, QUEUED, Peer, System
from benchmarks.harness.workload import Workload

ORDER = 40
GAP = 0.02  # mean seconds of idleness before each add


@scenario("latency")
def on_postgres(bench: Bench) -> Iterator[Figure]:
    """Add to start on PostgreSQL, against PGQueuer."""
    # A small batch is PGQueuer's quickest here.
    yield from _compare(bench, "PostgreSQL", bench.postgres, PGQUEUER, Workload(concurrency=10), 1)


@scenario("latency-sqlite")
def on_sqlite(bench: Bench) -> Iterator[Figure]:
    """Add to start on SQLite, against Huey with its default polling."""
    yield from _compare(bench, "SQLite", bench.sqlite, HUEY, Workload(), 0.25)


def _compare(
    bench: Bench, title: str, new: NewDatabase, peer: Peer, workload: Workload, target: float
) -> Iterator[Figure]:
    def sample(system: System) -> Metrics:
        database = backlog(new, workload, system)
        with working(system, database, workload) as (trace, _):
            sent = system.drive(
                "ping", database, workload, trace.env, seconds=bench.seconds(3), gap=GAP
            )
        # Task 0 waited for the workers to start.
        waits = [(r.start - sent[r.number]) * 1000 for r in trace.records() if r.number]
        percentiles = statistics.quantiles(waits, n=100, method="inclusive")
        return {"p50": percentiles[49], "p99": percentiles[98], "samples": len(waits)}

    standings = bench.compare(
        Contender("queued", functools.partial(sample, QUEUED)),
        *at_its_best(peer, peer.name, sample),
    )
    for metric in ("p50", "p99"):
        ours, theirs = (standings.best(name, metric=metric) for name in ("queued", peer.name))
        yield Figure(f"{title}, add to start, {metric}", "ms", ours, theirs, at_most=target)
