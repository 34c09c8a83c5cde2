"""Tasks that wait, in shared workers."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import Bench
from benchmarks.harness.celery import celery_draining
from benchmarks.harness.contenders import draining, peer_draining
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.fixtures import inserted
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import CELERY, DBOS_TASKS, PGQUEUER, PROCRASTINATE, SHARED, Queued
from benchmarks.harness.workload import Workload

ORDER = 15
WAIT = 0.1


def with_slots(tasks_per_worker: int, more: str = "") -> Queued:
    return replace(SHARED, settings=f"[processor]\ntasks_per_worker = {tasks_per_worker}\n{more}")


def hooks(tasks: int, categories: int, model: str, sleep: float = WAIT) -> Workload:
    return Workload(tasks, categories, sleep=sleep, model=model, prefix="hook:")


@scenario("shared-async", seconds=130, runs=3)
def waiting_async(bench: Bench) -> Iterator[Figure]:
    """Async tasks that wait 100 ms, in 2,000 ordered categories, against the peers unordered."""
    ours = hooks(bench.size(80_000), bench.size(2000), "bench.async")
    few = Workload(bench.size(2500), sleep=WAIT, concurrency=500, seconds=4)
    standings = bench.compare(
        draining("queued", inserted(bench.postgres, ours), ours, with_slots(1000)),
        *peer_draining(PGQUEUER, bench.postgres, Workload(ours.tasks, sleep=WAIT)),
        celery_draining(bench.sqlite, replace(few, tasks=bench.size(15_000))),
        *peer_draining(DBOS_TASKS, bench.postgres, few),
        *peer_draining(PROCRASTINATE, bench.postgres, few),
    )
    for peer in PGQUEUER, CELERY, DBOS_TASKS, PROCRASTINATE:
        yield Figure(
            "Async tasks that wait 100 ms, 2,000 categories",
            "tasks/s",
            standings.best("queued"),
            standings.best(f"{peer.name} unordered"),
            at_least=0.8 if peer is PGQUEUER else None,
            chart="Tasks that wait 100 ms: 2,000 ordered categories, against no order",
        )


@scenario("shared-sync", seconds=17)
def waiting_sync(bench: Bench) -> Iterator[Figure]:
    """Sync tasks that wait 100 ms, in 200 categories, against the ideal rate."""
    workload = hooks(bench.size(12_000), 200, "bench.thread")
    standings = bench.compare(
        draining("PostgreSQL", inserted(bench.postgres, workload), workload, SHARED),
        draining("SQLite", inserted(bench.sqlite, workload), workload, SHARED),
    )
    name, ideal = "Sync tasks that wait 100 ms, 200 categories", Reading("ideal", 200 / WAIT)
    yield Figure(name, "tasks/s", standings.best("PostgreSQL"), ideal, at_least=0.85)
    yield Figure(f"{name}, SQLite", "tasks/s", standings.best("SQLite"), ideal, at_least=0.8)
    memory = standings.best("PostgreSQL", metric="total MB")
    yield Figure(f"{name}, all processes", "MB", memory, at_most=250)


@scenario("shared-once", seconds=22, runs=3)
def at_most_once(bench: Bench) -> Iterator[Figure]:
    """Shared no-op tasks with max_executions = 1, in 1,000 categories, against PGQueuer."""
    ours = hooks(bench.size(40_000), bench.size(1000), "bench.async", sleep=0)
    system = with_slots(500, "[defaults]\nmax_executions = 1")
    standings = bench.compare(
        draining("queued", inserted(bench.postgres, ours), ours, system),
        *peer_draining(PGQUEUER, bench.postgres, Workload(ours.tasks)),
    )
    rates = standings.best("queued"), standings.best("PGQueuer unordered")
    yield Figure("Shared no-ops that run at most once", "tasks/s", *rates, at_least=0.4)


@scenario("shared-scale", seconds=23)
def ten_times(bench: Bench) -> Iterator[Figure]:
    """2,000 slots with ten times the categories, and with ten times the backlog."""
    tasks, categories = bench.size(40_000), bench.size(2000)
    workloads = {
        "usual": hooks(tasks, categories, "bench.async"),
        "the categories": hooks(tasks, 10 * categories, "bench.async"),
        "the backlog": replace(hooks(10 * tasks, categories, "bench.async"), stop_after=tasks),
    }
    standings = bench.compare(
        *(
            draining(name, inserted(bench.postgres, each), each, with_slots(1000))
            for name, each in workloads.items()
        )
    )
    for name in "the categories", "the backlog":
        rates = standings.best(name), standings.best("usual")
        sizes = standings.best(name, metric="MB"), standings.best("usual", metric="MB")
        yield Figure(
            f"Shared tasks, ten times {name}", "tasks/s", *rates, at_least=0.8, control=True
        )
        yield Figure(
            f"Ten times {name}, the processor's memory", "MB", *sizes, at_most=1.1, control=True
        )
