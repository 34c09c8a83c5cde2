"""What a million finished rows cost. Each database's table is built once, for all its figures."""

import contextlib
import functools
import statistics
import timeit
from collections.abc import Callable, Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining, draining_in_place
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import (
    ORDER_PAYLOAD,
    NewDatabase,
    empty_queue,
    insert,
    insert_finished,
    insert_workload,
    inserted,
)
from benchmarks.harness.processes import BenchmarkError
from benchmarks.harness.scenario import scenario
from benchmarks.harness.workload import Workload
from benchmarks.scenarios.big_table import MILLION, TASKS, against_small
from queued import Queue
from queued.web import create_app

ORDER = 47
# The search that one would write by hand. On the servers, it fails on a row that is not JSON.
BARE_SCANS = {
    "PostgreSQL": "payload::json ->> 'order' = '{}'",
    "SQLite": "json_extract(payload, '$.order') = {}",
    "MariaDB": "JSON_VALUE(payload, '$.order') = '{}'",
}


def _page(address: str, queue: Queue) -> Callable[[], object]:
    client = create_app(queue, authorize=lambda environ: True).test_client()

    def visit() -> None:
        client.application.extensions["cache"].clear()
        if (status := client.get(address).status_code) != 200:
            raise BenchmarkError(f"{address} answered {status}")

    return visit


READS: dict[str, Callable[[Queue], Callable[[], object]]] = {
    "`Queue.status()`": lambda queue: queue.status,
    "an uncached overview": functools.partial(_page, "/"),
    "a category's page": functools.partial(_page, "/category?name=order:7"),
    "`Queue.list(category=...)`": lambda queue: lambda: queue.list(category="order:7"),
}


@scenario("finished", seconds=45, runs=3)
def on_postgres(bench: Bench) -> Iterator[Figure]:
    """A million finished rows: the drain, status, overview, a category's list and a search."""
    yield from _measure(bench, bench.postgres)


@scenario("finished-sqlite", seconds=40, runs=3)
def on_sqlite(bench: Bench) -> Iterator[Figure]:
    """The same on SQLite."""
    yield from _measure(bench, bench.sqlite)


@scenario("finished-mariadb", seconds=90, runs=3)
def on_mariadb(bench: Bench) -> Iterator[Figure]:
    """The same on MariaDB."""
    yield from _measure(bench, bench.mariadb)


@scenario("category-index", seconds=15)
def with_category_index(bench: Bench) -> Iterator[Figure]:
    """The drain with the index that makes a category's list quick, and without it."""
    workload = Workload(bench.size(40_000), 8)
    for new in bench.postgres, bench.sqlite:
        plain, indexed = inserted(new, workload), inserted(new, workload)
        plain.sql("DROP INDEX queue_by_category")
        standings = bench.compare(
            draining("indexed", indexed, workload), draining("no index", plain, workload)
        )
        rates = standings.best("indexed"), standings.best("no index")
        name = f"{plain.title}, with an index on the category"
        yield Figure(name, "tasks/s", *rates, at_least=0.9, control=True)


def _measure(bench: Bench, new: NewDatabase) -> Iterator[Figure]:
    big, small = _with_finished(new, bench.size(MILLION)), _with_finished(new, 1000)

    def drain_behind_them() -> Metrics:
        workload = insert_workload(big, Workload(bench.size(TASKS), 8))
        return draining_in_place(big, workload).run()

    # The drains come first, since a status stores a count that processors then keep renewing.
    yield from against_small(
        bench, new, "a million finished", Contender("queued", drain_behind_them)
    )
    for database in big, small:
        insert(database, 100, run_category="'order:' || n")
        database.settle()
    yield from _reads(bench, big, small)
    yield from _searches(bench, big)


def _with_finished(new: NewDatabase, count: int) -> Database:
    """Half are in the drain's 8 categories, and the others in categories of five tasks."""
    database = empty_queue(new)
    category = f"CASE WHEN n < {count // 2} THEN 'k' || (n % 8)"
    category += f" ELSE 'order:' || (n % {count // 10}) END"
    insert_finished(database, count, category, payload=ORDER_PAYLOAD)
    return database


def _reads(bench: Bench, big: Database, small: Database) -> Iterator[Figure]:
    for name, read in READS.items():
        with Queue(big.url) as ours, Queue(small.url) as theirs:
            calls = {"queued": read(ours), "a thousand": read(theirs)}
            for call in calls.values():
                call()  # The first status of a large table counts it all.
            standings = bench.compare(*(_timed(*each, repeat=3) for each in calls.items()))
        times = (standings.best(each, metric="ms") for each in calls)
        yield Figure(f"{big.title}, a million finished, {name}", "ms", *times, at_most=3)


def _searches(bench: Bench, database: Database) -> Iterator[Figure]:
    with contextlib.closing(Queue(database.url)) as queue:
        queue.get(1)  # Connect first.
        # Nearly half of the rows contain a 7, which makes that the hardest value.
        for order in bench.size(18_423), 7:
            sql = f"SELECT count(*) FROM queue WHERE {BARE_SCANS[database.title].format(order)}"
            counts = {
                "queued": functools.partial(queue.count, payload=f"order={order}"),
                "a bare scan": functools.partial(database.scalar, sql),
            }
            standings = bench.compare(
                *(_timed(name, functools.partial(_find_one, each)) for name, each in counts.items())
            )
            times = (standings.best(name, metric="ms") for name in counts)
            name = f"{database.title}, a million finished, search for order={order}"
            yield Figure(name, "ms", *times, at_most=2)


def _find_one(count: Callable[[], int]) -> None:
    if (found := count()) != 1:
        raise BenchmarkError(f"The search should find one task, but found {found}")


def _timed(name: str, call: Callable[[], object], repeat: int = 1) -> Contender:
    def run() -> Metrics:
        return {"ms": 1000 * statistics.median(timeit.repeat(call, number=1, repeat=repeat))}

    return Contender(name, run)
