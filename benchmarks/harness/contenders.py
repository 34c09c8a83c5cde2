"""The usual contenders: a system that drains a backlog, or adds to one."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import replace

from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.drain import drain, working
from benchmarks.harness.fixtures import NewDatabase, backlog
from benchmarks.harness.processes import BenchmarkError
from benchmarks.harness.systems import QUEUED, Peer, System
from benchmarks.harness.workload import Workload

SLOW_PEER_SECONDS = 3  # some would need minutes for the whole backlog
GAP = 0.02  # mean seconds of idleness before each timed add


def at_its_best(
    peer: Peer, name: str, run: Callable[[System], Metrics], ordered: bool = False
) -> list[Contender]:
    """The peer with one worker process, and with two."""
    variants = {1: "1 process"}
    if peer.orders_across_processes or not ordered:
        variants[2] = "2 processes"
    return [
        Contender(name, functools.partial(run, replace(peer, processes=count)), variant, peer.name)
        for count, variant in variants.items()
    ]


def drain_copy(system: System, fixture: Database, workload: Workload) -> Metrics:
    with fixture.copy() as database:
        return _drain(system, database, workload)


def _drain(system: System, database: Database, workload: Workload) -> Metrics:
    result = drain(system, database, workload)
    return {"rate": result.rate, "MB": result.megabytes, "total MB": result.total_megabytes}


def draining(
    name: str, fixture: Database, workload: Workload, system: System = QUEUED
) -> Contender:
    return Contender(name, functools.partial(drain_copy, system, fixture, workload))


def draining_in_place(database: Database, workload: Workload) -> Contender:
    """queued on a table that takes too long to copy."""

    def run() -> Metrics:
        database.settle()
        return _drain(QUEUED, database, workload)

    return Contender("queued", run, once=True)


def peer_draining(peer: Peer, new: NewDatabase, workload: Workload) -> list[Contender]:
    """Named "PEER in order" or "PEER unordered"."""
    fixture = functools.cache(lambda: backlog(new, workload, peer))  # not built if it is left out
    name = f"{peer.name} {'in order' if workload.ordered else 'unordered'}"
    return at_its_best(
        peer, name, lambda system: drain_copy(system, fixture(), workload), workload.ordered
    )


def add_to_start(system: System, database: Database, workload: Workload, seconds: float) -> Metrics:
    """Milliseconds from the call that adds a task to its handler's start, on an idle queue."""
    with working(system, database, workload) as (trace, _):
        sent = system.drive("ping", database, workload, trace.env, seconds=seconds, gap=GAP)
    # Task 0 waited for the workers to start.
    waits = [(r.start - sent[r.number]) * 1000 for r in trace.records() if r.number]
    percentiles = statistics.quantiles(waits, n=100, method="inclusive")
    return {"p50": percentiles[49], "p99": percentiles[98], "samples": len(waits)}


def adding(
    system: System, new: NewDatabase, tasks: int, *, per_call: int = 1, producers: int = 1
) -> Contender:
    """Named after the system."""
    fixture = functools.cache(lambda: backlog(new, Workload(), system))
    each = max(per_call, tasks // producers)

    def run() -> Metrics:
        with fixture().copy() as database:
            rate = system.drive(
                "produce", database, Workload(), producers=producers, each=each, per_call=per_call
            )
            stored = database.scalar(f"SELECT count(*) FROM {system.table}")
        if stored != (added := producers * (per_call + each)):
            raise BenchmarkError(f"{system.name} stored {stored} of {added} tasks")
        return {"rate": rate}

    return Contender(system.name, run, peer=system.name if isinstance(system, Peer) else None)
