"""What an allowance for each tenant costs, on PostgreSQL."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import psutil

from benchmarks.harness import processes
from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.drain import working
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import empty_queue, insert, insert_workload, inserted
from benchmarks.harness.processes import BenchmarkError
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED, Queued
from benchmarks.harness.workload import Workload
from queued.domain.limit import SEPARATOR

ORDER = 25
_UNREAD = "SELECT count(*) FROM queue WHERE status = 'Pending' AND NOT parked"


def _with_limit(rate: str) -> Queued:
    limit = f'[limits.api]\nrate = "{rate}"\nrunning = 5\nper = "category"'
    return replace(QUEUED, settings=f'[categories."tenant:*"]\nlimit = "api"\n{limit}')


@scenario("tenants", seconds=18, runs=3)
def within_their_allowances(bench: Bench) -> Iterator[Figure]:
    """10,000 tenants with three tasks each, and each with an allowance that it does not reach."""
    workload = Workload(bench.size(30_000), bench.size(10_000), prefix="tenant:")
    fixture = inserted(bench.postgres, workload)
    standings = bench.compare(
        draining("queued", fixture, workload, _with_limit("100/m")),
        draining("no limit", fixture, workload),
    )
    rates = standings.best("queued"), standings.best("no limit")
    yield Figure("10,000 tenants within their allowances", "tasks/s", *rates, at_least=0.6)


@scenario("tenants-stored", seconds=50)
def with_stored_limits(bench: Bench) -> Iterator[Figure]:
    """100,000 tenants with a task each, whose limits are stored, against the file's alone."""
    count, system = bench.size(100_000), _with_limit("100/m")
    workload = Workload(count, count, prefix="tenant:")
    plain, stored = (inserted(bench.postgres, workload) for _ in range(2))
    stored.sql(
        "INSERT INTO queue_limit_values (name, rate, running)"
        f" SELECT 'api{SEPARATOR}' || run_category, '200/m', 10 FROM queue"
    )
    stored.settle()
    standings = bench.compare(
        draining("queued", stored, workload, system),
        draining("none stored", plain, workload, system),
    )
    name, sides = "100,000 tenants with stored limits", ("queued", "none stored")
    yield Figure(name, "tasks/s", *map(standings.best, sides), at_least=0.85)
    sizes = (standings.best(side, metric="MB") for side in sides)
    yield Figure(f"{name}, the processor's memory", "MB", *sizes, at_most=1.05, control=True)


@scenario("tenants-waiting", seconds=25)
def waiting_for_their_allowances(bench: Bench) -> Iterator[Figure]:
    """8 categories beside 20,000 tenants that have used their allowances up, and then nothing."""
    system, count = _with_limit("1/h"), bench.size(20_000)
    waiting = empty_queue(bench.postgres)
    insert(waiting, count, run_category="'tenant:' || n")
    waiting.settle()
    processes.run(system.command(waiting, "processor", "--quiet", "--stop-when-empty"))
    # No task -1 is ever due, so the order check fails if one of these runs.
    insert(waiting, count, run_category="'tenant:' || n", payload="""'{"n": -1}'""")
    waiting.settle()

    def idle_and_drain(fixture: Database) -> Metrics:
        with fixture.copy() as database:
            after_id = database.scalar("SELECT coalesce(max(id), 0) FROM queue")
            workload = Workload(bench.size(40_000), 8, after_id=after_id)
            with working(system, database, workload) as (trace, daemons):
                time.sleep(2)  # It starts, and then reads each tenant once.
                while database.scalar(_UNREAD):
                    daemons[0].check_alive()
                    time.sleep(0.5)
                processor = psutil.Process(daemons[0].process.pid)
                used = processor.cpu_percent(bench.seconds(5)) if fixture is waiting else 0
                insert_workload(database, workload)
                if not trace.wait_for(workload.tasks, workload.seconds, daemons):
                    raise BenchmarkError(f"Only {trace.count()} of {workload.tasks} tasks ran")
            records = trace.records()
        seconds = max(each.end for each in records) - min(each.start for each in records)
        return {"rate": len(records) / seconds, "%": used}

    standings = bench.compare(
        Contender("queued", partial(idle_and_drain, waiting)),
        Contender("none waiting", partial(idle_and_drain, empty_queue(bench.postgres))),
    )
    rates = standings.best("queued"), standings.best("none waiting")
    name = "Beside 20,000 tenants that wait, once each has been read"
    yield Figure(name, "tasks/s", *rates, at_least=0.8, control=True)
    used = standings.best("queued", metric="%")
    name = "20,000 tenants wait for their allowances"
    yield Figure(name, "% of a core", used, at_most=3)
