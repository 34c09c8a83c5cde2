"""Celery as a contender. It keeps its tasks in a broker, so it cannot use the common drain."""

import contextlib
import functools

from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.fixtures import NewDatabase
from benchmarks.harness.processes import daemon
from benchmarks.harness.systems import CELERY
from benchmarks.harness.trace import Trace
from benchmarks.harness.workload import Workload
from tests.support.rabbitmq import RabbitMQ

QUICK_POOL = ["--pool=solo", "--prefetch-multiplier=200"]
WAITING_POOL = ["--pool=gevent", "--concurrency=500", "--prefetch-multiplier=4"]


def celery_draining(new: NewDatabase, workload: Workload) -> Contender:
    run = functools.partial(_drain, new, workload)
    return Contender("Celery unordered", run, "2 processes", CELERY.name)


def _drain(new: NewDatabase, workload: Workload) -> Metrics:
    """Return the rate at which the handlers end, since there is no table to ask."""
    database = new()  # Only its folder is used.
    trace = Trace(database.folder, workload.sleep)
    command = [CELERY.program("celery"), "--app=benchmarks.drivers.celery", "worker"]
    command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    command += WAITING_POOL if workload.sleep else QUICK_POOL
    with RabbitMQ() as broker, contextlib.ExitStack() as stack:
        env, log = {**trace.env, "BENCH_BROKER": broker.url}, database.folder / "log"
        CELERY.drive("fill", database, workload, env, tasks=workload.tasks)
        workers = [stack.enter_context(daemon(command, log, env)) for _ in range(2)]
        trace.wait_for_first(workers)
        trace.wait_for(workload.tasks, workload.seconds, workers)
    records = trace.records()
    return {"rate": len(records) / (max(r.end for r in records) - min(r.start for r in records))}
