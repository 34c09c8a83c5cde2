"""Searching by payload and editing payloads, on each database."""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness.bench import Bench
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.drain import drain
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import empty_queue, insert_workload
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED
from benchmarks.harness.workload import Workload
from queued import Queue

ORDER = 85
# The query that one would write by hand. On the servers, it fails on a row that is not JSON.
BARE_SCANS = {
    "postgres": "payload::json ->> 'order' = '{}'",
    "sqlite": "json_extract(payload, '$.order') = {}",
    "mariadb": "JSON_VALUE(payload, '$.order') = '{}'",
}


@scenario("payload-search")
def payload_search(bench: Bench) -> Iterator[Figure]:
    """One order among a million rows, by its payload, against a bare SQL scan."""
    for kind in filter(bench.includes, BARE_SCANS):
        database = _orders(getattr(bench, kind), bench.size(1_000_000))
        queue = bench.cleanup.enter_context(Queue(database.url))
        # Nearly half of the rows contain a 7, which makes that the hardest value.
        for order in bench.size(18_423), 7:
            sql = f"SELECT count(*) FROM queue WHERE {BARE_SCANS[kind].format(order)}"
            ours = _timed("queued", lambda q=queue, n=order: q.count(payload=f"order={n}"))
            bare = _timed("a bare scan", lambda d=database, s=sql: d.scalar(s))
            standings = bench.compare(ours, bare)
            times = (standings.best(each.name, metric="ms") for each in (ours, bare))
            yield Figure(f"{database.title}, search for order={order}", "ms", *times, at_most=2)


@scenario("edit")
def edit(bench: Bench) -> Iterator[Figure]:
    """Editing 100,000 tasks: its memory against 10,000, and a drain that runs beside it."""
    for kind in filter(bench.includes, BARE_SCANS):
        big, small = (_orders(getattr(bench, kind), bench.size(n)) for n in (100_000, 10_000))
        standings = bench.compare(_memory("queued", big), _memory("a tenth", small))
        sizes = (standings.best(name, metric="MB") for name in ("queued", "a tenth"))
        yield Figure(f"{big.title}, an edit's memory beside its ids", "MB", *sizes, at_most=1.5)
        workload = insert_workload(big, Workload(bench.size(20_000), 8))
        standings = bench.compare(
            _draining("queued", big, workload, edits=True),
            _draining("no edit", big, workload, edits=False),
        )
        rates = standings.best("queued"), standings.best("no edit")
        yield Figure(f"{big.title}, a drain during an edit", "tasks/s", *rates, at_least=0.4)


def _orders(new: Callable[[], Database], count: int) -> Database:
    """Make a queue of tasks that are not due, each with the payload of another order."""
    database = empty_queue(new)
    with Queue(database.url) as queue:
        queue.add_stream(
            {"model": "shop.label", "delay": "7d", "payload": {"order": n, "to": "Main Street"}}
            for n in range(count)
        )
    database.settle()
    return database


def _timed(name: str, count: Callable[[], int]) -> Contender:
    def run() -> Metrics:
        start = time.monotonic()
        assert count() == 1
        return {"ms": (time.monotonic() - start) * 1000}

    return Contender(name, run)


def _edit(queue: Queue) -> list[int]:
    return queue.edit(lambda payload: {**payload, "at": time.time()}, model="shop.label").ids


def _memory(name: str, database: Database) -> Contender:
    def run() -> Metrics:
        with database.copy() as copy, Queue(copy.url) as queue:
            queue.edit(dict, [])  # Connect first.
            tracemalloc.start()
            ids = _edit(queue)
            with_ids, peak = tracemalloc.get_traced_memory()
            del ids
            result_size = with_ids - tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
        return {"MB": (peak - result_size) / 1e6}

    return Contender(name, run)


def _draining(name: str, fixture: Database, workload: Workload, *, edits: bool) -> Contender:
    def run() -> Metrics:
        with fixture.copy() as copy, Queue(copy.url) as queue, ThreadPoolExecutor() as threads:
            rate = threads.submit(lambda: drain(QUEUED, copy, workload).rate)
            while edits and not rate.done():
                _edit(queue)
            return {"rate": rate.result()}

    return Contender(name, run)
