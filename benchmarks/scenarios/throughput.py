"""No-op tasks drained in order, beside the peers."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import Bench
from benchmarks.harness.celery import celery_draining
from benchmarks.harness.contenders import SLOW_PEER_SECONDS, draining, peer_draining
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import backlog, inserted
from benchmarks.harness.floor import bare_sql
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import AWA, CELERY, DBOS_TASKS, HUEY, OBAN, PGQUEUER, PROCRASTINATE
from benchmarks.harness.workload import Workload

ORDER = 10
TASKS = 20_000


@scenario("drain-8", seconds=115, runs=3)
def eight_categories(bench: Bench) -> Iterator[Figure]:
    """PostgreSQL, 8 ordered categories, against bare SQL and every peer's unordered drain."""
    ours = Workload(bench.size(TASKS), categories=8)
    capped = Workload(ours.tasks, seconds=bench.seconds(SLOW_PEER_SECONDS))
    few = replace(capped, tasks=bench.size(2500))
    fixture = backlog(bench.postgres, ours)
    standings = bench.compare(
        draining("queued", fixture, ours),
        bare_sql(fixture, ours),
        *peer_draining(PGQUEUER, bench.postgres, Workload(ours.tasks)),
        celery_draining(bench.sqlite, capped),
        *peer_draining(OBAN, bench.postgres, capped),
        *peer_draining(PROCRASTINATE, bench.postgres, few),
        *peer_draining(DBOS_TASKS, bench.postgres, few),
    )
    name, rate = "PostgreSQL, 8 ordered categories", standings.best("queued")
    yield Figure(name, "tasks/s", rate, standings.best("bare SQL"))
    for peer in PGQUEUER, CELERY, OBAN, PROCRASTINATE, DBOS_TASKS:
        yield Figure(
            name,
            "tasks/s",
            rate,
            standings.best(f"{peer.name} unordered"),
            at_least=2 if peer is PGQUEUER else None,
            chart="PostgreSQL: 8 ordered categories, against no order",
        )


@scenario("drain-awa", seconds=25)
def beside_awa(bench: Bench) -> Iterator[Figure]:
    """PostgreSQL, 8 ordered categories, against Awa's unordered drain."""
    ours = Workload(bench.size(TASKS), categories=8)
    theirs = peer_draining(AWA, bench.postgres, Workload(ours.tasks))
    standings = bench.compare(draining("queued", backlog(bench.postgres, ours), ours), *theirs)
    rates = standings.best("queued"), standings.best("Awa unordered")
    yield Figure("PostgreSQL, 8 ordered categories, beside Awa", "tasks/s", *rates)


@scenario("drain-1", seconds=50, runs=3)
def one_category(bench: Bench) -> Iterator[Figure]:
    """PostgreSQL, 1 ordered category, against the best peer's ordered rate."""
    ours = Workload(bench.size(TASKS))
    theirs = Workload(bench.size(2500), ordered=True, seconds=bench.seconds(SLOW_PEER_SECONDS))
    peers = [OBAN, PGQUEUER, PROCRASTINATE]
    standings = bench.compare(
        draining("queued", backlog(bench.postgres, ours), ours),
        *(each for peer in peers for each in peer_draining(peer, bench.postgres, theirs)),
    )
    rates = [standings.best(f"{peer.name} in order") for peer in peers]
    for rank, rate in enumerate(sorted(rates, key=lambda rate: -(rate.value or 0))):
        yield Figure(
            "PostgreSQL, 1 ordered category",
            "tasks/s",
            standings.best("queued"),
            rate,
            at_least=40 if rank == 0 else None,
            chart="PostgreSQL: all in one strict order",
        )


@scenario("drain-1000", seconds=16, runs=3)
def thousand_categories(bench: Bench) -> Iterator[Figure]:
    """PostgreSQL, 1,000 categories, against PGQueuer's unordered drain."""
    yield _against_pgqueuer(bench, "PostgreSQL, 1,000 categories", bench.size(1000), 1.25)


@scenario("drain-each", seconds=18, runs=3)
def category_per_task(bench: Bench) -> Iterator[Figure]:
    """PostgreSQL, one task per category, against PGQueuer's unordered drain."""
    yield _against_pgqueuer(bench, "PostgreSQL, one task per category", bench.size(TASKS), 1)


@scenario("drain-sqlite", seconds=20, runs=3)
def on_sqlite(bench: Bench) -> Iterator[Figure]:
    """SQLite, 8 ordered categories, against bare SQL and Huey."""
    ours = Workload(bench.size(TASKS), categories=8)
    theirs = Workload(ours.tasks, seconds=bench.seconds(SLOW_PEER_SECONDS))
    fixture = backlog(bench.sqlite, ours)
    standings = bench.compare(
        draining("queued", fixture, ours),
        bare_sql(fixture, ours),
        *peer_draining(HUEY, bench.sqlite, theirs),
    )
    name, rate = "SQLite, 8 ordered categories", standings.best("queued")
    yield Figure(name, "tasks/s", rate, standings.best("bare SQL"))
    yield Figure(
        name,
        "tasks/s",
        rate,
        standings.best("Huey unordered"),
        at_least=10,
        chart="SQLite: 8 ordered categories, against no order",
    )


@scenario("drain-results", seconds=11)
def with_results(bench: Bench) -> Iterator[Figure]:
    """No-op tasks that return 2 KB, against those that return nothing."""
    plain = Workload(bench.size(2 * TASKS), categories=8)
    large = Workload(plain.tasks, categories=8, model="bench.result")
    standings = bench.compare(
        draining("queued", inserted(bench.postgres, large), large),
        draining("no result", inserted(bench.postgres, plain), plain),
    )
    rates = standings.best("queued"), standings.best("no result")
    yield Figure("No-op tasks that return 2 KB", "tasks/s", *rates, at_least=0.5, control=True)


def _against_pgqueuer(bench: Bench, name: str, categories: int, target: float) -> Figure:
    ours = Workload(bench.size(TASKS), categories)
    standings = bench.compare(
        draining("queued", backlog(bench.postgres, ours), ours),
        *peer_draining(PGQUEUER, bench.postgres, Workload(ours.tasks)),
    )
    theirs = standings.best("PGQueuer unordered")
    return Figure(name, "tasks/s", standings.best("queued"), theirs, at_least=target)
