"""Where the time goes: the database's own share, and the price of two settings."""

import functools
import time
from collections.abc import Iterator
from dataclasses import replace

from sqlalchemy import text

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import NewDatabase, backlog
from benchmarks.harness.processes import BenchmarkError
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED, Queued
from benchmarks.harness.workload import Workload

ORDER = 100
TASKS = 20_000
BATCH = 500  # the default batch_size

START = """
    UPDATE queue SET status = 'Processing', number_of_trials = number_of_trials + 1,
        processor_id = 'floor', first_processed = CURRENT_TIMESTAMP,
        last_processed = CURRENT_TIMESTAMP
    WHERE id > :low AND id <= :high
"""
COLUMNS = "id, model, payload"
COMPLETE = text("""
    UPDATE queue SET status = 'Complete', executed = true, finished = CURRENT_TIMESTAMP
    WHERE id > :low AND id <= :high
""")


@scenario("floor")
def floor(bench: Bench) -> Iterator[Figure]:
    """Our share of the rate at which bare SQL makes the same row changes, on both databases."""
    yield from share_of_floor(bench, [bench.postgres, bench.sqlite])


def share_of_floor(
    bench: Bench, databases: list[NewDatabase], at_least: float | None = None
) -> Iterator[Figure]:
    workload = Workload(bench.size(TASKS), 8)
    for new in databases:
        fixture = backlog(new, workload)
        standings = bench.compare(
            draining("queued", fixture, workload),
            Contender("bare SQL", functools.partial(_bare_sql, fixture, workload.tasks)),
        )
        rates = standings.best("queued"), standings.best("bare SQL")
        yield Figure(f"{fixture.title}, share of the floor", "tasks/s", *rates, at_least=at_least)


@scenario("batch-1")
def commit_per_task(bench: Bench) -> Iterator[Figure]:
    """`batch_size = 1`, against the default."""
    system = replace(QUEUED, settings="[processor]\nbatch_size = 1")
    yield _against_usual(bench, "PostgreSQL, `batch_size = 1`", system, "the default")


@scenario("logging")
def default_logging(bench: Bench) -> Iterator[Figure]:
    """A log line per task, written to a file, against `--quiet`."""
    system = replace(QUEUED, flags=())
    yield _against_usual(bench, "PostgreSQL, default logging", system, "`--quiet`")


def _against_usual(bench: Bench, name: str, system: Queued, usual: str) -> Figure:
    workload = Workload(bench.size(TASKS), 8, seconds=bench.seconds(3))
    fixture = backlog(bench.postgres, workload)
    standings = bench.compare(
        draining("queued", fixture, workload, system), draining(usual, fixture, workload)
    )
    return Figure(name, "tasks/s", standings.best("queued"), standings.best(usual))


def _bare_sql(fixture: Database, tasks: int) -> Metrics:
    """One commit completes a batch and starts the next. No search, no handlers, no workers."""
    with fixture.copy() as database, database.connect() as connection:
        database.prefer_indexes(connection)
        starting = [text(f"{START} RETURNING {COLUMNS}")]
        if not connection.dialect.update_returning:
            read = f"SELECT {COLUMNS} FROM queue WHERE id > :low AND id <= :high"
            starting = [text(START), text(read)]
        start, completed = time.monotonic(), 0
        for low in range(0, tasks + BATCH, BATCH):
            connection.execute(text("BEGIN"))
            completed += connection.execute(COMPLETE, {"low": low - BATCH, "high": low}).rowcount
            for statement in starting:
                started = connection.execute(statement, {"low": low, "high": low + BATCH})
            started.all()
            connection.execute(text("COMMIT"))
        seconds = time.monotonic() - start
    if completed != tasks:
        raise BenchmarkError(f"Bare SQL completed {completed} of {tasks} tasks")
    return {"rate": tasks / seconds}
