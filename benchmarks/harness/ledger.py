"""A table for tasks to write to, and the bare loop that they are compared with."""

import time

from benchmarks.harness.contest import Metrics
from benchmarks.harness.databases import Database

LOOP = "a loop of `INSERT` and commit"


def with_ledger(database: Database) -> Database:
    database.sql("CREATE TABLE ledger (n integer)")
    return database


def commit_loop(database: Database, count: int) -> Metrics:
    """Insert a row and commit it, again and again, on the driver's own connection."""
    with database.connect() as connection:
        cursor = connection.connection.cursor()
        if connection.dialect.name == "sqlite":
            cursor.execute("PRAGMA journal_mode = WAL")
        began = time.monotonic()
        for _ in range(count):
            for statement in "BEGIN", "INSERT INTO ledger (n) VALUES (1)", "COMMIT":
                cursor.execute(statement)
        return {"rate": count / (time.monotonic() - began)}
