"""A steady mix of every kind of work, with and without another connection's snapshot."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import add_to_start
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.drain import drain
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.fixtures import NewDatabase, backlog, empty_queue, insert_workload
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import LOGGING, QUEUED, Queued, release
from benchmarks.harness.workload import Workload
from benchmarks.mix import run
from benchmarks.mix.run import Sample

ORDER = 6


@scenario("mix", seconds=60)
def on_postgres(bench: Bench) -> Iterator[Figure]:
    """PostgreSQL: the CPU that a task of the mix takes, against release 0.2.0."""
    yield from _beside_release(bench, "PostgreSQL", bench.postgres, 0.5)


@scenario("mix-others", seconds=120)
def elsewhere(bench: Bench) -> Iterator[Figure]:
    """The same on SQLite and MariaDB."""
    yield from _beside_release(bench, "SQLite", bench.sqlite, None)
    yield from _beside_release(bench, "MariaDB", bench.mariadb, None)


@scenario("mix-snapshot", seconds=650)
def under_snapshot(bench: Bench) -> Iterator[Figure]:
    """PostgreSQL: the mix while a snapshot is held for ten minutes."""
    database, period, held = empty_queue(bench.postgres), bench.seconds(30), []
    with run.running(QUEUED, database) as mix:
        usual = mix.sample(period)
        run.show(usual)
        with database.snapshot():
            for _ in range(20):
                held.append(mix.sample(period))
                run.show(held[-1])
    name = "The mix under a snapshot of ten minutes"
    worst = Reading("queued", max(each.p99 for each in held) * 1000)
    without = Reading("no snapshot", usual.p99 * 1000)
    yield Figure(f"{name}, add to start, the worst p99 of any 30 s", "ms", worst, at_most=1000)
    yield Figure("The mix before that snapshot, add to start, p99", "ms", without)
    for part, samples in ("on average", held), ("in its last 30 s", held[-1:]):
        ours = Reading("queued", _database_ms(samples))
        without = Reading("no snapshot", _database_ms([usual]))
        yield Figure(f"{name}, the database's CPU {part}", "ms a task", ours, without, at_most=2)


@scenario("snapshot-latency", seconds=45)
def after_many(bench: Bench) -> Iterator[Figure]:
    """Add to start once 200,000 tasks have finished under a snapshot, against none held."""

    def measure(is_held: bool) -> Metrics:
        database = empty_queue(bench.postgres)
        with database.snapshot() if is_held else contextlib.nullcontext():
            old = insert_workload(database, Workload(bench.size(200_000), 8, prefix="old"))
            drain(QUEUED, database, old)
            return add_to_start(LOGGING, database, Workload(after_id=old.tasks), bench.seconds(3))

    standings = bench.compare(
        Contender("queued", functools.partial(measure, True)),
        Contender("no snapshot", functools.partial(measure, False)),
    )
    waits = (standings.best(name, "p50") for name in ("queued", "no snapshot"))
    yield Figure(
        "Add to start after 200,000 tasks under a snapshot, p50", "ms", *waits, at_most=1.5
    )


def _database_ms(samples: Sequence[Sample]) -> float:
    return sum(each.database_cpu for each in samples) / sum(each.tasks for each in samples) * 1000


def _beside_release(
    bench: Bench, title: str, new: NewDatabase, target: float | None
) -> Iterator[Figure]:
    def measure(system: Queued) -> Metrics:
        with run.running(system, backlog(new, Workload(), system)) as mix:
            sample = mix.sample(bench.seconds(20))
        run.show(sample)
        cpu = sample.processors_cpu + sample.database_cpu
        return {"cpu": cpu / sample.tasks * 1000, "p99": sample.p99 * 1000}

    systems = QUEUED, release()
    standings = bench.compare(*(Contender(s.name, functools.partial(measure, s)) for s in systems))
    cpu, p99 = ([standings.best(s.name, metric) for s in systems] for metric in ("cpu", "p99"))
    yield Figure(f"{title}, the mix, CPU", "ms a task", *cpu, at_most=target)
    yield Figure(f"{title}, the mix, add to start, p99", "ms", *p99)
