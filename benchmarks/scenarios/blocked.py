"""Whether 100,000 categories that cannot run slow down those that can, on PostgreSQL."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from benchmarks.harness import processes
from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.databases import Database
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import empty_queue, insert, insert_workload
from benchmarks.harness.processes import BenchmarkError
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED, Queued
from benchmarks.harness.workload import Workload

ORDER = 60
BLOCKED = 100_000
ORDER_CATEGORY = "'order:' || n"


@scenario("held")
def held(bench: Bench) -> Iterator[Figure]:
    """8 categories beside 100,000 that are held by a failed task, each with another behind it."""
    system = replace(QUEUED, settings='[categories."order:*"]\non_error = "hold"')
    count = bench.size(BLOCKED)
    database = empty_queue(bench.postgres)
    insert(database, count, model="'bench.fail'", run_category=ORDER_CATEGORY)
    _insert_blocked(database, count)
    database.settle()
    processes.run(system.command(database, "processor", "--quiet", "--stop-when-empty"))
    statuses = database.sql("SELECT status, count(*) FROM queue GROUP BY status ORDER BY status")
    if statuses != [("Error", count), ("Pending", count)]:
        raise BenchmarkError(f"{count} categories should be held, but the table has {statuses}")
    yield _against_unblocked(bench, "Beside 100,000 held categories", database, system)


@scenario("paused")
def paused(bench: Bench) -> Iterator[Figure]:
    """8 categories beside 100,000 that are paused by their prefix."""
    database = empty_queue(bench.postgres)
    _insert_blocked(database, bench.size(BLOCKED))
    _pause(database, ["order:*"])
    yield _against_unblocked(bench, "Beside 100,000 categories paused by prefix", database)


@scenario("paused-each", by_default=False)
def paused_each(bench: Bench) -> Iterator[Figure]:
    """8 categories beside 100,000 that were paused one by one, which takes a while."""
    database = empty_queue(bench.postgres)
    _insert_blocked(database, bench.size(BLOCKED))
    # Only the fixture is spared the syncs: a copy does not inherit this.
    database.sql(f'ALTER DATABASE "{database.folder.name}" SET synchronous_commit = off')
    _pause(database, [f"order:{n}" for n in range(bench.size(BLOCKED))])
    yield _against_unblocked(bench, "Beside 100,000 categories paused by name", database)


@scenario("closed")
def closed(bench: Bench) -> Iterator[Figure]:
    """8 categories beside 100,000 whose window is closed."""
    day = datetime.now(UTC) + timedelta(days=3)
    system = replace(QUEUED, settings=f'[categories."order:*"]\nwindows = ["{day:%a} 00:00-01:00"]')
    database = empty_queue(bench.postgres)
    _insert_blocked(database, bench.size(BLOCKED))
    yield _against_unblocked(bench, "Beside 100,000 closed categories", database, system)


def _insert_blocked(database: Database, count: int) -> None:
    # No task -1 is ever due, so the order check fails if one of these runs.
    insert(database, count, run_category=ORDER_CATEGORY, payload="""'{"n": -1}'""")


def _pause(database: Database, categories: list[str]) -> None:
    from queued import Queue

    with contextlib.closing(Queue(database.url)) as queue:
        for category in categories:
            queue.pause(category)


def _against_unblocked(
    bench: Bench, name: str, blocked: Database, system: Queued = QUEUED
) -> Figure:
    workload = Workload(bench.size(20_000), 8, seconds=10)
    contenders = []
    for label, database in [("queued", blocked), ("none blocked", empty_queue(bench.postgres))]:
        contenders.append(draining(label, database, insert_workload(database, workload), system))
        database.settle()
    standings = bench.compare(*contenders)
    return Figure(name, "tasks/s", standings.best("queued"), standings.best("none blocked"), 0.8)
