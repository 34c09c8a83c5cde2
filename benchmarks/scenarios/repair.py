"""Editing payloads, on each database."""

import contextlib
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness.bench import Bench
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.drain import drain
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import ORDER_PAYLOAD, empty_queue, insert, insert_workload
from benchmarks.harness.processes import BenchmarkError
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED
from benchmarks.harness.workload import Workload
from queued import Queue

ORDER = 48


class _Stop(Exception):
    """Ends an edit that has outlasted the drain."""


@scenario("edit", seconds=100)
def edit(bench: Bench) -> Iterator[Figure]:
    """Editing 100,000 tasks: its memory against 10,000, and a drain that runs beside it."""
    for new in bench.postgres, bench.sqlite, bench.mariadb:
        big, small = (_orders(new, bench.size(n)) for n in (100_000, 10_000))
        standings = bench.compare(_memory("queued", big), _memory("a tenth", small))
        sizes = (standings.best(name, metric="MB") for name in ("queued", "a tenth"))
        yield Figure(f"{big.title}, an edit's memory beside its ids", "MB", *sizes, at_most=1.5)
        workload = insert_workload(big, Workload(bench.size(20_000), 8))
        standings = bench.compare(
            _draining("queued", big, workload, edits=True),
            _draining("no edit", big, workload, edits=False),
        )
        rates = standings.best("queued"), standings.best("no edit")
        yield Figure(
            f"{big.title}, a drain during an edit", "tasks/s", *rates, at_least=0.4, control=True
        )


def _orders(new: Callable[[], Database], count: int) -> Database:
    """Make a queue of tasks that are not due, each with the payload of another order."""
    database = empty_queue(new)
    later = "'2100-01-01 00:00:00'"
    insert(database, count, model="'shop.label'", payload=ORDER_PAYLOAD, run_at=later)
    database.settle()
    return database


def _edit(queue: Queue, should_stop: Callable[[], bool] = lambda: False) -> list[int]:
    def change(payload: dict) -> dict:
        if should_stop():
            raise _Stop
        return {**payload, "at": time.time()}

    return queue.edit(change, model="shop.label").ids


def _memory(name: str, database: Database) -> Contender:
    def run() -> Metrics:
        with database.copy() as copy, Queue(copy.url) as queue:
            queue.edit(dict, [])  # Connect first.
            tracemalloc.start()
            ids = _edit(queue)
            edited = len(ids)
            with_ids, peak = tracemalloc.get_traced_memory()
            del ids
            result_size = with_ids - tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            if edited != (count := queue.count()):
                raise BenchmarkError(f"The edit changed {edited} of {count} tasks")
        return {"MB": (peak - result_size) / 1e6}

    return Contender(name, run)


def _draining(name: str, fixture: Database, workload: Workload, *, edits: bool) -> Contender:
    def run() -> Metrics:
        with fixture.copy() as copy, Queue(copy.url) as queue, ThreadPoolExecutor() as threads:
            rate = threads.submit(lambda: drain(QUEUED, copy, workload).rate)
            while edits and not rate.done():
                with contextlib.suppress(_Stop):
                    _edit(queue, rate.done)
            return {"rate": rate.result()}

    return Contender(name, run)
