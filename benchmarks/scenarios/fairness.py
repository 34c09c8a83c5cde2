"""What busy or throttled categories cost the others."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

import psutil

from benchmarks.harness.bench import Bench
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import inserted
from benchmarks.harness.processes import daemon
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED, SHARED
from benchmarks.harness.trace import Trace
from benchmarks.harness.workload import Workload

ORDER = 24
SLOTS = 200


@scenario("fairness", seconds=8, runs=3)
def behind_a_busy_family(bench: Bench) -> Iterator[Figure]:
    """One task added to `mail` while 5,000 `hook:N` categories are busy."""
    from queued import Queue

    workload = Workload(50_000, 5000, sleep=0.1, model="bench.async", prefix="hook:")
    fixture = inserted(bench.postgres, workload)

    def overtaken() -> Metrics:
        with fixture.copy() as database, contextlib.closing(Queue(database.url)) as queue:
            trace = Trace(database.folder, workload.sleep)
            command = SHARED.workers(database, workload)[0]
            with daemon(command, database.folder / "log", trace.env) as processor:
                trace.wait_for(5 * SLOTS, 60, [processor])
                task_id = queue.add("bench.async", {"n": -1}, run_category="mail")
                added = time.monotonic()
                queue.wait(task_id, timeout=60)
                processor.stop()
            records = trace.records()
        [started] = [record.start for record in records if record.number == -1]
        return {"starts": sum(added < record.start < started for record in records)}

    starts = bench.compare(Contender("queued", overtaken)).best("queued", metric="starts")
    name = f"Starts before one task in another family, with {SLOTS} slots"
    yield Figure(name, "tasks", starts, at_most=3 * SLOTS)


@scenario("throttled", seconds=11)
def waiting_for_one_limit(bench: Bench) -> Iterator[Figure]:
    """The processor's CPU time while 20,000 categories wait for one rate limit."""
    workload = Workload(bench.size(20_000), bench.size(20_000), prefix="tenant:")
    fixture = inserted(bench.postgres, workload)
    system = replace(QUEUED, settings='[defaults]\nlimit = "api"\n[limits.api]\nrate = "1/h"')

    def usage() -> Metrics:
        with fixture.copy() as database:
            trace = Trace(database.folder)
            command = system.workers(database, workload)[0]
            with daemon(command, database.folder / "log", trace.env) as processor:
                trace.wait_for_first([processor])
                time.sleep(bench.seconds(3))
                return {"%": psutil.Process(processor.process.pid).cpu_percent(bench.seconds(5))}

    used = bench.compare(Contender("queued", usage)).best("queued", metric="%")
    name = "20,000 categories wait for one limit"
    yield Figure(name, "% of a core", used, at_most=3)
