"""Tasks that take time, in ordinary workers."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.delay import delayed
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.fixtures import backlog
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED, Queued
from benchmarks.harness.workload import Workload

ORDER = 20


@scenario("20ms", seconds=12)
def twenty_milliseconds(bench: Bench) -> Iterator[Figure]:
    """Tasks of 20 ms in 8 categories on 8 workers, against the ideal rate."""
    yield _eight_workers(bench, "", QUEUED, 0.92)


@scenario("20ms-distant", seconds=18)
def twenty_milliseconds_distant(bench: Bench) -> Iterator[Figure]:
    """The same with PostgreSQL 5 ms away."""
    port = bench.cleanup.enter_context(delayed(bench.server().port, 0.005))
    yield _eight_workers(bench, ", 5 ms away", replace(QUEUED, port=port), 0.65)


def _eight_workers(bench: Bench, where: str, system: Queued, target: float) -> Figure:
    workload = Workload(8 * bench.size(400), categories=8, sleep=0.02)
    system = replace(system, flags=("--workers=8",))
    standings = bench.compare(
        draining("queued", backlog(bench.postgres, workload), workload, system)
    )
    ideal = Reading("ideal", workload.categories / workload.sleep)
    name = f"20 ms tasks, 8 categories, 8 workers{where}"
    return Figure(name, "tasks/s", standings.best("queued"), ideal, at_least=target)
