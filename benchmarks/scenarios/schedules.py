"""What stored schedules and debouncing cost."""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

import psutil

from benchmarks.harness.bench import Bench
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.drain import working
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.fixtures import backlog, empty_queue
from benchmarks.harness.processes import BenchmarkError, daemon
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED
from benchmarks.harness.trace import Trace
from benchmarks.harness.workload import Workload

ORDER = 26
ONE_TASK = Workload(1)  # so that a worker has started
BYSTANDER = -1


@scenario("debounce", seconds=9)
def one_hot_key(bench: Bench) -> Iterator[Figure]:
    """`add` with `debounce` on one key, against a plain `add`, on both databases."""
    from queued import Queue

    count = bench.size(1500)

    def adding(name: str, fixture: Database, rows: int, **options: Any) -> Contender:
        def run() -> Metrics:
            with fixture.copy() as database, contextlib.closing(Queue(database.url)) as queue:
                queue.add("bench.task", {"n": 0}, **options)
                began = time.monotonic()
                for n in range(1, count + 1):
                    task_id = queue.add("bench.task", {"n": n}, **options)
                seconds = time.monotonic() - began
                if (queue.count(), queue.get(task_id).payload) != (rows, {"n": count}):
                    raise BenchmarkError(f"{name} stored the wrong tasks")
            return {"rate": count / seconds}

        return Contender(name, run)

    for fixture in map(empty_queue, (bench.postgres, bench.sqlite)):
        standings = bench.compare(
            adding("queued", fixture, 1, unique_key="hot", debounce="30s", debounce_max="5m"),
            adding("a plain `add`", fixture, count + 1),
        )
        rates = standings.best("queued"), standings.best("a plain `add`")
        name = f"{fixture.title}, `add` with `debounce` on one key"
        yield Figure(name, "adds/s", *rates, at_least=0.5, control=True)


@scenario("schedules-idle", seconds=22)
def many_stored(bench: Bench) -> Iterator[Figure]:
    """An idle processor beside 100,000 stored schedules, on both databases."""
    count = bench.size(100_000)
    # Idle processors do not disturb one another, so all the runs share one long wait.
    with contextlib.ExitStack() as stack:
        processors: dict[tuple[str, int], list[psutil.Process]] = {}
        for new in bench.postgres, bench.sqlite:
            for stored in count, 0:
                fixture = backlog(new, ONE_TASK)
                _store(fixture, stored)
                for _ in range(bench.runs):
                    database = stack.enter_context(fixture.copy())
                    trace, daemons = stack.enter_context(working(QUEUED, database, ONE_TASK))
                    trace.wait_for_first(daemons)
                    process = psutil.Process(daemons[0].process.pid)
                    processors.setdefault((fixture.title, stored), []).append(process)
        time.sleep(1)
        before = {p: sum(p.cpu_times()[:2]) for group in processors.values() for p in group}
        time.sleep(seconds := bench.seconds(10))
        for title in dict.fromkeys(title for title, _ in processors):
            used = (sum(p.cpu_times()[:2]) - before[p] for p in processors[title, count])
            cpu = Reading("queued", statistics.median(used) / seconds * 100)
            ours, without = (
                statistics.median(p.memory_info().rss / 1e6 for p in processors[title, stored])
                for stored in (count, 0)
            )
            name = f"{title}, idle beside {count:,} schedules"
            yield Figure(name, "% of a core", cpu, at_most=2)
            sizes = Reading("queued", ours), Reading("with none", without)
            yield Figure(
                f"{name}, the processor's memory", "MB", *sizes, at_most=1.02, control=True
            )


@scenario("schedules-due", seconds=10)
def all_due_at_once(bench: Bench) -> Iterator[Figure]:
    """10,000 schedules that are due together, with three processors and another busy category."""
    from queued import Queue

    count = bench.size(10_000)
    fixture = empty_queue(bench.postgres)
    _store(fixture, count)

    def run() -> Metrics:
        with fixture.copy() as database, contextlib.ExitStack() as stack:
            queue = stack.enter_context(Queue(database.url))
            trace = Trace(database.folder)
            daemons = []
            for name in "abc":
                system = replace(QUEUED, flags=("--quiet", "--name", name))
                command = system.workers(database, ONE_TASK)[0]
                daemons.append(
                    stack.enter_context(daemon(command, database.folder / name, trace.env))
                )
                while len(queue.processors()) < len(daemons):
                    daemons[-1].check_alive()
                    time.sleep(0.05)
            queue.wait(queue.add("bench.task", {"n": BYSTANDER}, run_category="mail"), timeout=60)
            database.sql("UPDATE queue_stored_schedules SET next_at = now() + interval '2 s'")
            began = time.monotonic() + 2
            while not _have_run(trace, count) and time.monotonic() < began + 60:
                queue.add("bench.task", {"n": BYSTANDER}, run_category="mail")
                time.sleep(0.02)
            for each in daemons:
                each.stop()
            records = trace.records()
            stored = database.scalar("SELECT count(*) FROM queue WHERE run_category <> 'mail'")
        ticks = [record for record in records if record.number != BYSTANDER]
        if stored != count or Counter(record.number for record in ticks) != Counter(range(count)):
            raise BenchmarkError(f"{count} schedules added {stored} tasks, and {len(ticks)} ran")
        ended = max(record.end for record in ticks)
        others = sorted(
            r.start for r in records if r.number == BYSTANDER and began < r.start < ended
        )
        gap = max(later - earlier for earlier, later in pairwise([began, *others, ended]))
        return {"seconds": ended - began, "gap": gap}

    standings = bench.compare(Contender("queued", run))
    seconds, gap = (standings.best("queued", metric=name) for name in ("seconds", "gap"))
    name = f"{count:,} schedules due at once"
    yield Figure(f"{name}, until each has run once", "s", seconds, at_most=60)
    yield Figure(f"{name}, another category's longest pause", "s", gap, at_most=1)


def _have_run(trace: Trace, ticks: int) -> bool:
    if trace.count() < ticks:  # Reading the records would slow the run down.
        return False
    return sum(record.number != BYSTANDER for record in trace.records()) >= ticks


def _store(database: Database, count: int) -> None:
    """Store yearly schedules that are not due, each for a category of its own, with SQL.

    Their tick is a true one. A processor would take a later one for a fast clock's, and correct it.
    """
    tick = f"{datetime.now(UTC).year + 1}-01-01 02:00:00"
    if count:
        database.sql(
            "INSERT INTO queue_stored_schedules"
            " (name, cron, timezone, model, payload, run_category, next_at, skipped)"
            " WITH RECURSIVE numbers (n) AS"
            f" (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {count})"
            " SELECT 'report:' || n, (n % 60) || ' 3 1 1 *', 'Europe/Paris', 'bench.task',"
            """ '{"n": ' || n || '}', 'tenant:' || n,"""
            f" '{tick}', 0 FROM numbers"
        )
    database.settle()
