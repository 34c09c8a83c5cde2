"""What a parent with many children costs."""

import functools
import json
from collections.abc import Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.drain import drain
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import NewDatabase, empty_queue, insert, insert_workload
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED
from benchmarks.harness.workload import Workload

ORDER = 70


@scenario("tree", seconds=25)
def on_postgres(bench: Bench) -> Iterator[Figure]:
    """A parent with 100,000 children, against one with 10,000 and against flat tasks."""
    yield from _compare(bench, bench.postgres)


@scenario("tree-sqlite", seconds=19)
def on_sqlite(bench: Bench) -> Iterator[Figure]:
    """The same on SQLite."""
    yield from _compare(bench, bench.sqlite)


def _compare(bench: Bench, new: NewDatabase) -> Iterator[Figure]:
    empty, flat = empty_queue(new), empty_queue(new)
    workload = insert_workload(flat, Workload(bench.size(100_000)))
    flat.settle()
    standings = bench.compare(
        Contender("queued", functools.partial(_run_tree, empty, bench.size(100_000))),
        Contender("10,000 children", functools.partial(_run_tree, empty, bench.size(10_000))),
        draining("flat tasks", flat, workload),
    )
    name = f"{empty.title}, 100,000 children"
    times = (standings.best(each, metric="seconds") for each in ("queued", "10,000 children"))
    yield Figure(f"{name}, the whole tree", "s", *times, at_most=12)
    rates = standings.best("queued"), standings.best("flat tasks")
    yield Figure(f"{name}, their drain", "tasks/s", *rates, at_least=0.5, control=True)


def _run_tree(empty: Database, children: int) -> Metrics:
    with empty.copy() as database:
        payload = json.dumps({"children": children})
        insert(database, 1, model="'bench.parent'", payload=f"'{payload}'")
        # Not capped: the time of part of a tree says nothing.
        result = drain(QUEUED, database, Workload(1 + children, seconds=float("inf")))
    first_child = result.records[1]
    return {"seconds": result.seconds, "rate": children / (result.end - first_child.start)}
