"""Services that take their tasks in chunks, on PostgreSQL, with default logging."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.drain import drain
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.fixtures import inserted
from benchmarks.harness.ledger import LOOP, commit_loop, with_ledger
from benchmarks.harness.processes import BenchmarkError, daemon
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import LOGGING
from benchmarks.harness.trace import Trace
from benchmarks.harness.workload import Workload
from queued import Queue
from tests.support.waiting import wait_until

ORDER = 6
SYSTEM = replace(LOGGING, flags=("--workers=2",), imports=("benchmarks.chunk_services",))
CHUNK, CALL_SECONDS, WORKERS = 100, 0.1, 8


@scenario("chunk-ledger", seconds=25, runs=3)
def ledger(bench: Bench) -> Iterator[Figure]:
    """Exactly-once rows in one category, 500 to a call, against a loop of commits."""
    workload = Workload(bench.size(30_000), model="bench.ledger")
    ours = draining("queued", with_ledger(inserted(bench.postgres, workload)), workload, SYSTEM)
    loop = functools.partial(commit_loop, with_ledger(bench.postgres()), bench.size(3000))
    standings = bench.compare(ours, Contender(LOOP, loop))
    rates = standings.best("queued"), standings.best(LOOP)
    yield Figure("Exactly-once rows, 1 category, `chunk = 500`", "tasks/s", *rates, at_least=5)


@scenario("chunk-calls", seconds=15)
def slow_calls(bench: Bench) -> Iterator[Figure]:
    """Calls of 100 ms with 100 tasks each, on 8 workers, with a category for every task."""
    count = bench.size(50_000)
    workload = Workload(count, count, model="bench.bulk", prefix="sku:")
    fixture = inserted(bench.postgres, workload)

    def run() -> Metrics:
        with fixture.copy() as database:
            done = drain(replace(SYSTEM, flags=(f"--workers={WORKERS}",)), database, workload)
        calls = len({record.start for record in done.records})
        # A call is traced at its end.
        return {"rate": count / (done.seconds + CALL_SECONDS), "size": count / calls}

    standings = bench.compare(Contender("queued", run))
    name = "Calls of 100 ms, `chunk = 100`, 8 workers"
    ideal = Reading("ideal", WORKERS * CHUNK / CALL_SECONDS)
    yield Figure(name, "tasks/s", standings.best("queued"), ideal, at_least=0.8)
    size = standings.best("queued", metric="size")
    yield Figure(f"{name}, a chunk's size", "tasks", size, Reading("full", CHUNK), at_least=0.95)


@scenario("chunk-bad-task", seconds=12)
def one_bad_task(bench: Bench) -> Iterator[Figure]:
    """10,000 tasks in one category, of which one makes its chunk raise."""
    workload = Workload(bench.size(100) * CHUNK, model="bench.picky")

    def run() -> Metrics:
        database = inserted(bench.postgres, workload)
        trace, command = Trace(database.folder), SYSTEM.command(database, "processor")
        with Queue(database.url) as queue, daemon(command, database.folder / "log", trace.env):
            wait_until(lambda: queue.get(51).final and queue.get(workload.tasks).final, timeout=60)
            wait_until(lambda: queue.count(status="Complete") == workload.tasks - 1)
            if queue.get(51).status != "Error":
                raise BenchmarkError("The bad task did not fail")
        return {"calls": trace.count() - workload.tasks // CHUNK}

    calls = bench.compare(Contender("queued", run)).best("queued", metric="calls")
    yield Figure("One bad task among 10,000", "further calls", calls, at_most=20)
