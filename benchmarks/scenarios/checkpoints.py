"""Checkpoints, sleeps and signals, on PostgreSQL."""

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from benchmarks.harness import processes
from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import GAP, draining, peer_draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.drain import working
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import empty_queue, insert, insert_workload, inserted
from benchmarks.harness.processes import BenchmarkError
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import DBOS, QUEUED
from benchmarks.harness.workload import Workload
from queued import Queue

ORDER = 24
SYSTEM = replace(QUEUED, imports=(*QUEUED.imports, "benchmarks.checkpoint_services"))


@scenario("checkpoints", seconds=35)
def five_checkpoints(bench: Bench) -> Iterator[Figure]:
    """Shared tasks of five no-op checkpoints, in 1,000 ordered categories, against DBOS."""
    workloads = {
        kind: Workload(bench.size(8000), bench.size(1000), model=model, prefix="order:")
        for kind, model in [("sync", "bench.steps"), ("async", "bench.steps_async")]
    }
    standings = bench.compare(
        *(
            draining(kind, inserted(bench.postgres, each), each, SYSTEM)
            for kind, each in workloads.items()
        ),
        *peer_draining(DBOS, bench.postgres, Workload(bench.size(1000))),
    )
    for kind in workloads:
        rates = standings.best(kind), standings.best("DBOS unordered")
        name = f"Tasks of five checkpoints, {kind}"
        yield Figure(name, "tasks/s", *rates, at_least=5, control=kind != "sync")


@scenario("suspended", seconds=45)
def beside_suspended(bench: Bench) -> Iterator[Figure]:
    """8 categories beside a million tasks that sleep or wait for a signal."""
    crowded = empty_queue(bench.postgres)
    _insert_suspended(crowded, bench.size(1_000_000))
    workload = Workload(bench.size(50_000), 8)
    contenders = []
    for label, database in [("queued", crowded), ("none suspended", empty_queue(bench.postgres))]:
        contenders.append(draining(label, database, insert_workload(database, workload)))
        database.settle()
    standings = bench.compare(*contenders)
    name, sides = "Beside a million suspended tasks", ("queued", "none suspended")
    yield Figure(name, "tasks/s", *map(standings.best, sides), at_least=0.8, control=True)
    sizes = (standings.best(side, metric="MB") for side in sides)
    yield Figure(f"{name}, the processor's memory", "MB", *sizes, at_most=1.05, control=True)


@scenario("signal-latency", seconds=14)
def signal_latency(bench: Bench) -> Iterator[Figure]:
    """From `signal` until `wait_for` has returned, against add to start."""
    count = max(20, bench.size(150))

    def add(queue: Queue, number: int) -> None:
        queue.add("bench.task", {"n": number})

    def after_add() -> Metrics:
        return _latency(empty_queue(bench.postgres), count, add)

    def after_signal() -> Metrics:
        database = inserted(bench.postgres, Workload(count, model="bench.signalled"))
        _run_until_empty(database)
        return _latency(database, count, lambda queue, number: queue.signal(f"go:{number}"))

    standings = bench.compare(
        Contender("queued", after_signal), Contender("add to start", after_add)
    )
    times = (standings.best(name, metric="p50") for name in ("queued", "add to start"))
    yield Figure("Signal to running again, p50", "ms", *times, at_most=2, control=True)


@scenario("long-process", seconds=20)
def long_process(bench: Bench) -> Iterator[Figure]:
    """One task with 10,000 checkpoints against one with 1,000, and resuming it."""

    def run(checkpoints: int) -> Metrics:
        database = empty_queue(bench.postgres)
        with contextlib.closing(Queue(database.url)) as queue:
            task_id = queue.add("bench.long", {"checkpoints": checkpoints})
            while not queue.get(task_id).final:
                _run_until_empty(database)
            seconds: Metrics = queue.wait(task_id)
        return seconds

    sizes = {"queued": 10 * bench.size(1000), "1,000 checkpoints": bench.size(1000)}
    standings = bench.compare(
        *(Contender(name, functools.partial(run, size)) for name, size in sizes.items())
    )
    long, short = (standings.best(name, metric="first") for name in sizes)
    yield Figure("A task with 10,000 checkpoints", "s", long, short, at_most=12)
    resumed = standings.best("queued", metric="resumed")
    yield Figure(
        "Resuming that task", "s", resumed, replace(long, label="its first run"), control=True
    )


def _run_until_empty(database: Database) -> None:
    processes.run(SYSTEM.command(database, "processor", "--quiet", "--stop-when-empty"))


def _latency(database: Database, count: int, send: Callable[[Queue, int], object]) -> Metrics:
    """Milliseconds from each call of `send` to its handler's start, on an idle queue."""
    sent, pauses = [], random.Random(0)
    with (
        contextlib.closing(Queue(database.url)) as queue,
        working(SYSTEM, database, Workload(count)) as (trace, daemons),
    ):
        for number in range(count):
            sent.append(time.monotonic())
            send(queue, number)
            if not trace.wait_for(number + 1, 60, daemons):
                raise BenchmarkError(f"Task {number} did not run")
            time.sleep(GAP * pauses.uniform(0.5, 1.5) if number else 0.5)
    # Task 0 waited for the workers to start.
    waits = [(r.start - sent[r.number]) * 1000 for r in trace.records() if r.number]
    return {"p50": statistics.median(waits)}


def _insert_suspended(database: Database, count: int) -> None:
    """Add rows as they are once their tasks are suspended: half asleep, and half waiting."""
    run_at = "CASE WHEN n % 2 = 0 THEN now() + interval '3 days' ELSE '9998-01-01Z' END"
    # No task -1 is ever due, so the order check fails if one of these runs.
    insert(database, count, run_category="'order:' || n", run_at=run_at, payload="""'{"n": -1}'""")
    database.sql(
        "INSERT INTO queue_checkpoints"
        " (task_id, step, name, occurrence, number, kind, awaits, started, until)"
        " SELECT id, 'run', 'paid:' || id, waits::int, 1,"
        " CASE WHEN waits THEN 'signal' ELSE 'sleep' END, CASE WHEN waits THEN 'paid:' || id END,"
        " now(), CASE WHEN NOT waits THEN run_at END"
        " FROM (SELECT id, run_at, run_at > '9000-01-01Z' AS waits FROM queue) AS tasks"
    )
