"""The commands that an operator runs, on a million rows in 100,000 categories."""

import time
from collections.abc import Iterator

from sqlalchemy import text

from benchmarks.harness.bench import Bench
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import NewDatabase, empty_queue, insert, insert_finished
from benchmarks.harness.processes import milliseconds
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED

ORDER = 80
ABOUT_THE_SAME = 1.25


@scenario("inspect", seconds=30)
def on_postgres(bench: Bench) -> Iterator[Figure]:
    """`list`, `show` and `status` on a million rows in 100,000 categories."""
    yield from _compare(bench, bench.postgres)


@scenario("inspect-sqlite", seconds=20)
def on_sqlite(bench: Bench) -> Iterator[Figure]:
    """The same on SQLite."""
    yield from _compare(bench, bench.sqlite)


def _compare(bench: Bench, new: NewDatabase) -> Iterator[Figure]:
    big, small = empty_queue(new), empty_queue(new)
    half, category = bench.size(500_000), f"'order:' || (n % {bench.size(100_000)})"
    insert_finished(big, half, category)
    insert(big, half, run_category=category)
    big.settle()
    insert(small, 1)  # `show` needs a task
    # The newest task waits behind others, so `show` has to find out which.
    newest = str(big.scalar("SELECT max(id) FROM queue"))
    pairs = {
        "list": (_command("queued", big, "list"), _command("one task", small, "list")),
        "show": (_command("queued", big, "show", newest), _command("one task", small, "show", "1")),
        "status": (_command("queued", big, "status"), _group_by(big)),
    }
    for command, pair in pairs.items():
        standings = bench.compare(*pair)
        yield Figure(
            f"{big.title}, `queue {command}` on a million rows",
            "ms",
            *(standings.best(contender.name, metric="ms") for contender in pair),
            at_most=3 if command == "status" else ABOUT_THE_SAME,
        )


def _command(name: str, database: Database, *arguments: str) -> Contender:
    return Contender(name, lambda: {"ms": milliseconds(QUEUED.command(database, *arguments))})


def _group_by(database: Database) -> Contender:
    query = text("SELECT run_category, status, count(*) FROM queue GROUP BY run_category, status")

    def run() -> Metrics:
        with database.connect() as connection:
            start = time.monotonic()
            connection.execute(query).all()
            return {"ms": (time.monotonic() - start) * 1000}

    return Contender("a bare GROUP BY", run)
