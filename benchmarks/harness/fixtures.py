"""Databases with tasks in them."""

from collections.abc import Callable
from dataclasses import replace

from benchmarks.harness.databases import Database
from benchmarks.harness.systems import QUEUED, System
from benchmarks.harness.workload import Workload

NewDatabase = Callable[[], Database]
ORDER_PAYLOAD = """'{"order": ' || n || ', "to": "Main Street"}'"""


def backlog(new: NewDatabase, workload: Workload, system: System = QUEUED) -> Database:
    """The system's tables, with the workload added by its own client."""
    database = new()
    system.drive("fill", database, workload, tasks=workload.tasks)
    if workload.tasks:
        database.settle()
    return database


def empty_queue(new: NewDatabase) -> Database:
    return backlog(new, Workload())


def insert(database: Database, count: int, **columns: str) -> None:
    """Add rows to `queue` in one statement. Each column is an SQL expression of `n`, from 0."""
    values = {"model": "'bench.task'", "payload": """'{"n": ' || n || '}'""", **columns}
    database.sql(
        f"INSERT INTO queue ({', '.join(values)})"
        " WITH RECURSIVE numbers (n) AS"
        f" (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {count})"
        f" SELECT {', '.join(values.values())} FROM numbers"
    )


def insert_finished(database: Database, count: int, run_category: str, **columns: str) -> None:
    instants = dict.fromkeys(["first_processed", "last_processed", "finished"], "CURRENT_TIMESTAMP")
    insert(
        database,
        count,
        run_category=run_category,
        status="'Complete'",
        number_of_trials="1",
        executed="true",
        processor_id="'earlier'",
        **instants,
        **columns,
    )


def inserted(new: NewDatabase, workload: Workload) -> Database:
    """queued's tables, with only this workload in them, added with SQL."""
    database = empty_queue(new)
    insert_workload(database, workload)
    database.settle()
    return database


def insert_workload(database: Database, workload: Workload) -> Workload:
    """Add it behind the rows that are there, and return it with those marked as its backdrop."""
    after_id = database.scalar("SELECT coalesce(max(id), 0) FROM queue")
    category = f"'{workload.prefix}' || (n % {workload.categories})"
    insert(database, workload.tasks, model=f"'{workload.model}'", run_category=category)
    return replace(workload, after_id=after_id)
