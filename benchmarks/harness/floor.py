"""Bare SQL that makes a drain's row changes, which shows the database's own share of the time."""

import functools
import time

from sqlalchemy import text

from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.processes import BenchmarkError
from benchmarks.harness.workload import Workload

BATCH = 500  # the default batch_size

START = """
    UPDATE queue SET status = 'Processing', number_of_trials = number_of_trials + 1,
        processor_id = 'floor', first_processed = CURRENT_TIMESTAMP,
        last_processed = CURRENT_TIMESTAMP, writer = {writer}
    WHERE id > :low AND id <= :high
"""
# Unless a statement sets it, a trigger writes each row a second time.
WRITER = {"postgresql": "pg_current_xact_id()::text::bigint"}
COLUMNS = "id, model, payload"
COMPLETE = text("""
    UPDATE queue SET status = 'Complete', executed = true, finished = CURRENT_TIMESTAMP
    WHERE id > :low AND id <= :high
""")


def bare_sql(fixture: Database, workload: Workload) -> Contender:
    return Contender("bare SQL", functools.partial(_run, fixture, workload.tasks))


def _run(fixture: Database, tasks: int) -> Metrics:
    """One commit completes a batch and starts the next. No search, no handlers, no workers."""
    with fixture.copy() as database, database.connect() as connection:
        database.prefer_indexes(connection)
        update = START.format(writer=WRITER.get(connection.dialect.name, 0))
        starting = [text(f"{update} RETURNING {COLUMNS}")]
        if not connection.dialect.update_returning:
            read = f"SELECT {COLUMNS} FROM queue WHERE id > :low AND id <= :high"
            starting = [text(update), text(read)]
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
