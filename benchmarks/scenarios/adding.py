"""How fast tasks go in, on PostgreSQL."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import adding
from benchmarks.harness.contest import Contender
from benchmarks.harness.figures import Figure
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import PGQUEUER, QUEUED

ORDER = 30


@scenario("add", seconds=9, runs=3)
def one_by_one(bench: Bench) -> Iterator[Figure]:
    """`add` with a commit each, against PGQueuer."""
    yield _figure(bench, "`add`, one commit each", _pair(bench, 1500), at_least=1)


@scenario("add-bulk", seconds=7, runs=3)
def in_bulk(bench: Bench) -> Iterator[Figure]:
    """`add_many` with 1,000 tasks per call, against PGQueuer."""
    yield _figure(bench, "`add_many`, 1,000 per call", _pair(bench, 20_000, 1000), at_least=2)


@scenario("producers", seconds=10)
def concurrent_producers(bench: Bench) -> Iterator[Figure]:
    """`add` from 4 and 16 processes at once, beside PGQueuer."""
    for count in 4, 16:
        label = f"{count} producers"
        pair = [replace(each, variant=label) for each in _pair(bench, 1600, producers=count)]
        yield _figure(bench, f"`add`, {label}", pair)


def _pair(bench: Bench, tasks: int, per_call: int = 1, producers: int = 1) -> list[Contender]:
    return [
        adding(system, bench.postgres, bench.size(tasks), per_call=per_call, producers=producers)
        for system in (QUEUED, PGQUEUER)
    ]


def _figure(
    bench: Bench, name: str, pair: list[Contender], at_least: float | None = None
) -> Figure:
    standings = bench.compare(*pair)
    return Figure(name, "tasks/s", standings.best("queued"), standings.best("PGQueuer"), at_least)
