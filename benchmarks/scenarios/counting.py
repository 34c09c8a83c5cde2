"""Whether a status costs what is unfinished, and what an index on the category would cost."""

import contextlib
import statistics
import timeit
from collections.abc import Callable, Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import (
    NewDatabase,
    empty_queue,
    insert,
    insert_finished,
    inserted,
)
from benchmarks.harness.scenario import scenario
from benchmarks.harness.workload import Workload
from queued import Queue
from queued.web import create_app

ORDER = 82


def _overview(queue: Queue) -> Callable[[], object]:
    client = create_app(queue).test_client()
    return lambda: (client.application.extensions["cache"].clear(), client.get("/"))


READS: dict[str, Callable[[Queue], Callable[[], object]]] = {
    "`Queue.status()`": lambda queue: queue.status,
    "an uncached overview": _overview,
    "`Queue.list(category=...)`": lambda queue: lambda: queue.list(category="order:7"),
}


@scenario("counting")
def on_each_database(bench: Bench) -> Iterator[Figure]:
    """Status, the overview and a category's list, with a million finished rows and a thousand."""
    for new in bench.postgres, bench.sqlite:
        big, small = _with_finished(new, bench.size(1_000_000)), _with_finished(new, 1000)
        for name, read in READS.items():
            standings = bench.compare(
                _timed("queued", big, read), _timed("a thousand", small, read)
            )
            times = (standings.best(each, metric="ms") for each in ("queued", "a thousand"))
            yield Figure(f"{big.title}, {name}, a million finished", "ms", *times, at_most=3)


@scenario("category-index", by_default=False)
def with_category_index(bench: Bench) -> Iterator[Figure]:
    """The drain with an index that would make a category's list quick."""
    workload = Workload(bench.size(40_000), 8)
    for new in bench.postgres, bench.sqlite:
        plain, indexed = inserted(new, workload), inserted(new, workload)
        indexed.sql("CREATE INDEX queue_category ON queue (run_category, id)")
        standings = bench.compare(
            draining("indexed", indexed, workload), draining("as it is", plain, workload)
        )
        rates = standings.best("indexed"), standings.best("as it is")
        yield Figure(f"{plain.title}, with an index on the category", "tasks/s", *rates)


def _with_finished(new: NewDatabase, count: int) -> Database:
    database = empty_queue(new)
    insert_finished(database, count, f"'order:' || (n % {count // 10})")
    insert(database, 100, run_category="'order:' || n")
    database.settle()
    return database


def _timed(
    name: str, database: Database, read: Callable[[Queue], Callable[[], object]]
) -> Contender:
    def run() -> Metrics:
        with contextlib.closing(Queue(database.url)) as queue:
            call = read(queue)
            call()  # The first status of a large table counts it all.
            return {"ms": 1000 * statistics.median(timeit.repeat(call, number=1, repeat=5))}

    return Contender(name, run)
