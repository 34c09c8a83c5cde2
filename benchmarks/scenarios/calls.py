"""Workflows that call other tasks, on PostgreSQL."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness import processes
from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import peer_draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import empty_queue, inserted
from benchmarks.harness.processes import BenchmarkError
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import DBOS_CALLS, QUEUED
from benchmarks.harness.trace import Trace
from benchmarks.harness.workload import Workload
from queued import Queue

ORDER = 24
SYSTEM = replace(QUEUED, imports=(*QUEUED.imports, "benchmarks.checkpoint_services"))
_SECONDS = (
    "SELECT extract(epoch FROM max(finished) - min(first_processed))::float FROM queue"
    " WHERE model = 'bench.caller'"
)
_RIGHT = "SELECT count(*) FROM queue WHERE replace(result, ' ', '') = '[0,1,2]'"


@scenario("calls", seconds=35)
def three_calls(bench: Bench) -> Iterator[Figure]:
    """Shared workflows that call three children in turn, each in its category, against DBOS."""
    count = bench.size(3000)
    fixture = inserted(
        bench.postgres, Workload(count, count, model="bench.caller", prefix="order:")
    )

    def run() -> Metrics:
        with fixture.copy() as database:
            _run_until_empty(database)
            if (right := database.scalar(_RIGHT)) != count:
                raise BenchmarkError(f"Only {right} of {count} workflows have their results")
            return {"rate": count / database.scalar(_SECONDS)}

    theirs = peer_draining(DBOS_CALLS, bench.postgres, Workload(bench.size(500)))
    standings = bench.compare(Contender("queued", run), *theirs)
    rates = standings.best("queued"), standings.best("DBOS unordered")
    yield Figure("Workflows that call three children", "tasks/s", *rates, at_least=8)


@scenario("call-many", seconds=12)
def call_many(bench: Bench) -> Iterator[Figure]:
    """One `call_many` of 10,000 children against one of 1,000."""

    def run(children: int) -> Metrics:
        database = empty_queue(bench.postgres)
        with contextlib.closing(Queue(database.url)) as queue:
            task_id = queue.add("bench.many", {"children": children})
            if (runs := _run_until_empty(database).count()) != 2:
                raise BenchmarkError(f"The workflow ran {runs} times")
            return {"s": queue.wait(task_id, 0)}

    sizes = {"queued": 10 * bench.size(1000), "1,000 children": bench.size(1000)}
    standings = bench.compare(
        *(Contender(name, functools.partial(run, size)) for name, size in sizes.items())
    )
    times = (standings.best(name, metric="s") for name in sizes)
    yield Figure("`call_many` of 10,000 children", "s", *times, at_most=12)


def _run_until_empty(database: Database) -> Trace:
    trace = Trace(database.folder)
    processes.run(SYSTEM.command(database, "processor", "--quiet", "--stop-when-empty"), trace.env)
    return trace
