"""Whether the rate holds up in a big or neglected table, on PostgreSQL."""

from collections.abc import Iterator

from sqlalchemy import text

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.drain import drain
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import NewDatabase, empty_queue, insert, insert_workload, inserted
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED
from benchmarks.harness.workload import Workload

ORDER = 50
TASKS = 20_000
MILLION = 1_000_000
SAME_CATEGORIES = "'k' || (n % 8)"
SAME_MEMORY = 1.1  # resident size differs by a few percent between identical runs


@scenario("million-waiting", seconds=30, runs=3)
def million_waiting(bench: Bench) -> Iterator[Figure]:
    """The first 20,000 of a million waiting tasks, against a backlog of 20,000."""
    database = empty_queue(bench.postgres)
    workload = Workload(bench.size(MILLION), 8, stop_after=bench.size(TASKS))
    insert_workload(database, workload)
    database.settle()
    big = draining("queued", database, workload)
    yield from against_small(bench, bench.postgres, "a million waiting", big)


@scenario("million-scheduled", seconds=18)
def million_scheduled(bench: Bench) -> Iterator[Figure]:
    """20,000 tasks behind a million that are scheduled for later."""
    database = empty_queue(bench.postgres)
    later = "now() + interval '1 day' + n * interval '1 second'"
    insert(database, bench.size(MILLION), run_category=SAME_CATEGORIES, run_at=later)
    workload = insert_workload(database, Workload(bench.size(TASKS), 8))
    database.settle()
    big = draining("queued", database, workload)
    yield from against_small(bench, bench.postgres, "a million scheduled", big)


@scenario("old-snapshot", seconds=30)
def old_snapshot(bench: Bench) -> Iterator[Figure]:
    """200,000 tasks while another connection's snapshot keeps every dead row."""
    fixture = empty_queue(bench.postgres)
    workload = insert_workload(fixture, Workload(bench.size(200_000), 8))
    fixture.settle()

    def with_snapshot() -> Metrics:
        with fixture.copy() as database, database.connect("REPEATABLE READ") as reader:
            reader.execute(text("SELECT id FROM queue LIMIT 1"))
            return {"rate": drain(QUEUED, database, workload).rate}

    standings = bench.compare(
        Contender("queued", with_snapshot), draining("no snapshot", fixture, workload)
    )
    ours, normal = standings.best("queued"), standings.best("no snapshot")
    yield Figure(
        "200,000 tasks under an old snapshot", "tasks/s", ours, normal, at_least=0.7, control=True
    )


@scenario("stale-statistics", seconds=8)
def stale_statistics(bench: Bench) -> Iterator[Figure]:
    """A table analysed while empty and then filled, against one analysed when full."""
    stale = empty_queue(bench.postgres)
    stale.sql("ALTER TABLE queue SET (autovacuum_enabled = false)")
    stale.settle()
    workload = insert_workload(stale, Workload(bench.size(2 * TASKS), 8, seconds=10))
    fresh = bench.cleanup.enter_context(stale.copy())
    fresh.settle()
    standings = bench.compare(
        draining("queued", stale, workload), draining("fresh statistics", fresh, workload)
    )
    ours, normal = standings.best("queued"), standings.best("fresh statistics")
    yield Figure("Statistics from when the table was empty", "tasks/s", ours, normal, control=True)


def against_small(bench: Bench, new: NewDatabase, state: str, big: Contender) -> Iterator[Figure]:
    workload = Workload(bench.size(TASKS), 8)
    small = inserted(new, workload)
    name = f"{small.title}, {state}"
    standings = bench.compare(big, draining("20,000 in all", small, workload))
    rates = standings.best("queued"), standings.best("20,000 in all")
    sizes = standings.best("queued", metric="MB"), standings.best("20,000 in all", metric="MB")
    yield Figure(name, "tasks/s", *rates, at_least=0.8, control=True)
    yield Figure(f"{name}, the processor's memory", "MB", *sizes, at_most=SAME_MEMORY, control=True)
