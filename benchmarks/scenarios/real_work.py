"""Tasks that write, fail or run at most once, with default settings and logging."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining, peer_draining
from benchmarks.harness.contest import Contender
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import NewDatabase, inserted
from benchmarks.harness.ledger import LOOP, commit_loop, with_ledger
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import LOGGING, PGQUEUER
from benchmarks.harness.workload import Workload

ORDER = 5
SYSTEM = replace(LOGGING, flags=("--workers=2",), imports=("benchmarks.real_services",))
SECONDS = 4


@scenario("writing", seconds=70, runs=3)
def writing(bench: Bench) -> Iterator[Figure]:
    """PostgreSQL: transactional tasks and those that run once, against a loop of commits."""
    yield from _against_loop(bench, bench.postgres, targets=(0.4, 0.4, 0.5))


@scenario("writing-others", seconds=50)
def writing_elsewhere(bench: Bench) -> Iterator[Figure]:
    """The same on SQLite and MariaDB."""
    for new in bench.sqlite, bench.mariadb:
        yield from _against_loop(bench, new, targets=(None, None, None))


@scenario("failing", seconds=50, runs=3)
def failing(bench: Bench) -> Iterator[Figure]:
    """PostgreSQL: tasks that all fail, against PGQueuer's."""
    theirs = Workload(bench.size(10_000), fails=True, seconds=bench.seconds(SECONDS))
    ours = _failing(bench, bench.postgres)
    standings = bench.compare(*ours, *peer_draining(PGQUEUER, bench.postgres, theirs))
    for each in ours:
        rates = standings.best(each.name), standings.best("PGQueuer unordered")
        yield Figure(each.name, "tasks/s", replace(rates[0], label="queued"), rates[1], 0.5)


@scenario("failing-others", seconds=30)
def failing_elsewhere(bench: Bench) -> Iterator[Figure]:
    """The same on SQLite and MariaDB, which PGQueuer does not run on."""
    ours = [*_failing(bench, bench.sqlite), *_failing(bench, bench.mariadb)]
    standings = bench.compare(*ours)
    for each in ours:
        yield Figure(each.name, "tasks/s", replace(standings.best(each.name), label="queued"))


@scenario("logs", seconds=45, runs=3)
def kept_logs(bench: Bench) -> Iterator[Figure]:
    """PostgreSQL: tasks that log nothing or three lines, against `keep_logs = "none"`."""
    keeping = replace(SYSTEM, imports=(*LOGGING.imports, *SYSTEM.imports))
    dropping = replace(keeping, settings='[defaults]\nkeep_logs = "none"\n')
    for name, model, count, target in [
        ("Tasks that log nothing", "bench.task", 30_000, 0.97),
        ("Tasks that log three lines", "bench.logging", 8000, 0.7),
    ]:
        workload = Workload(bench.size(count), 8, model=model)
        fixture = inserted(bench.postgres, workload)
        sides = {"queued": keeping, '`keep_logs = "none"`': dropping}
        standings = bench.compare(*(draining(n, fixture, workload, s) for n, s in sides.items()))
        yield Figure(name, "tasks/s", *map(standings.best, sides), at_least=target)


def _failing(bench: Bench, new: NewDatabase) -> list[Contender]:
    tasks = bench.size(10_000)
    final = Workload(tasks, 8, seconds=bench.seconds(SECONDS), model="bench.final", fails=True)
    retried = replace(final, categories=tasks, model="bench.retried", prefix="order:")
    return [
        _draining(new, "tasks that fail for good, 8 categories", final),
        _draining(new, "tasks that fail and will be retried, a category each", retried),
    ]


def _against_loop(
    bench: Bench, new: NewDatabase, targets: tuple[float | None, ...]
) -> Iterator[Figure]:
    one = Workload(bench.size(4000), seconds=bench.seconds(SECONDS), model="bench.transactional")
    eight = replace(one, categories=8)
    ours = [
        _draining(new, "transactional, one `INSERT`, 1 category", one),
        _draining(new, "transactional, one `INSERT`, 8 categories", eight),
        _draining(new, "`max_executions = 1`, 8 categories", replace(eight, model="bench.once")),
    ]
    loop = functools.partial(commit_loop, with_ledger(new()), one.tasks)
    standings = bench.compare(*ours, Contender(LOOP, loop))
    for each, target in zip(ours, targets, strict=True):
        rate = replace(standings.best(each.name), label="queued")
        yield Figure(each.name, "tasks/s", rate, standings.best(LOOP), at_least=target)


def _draining(new: NewDatabase, what: str, workload: Workload) -> Contender:
    fixture = with_ledger(inserted(new, workload))
    return draining(f"{fixture.title}, {what}", fixture, workload, SYSTEM)
