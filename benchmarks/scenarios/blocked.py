"""Whether 100,000 categories that cannot run slow down those that can, on PostgreSQL."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.databases import Database
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import empty_queue, insert, insert_workload
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED, Queued
from benchmarks.harness.workload import Workload
from queued import Queue

ORDER = 60
BLOCKED = 100_000
ORDER_CATEGORY = "'order:' || n"


@scenario("held", seconds=9)
def held(bench: Bench) -> Iterator[Figure]:
    """8 categories beside 100,000 that are held by a failed task, each with another behind it."""
    system = replace(QUEUED, settings='[categories."order:*"]\non_error = "hold"')
    count = bench.size(BLOCKED)
    database = empty_queue(bench.postgres)
    # These are the rows that such failures leave. Having each task fail would take minutes.
    failed = {"status": "'Error'", "error_type": "'Fail'", "error": "'no paper'", "holds": "true"}
    insert(database, count, run_category=ORDER_CATEGORY, finished="now()", **failed)
    _insert_blocked(database, count, parked="true")
    _store_blocks(database, "held", "holds")
    yield _against_unblocked(bench, "Beside 100,000 held categories", database, system)


@scenario("paused", seconds=8)
def paused(bench: Bench) -> Iterator[Figure]:
    """8 categories beside 100,000 that are paused by their prefix."""
    database = empty_queue(bench.postgres)
    _insert_blocked(database, bench.size(BLOCKED))
    with Queue(database.url) as queue:
        queue.pause("order:*")
    yield _against_unblocked(bench, "Beside 100,000 categories paused by prefix", database)


@scenario("paused-each", seconds=8)
def paused_each(bench: Bench) -> Iterator[Figure]:
    """8 categories beside 100,000 that were paused one by one."""
    database = empty_queue(bench.postgres)
    # These are the rows that `pause` leaves. Calling it for each would take minutes.
    _insert_blocked(database, bench.size(BLOCKED), parked="true")
    database.sql("INSERT INTO queue_pauses (pattern, prefix) SELECT run_category, false FROM queue")
    _store_blocks(database, "paused", "parked")
    yield _against_unblocked(bench, "Beside 100,000 categories paused by name", database)


@scenario("closed", seconds=7)
def closed(bench: Bench) -> Iterator[Figure]:
    """8 categories beside 100,000 whose window is closed."""
    day = datetime.now(UTC) + timedelta(days=3)
    system = replace(QUEUED, settings=f'[categories."order:*"]\nwindows = ["{day:%a} 00:00-01:00"]')
    database = empty_queue(bench.postgres)
    _insert_blocked(database, bench.size(BLOCKED))
    yield _against_unblocked(bench, "Beside 100,000 closed categories", database, system)


def _insert_blocked(database: Database, count: int, **columns: str) -> None:
    # No task -1 is ever due, so the order check fails if one of these runs.
    insert(database, count, run_category=ORDER_CATEGORY, payload="""'{"n": -1}'""", **columns)


def _store_blocks(database: Database, reason: str, flag: str) -> None:
    """Store the block that a processor would, at each task that has this flag."""
    database.sql(
        "INSERT INTO queue_blocks (run_category, reason, message, task_id, blocked_at, precedence)"
        f" SELECT run_category, '{reason}', '', id, 0, 0 FROM queue WHERE {flag}"
    )


def _against_unblocked(
    bench: Bench, name: str, blocked: Database, system: Queued = QUEUED
) -> Figure:
    workload = Workload(bench.size(20_000), 8, seconds=10)
    contenders = []
    for label, database in [("queued", blocked), ("none blocked", empty_queue(bench.postgres))]:
        contenders.append(draining(label, database, insert_workload(database, workload), system))
        database.settle()
    standings = bench.compare(*contenders)
    rates = standings.best("queued"), standings.best("none blocked")
    return Figure(name, "tasks/s", *rates, at_least=0.8, control=True)
