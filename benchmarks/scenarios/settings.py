"""What two settings cost."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import backlog
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import LOGGING, QUEUED, Queued
from benchmarks.harness.workload import Workload

ORDER = 100
TASKS = 20_000


@scenario("batch-1", seconds=8)
def commit_per_task(bench: Bench) -> Iterator[Figure]:
    """`batch_size = 1`, against the default."""
    system = replace(QUEUED, settings="[processor]\nbatch_size = 1")
    yield _against_usual(bench, "PostgreSQL, `batch_size = 1`", system, "the default")


@scenario("logging", seconds=6)
def default_logging(bench: Bench) -> Iterator[Figure]:
    """A log line per task, written to a file, against `--quiet`."""
    yield _against_usual(bench, "PostgreSQL, default logging", LOGGING, "`--quiet`")


def _against_usual(bench: Bench, name: str, system: Queued, usual: str) -> Figure:
    workload = Workload(bench.size(TASKS), 8, seconds=bench.seconds(3))
    fixture = backlog(bench.postgres, workload)
    standings = bench.compare(
        draining("queued", fixture, workload, system), draining(usual, fixture, workload)
    )
    return Figure(name, "tasks/s", standings.best("queued"), standings.best(usual), control=True)
