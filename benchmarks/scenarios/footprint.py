"""What queued costs when there is nothing to do."""

import contextlib
import statistics
import time
from collections.abc import Iterator

import psutil

from benchmarks.harness.bench import Bench
from benchmarks.harness.contest import Contender
from benchmarks.harness.drain import working
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.fixtures import backlog
from benchmarks.harness.processes import milliseconds
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import HUEY, PGQUEUER, QUEUED, Peer
from benchmarks.harness.workload import Workload

ORDER = 49
ONE_TASK = Workload(1)  # so that a worker has started


@scenario("idle", seconds=19)
def idle(bench: Bench) -> Iterator[Figure]:
    """The CPU and memory of an idle processor and its worker, on both databases."""
    # Idle processors do not disturb one another, so all the runs share one long wait.
    with contextlib.ExitStack() as stack:
        processors: dict[str, list[psutil.Process]] = {}
        for new in (bench.postgres, bench.sqlite):
            fixture = backlog(new, ONE_TASK)
            for _ in range(bench.runs):
                database = stack.enter_context(fixture.copy())
                trace, daemons = stack.enter_context(working(QUEUED, database, ONE_TASK))
                trace.wait_for_first(daemons)
                process = psutil.Process(daemons[0].process.pid)
                processors.setdefault(fixture.title, []).append(process)
        time.sleep(1)
        before = {p: cpu_seconds(p) for group in processors.values() for p in group}
        time.sleep(seconds := bench.seconds(15))
        for title, group in processors.items():
            cpu = [(cpu_seconds(p) - before[p]) / seconds * 100 for p in group]
            own = [_megabytes(p) for p in group]
            worker = [max(map(_megabytes, p.children(recursive=True))) for p in group]
            yield _within(f"{title}, idle, all processes", "% of a core", cpu, 1)
            yield _within(f"{title}, idle processor", "MB", own, 90)
            yield _within(f"{title}, idle worker", "MB", worker, 30)


@scenario("startup", seconds=8, runs=3)
def startup(bench: Bench) -> Iterator[Figure]:
    """`queue --help`, and a start from cron that finds the lock held."""
    ours = Contender("queued", lambda: {"ms": milliseconds([QUEUED.program("queue"), "--help"])})
    yield _against_help(bench, "`queue --help`", ours, HUEY, "huey_consumer")

    database = backlog(bench.postgres, ONE_TASK)
    again = QUEUED.command(database, "processor", "--action=run-queues")
    with working(QUEUED, database, ONE_TASK) as (trace, daemons):
        trace.wait_for_first(daemons)
        ours = Contender("queued", lambda: {"ms": milliseconds(again, "already running")})
        yield _against_help(bench, "A start that finds the lock held", ours, PGQUEUER, "pgq")


def _against_help(bench: Bench, name: str, ours: Contender, peer: Peer, program: str) -> Figure:
    theirs = Contender(
        f"{peer.name}'s `--help`",
        lambda: {"ms": milliseconds([peer.program(program), "--help"])},
        peer=peer.name,
    )
    standings = bench.compare(ours, theirs)
    times = (standings.best(contender.name, metric="ms") for contender in (ours, theirs))
    return Figure(name, "ms", *times, at_most=1)


def cpu_seconds(processor: psutil.Process) -> float:
    return sum(sum(p.cpu_times()[:4]) for p in [processor, *processor.children(recursive=True)])


def _megabytes(process: psutil.Process) -> float:
    return process.memory_info().rss / 1e6


def _within(name: str, unit: str, values: list[float], limit: float) -> Figure:
    ours = Reading("queued", statistics.median(values), len(values))
    return Figure(name, unit, ours, at_most=limit)
