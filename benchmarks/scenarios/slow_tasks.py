"""Tasks that take time."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining, peer_draining
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.fixtures import backlog
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import PGQUEUER, QUEUED
from benchmarks.harness.workload import Workload

ORDER = 20


@scenario("20ms")
def twenty_milliseconds(bench: Bench) -> Iterator[Figure]:
    """Tasks of 20 ms in 8 categories on 8 workers, against the ideal rate."""
    workload = Workload(8 * bench.size(750), categories=8, sleep=0.02)
    system = replace(QUEUED, flags=("--quiet", "--workers=8"))
    standings = bench.compare(
        draining("queued", backlog(bench.postgres, workload), workload, system)
    )
    ideal = Reading("ideal", workload.categories / workload.sleep)
    name = "20 ms tasks, 8 categories, 8 workers"
    yield Figure(name, "tasks/s", standings.best("queued"), ideal, at_least=0.9)


@scenario("io-bound")
def io_bound(bench: Bench) -> Iterator[Figure]:
    """Many independent tasks that each wait 100 ms, where an asyncio worker wins."""
    theirs = Workload(bench.size(10_000), sleep=0.1, seconds=bench.seconds(3))
    ours = replace(theirs, categories=theirs.tasks)
    system = replace(QUEUED, flags=("--quiet", "--workers=16"))
    standings = bench.compare(
        draining("queued", backlog(bench.postgres, ours), ours, system),
        *peer_draining(PGQUEUER, bench.postgres, theirs),
    )
    yield Figure(
        "Independent tasks that wait 100 ms, 16 workers",
        "tasks/s",
        standings.best("queued"),
        standings.best("PGQueuer unordered"),
    )
