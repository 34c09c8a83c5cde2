"""Celery, Procrastinate and DBOS, on tasks that do nothing and on tasks that wait 100 ms."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining, peer_draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import inserted
from benchmarks.harness.processes import daemon
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import CELERY, DBOS, PROCRASTINATE
from benchmarks.harness.trace import Trace
from benchmarks.harness.workload import Workload
from benchmarks.scenarios.shared import WAIT, hooks, with_slots
from tests.support.rabbitmq import RabbitMQ

ORDER = 23
SECONDS = 4
DBOS_TASKS = replace(DBOS, driver="dbos_task")
QUICK_POOL = ["--pool=solo", "--prefetch-multiplier=200"]
WAITING_POOL = ["--pool=gevent", "--concurrency=500", "--prefetch-multiplier=4"]


@scenario("peers", by_default=False)
def beside_other_queues(bench: Bench) -> Iterator[Figure]:
    """No-op tasks and tasks that wait 100 ms, against Celery, Procrastinate and DBOS."""
    broker = bench.cleanup.enter_context(RabbitMQ())
    quick = Workload(bench.size(30_000), categories=8)
    waiting = hooks(bench.size(60_000), bench.size(2000), "bench.async")
    cases = {
        "No-op tasks": (draining("queued", inserted(bench.postgres, quick), quick), 0, None),
        "Tasks that wait 100 ms": (
            draining("queued", inserted(bench.postgres, waiting), waiting, with_slots(1000)),
            WAIT,
            500,
        ),
    }
    for title, (ours, sleep, at_once) in cases.items():
        theirs = Workload(bench.size(2500), sleep=sleep, concurrency=at_once, seconds=SECONDS)
        celery = functools.partial(_celery, bench, broker, replace(theirs, tasks=8 * theirs.tasks))
        standings = bench.compare(
            ours,
            Contender("Celery unordered", celery, "2 processes"),
            *peer_draining(PROCRASTINATE, bench.postgres, theirs),
            *peer_draining(DBOS_TASKS, bench.postgres, theirs),
        )
        for name in "Celery", "Procrastinate", "DBOS":
            rates = standings.best("queued"), standings.best(f"{name} unordered")
            yield Figure(title, "tasks/s", *rates)


def _celery(bench: Bench, broker: RabbitMQ, workload: Workload) -> Metrics:
    """The rate at which the handlers end, since there is no table to ask."""
    database = bench.sqlite()
    trace = Trace(database.folder, workload.sleep)
    env = {**trace.env, "BENCH_BROKER": broker.url}
    CELERY.drive("fill", database, workload, env, tasks=workload.tasks)
    command = [CELERY.program("celery"), "--app=benchmarks.drivers.celery", "worker"]
    command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    command += WAITING_POOL if workload.sleep else QUICK_POOL
    with contextlib.ExitStack() as stack:
        log = database.folder / "log"
        workers = [stack.enter_context(daemon(command, log, env)) for _ in range(2)]
        trace.wait_for_first(workers)
        trace.wait_for(workload.tasks, workload.seconds, workers)
    records = trace.records()
    return {"rate": len(records) / (max(r.end for r in records) - min(r.start for r in records))}
