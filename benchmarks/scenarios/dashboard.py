"""The dashboard on a million rows: how long its pages take, and what an open one costs a drain."""

import base64
import contextlib
import http.client
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness.bench import Bench
from benchmarks.harness.contenders import draining
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.drain import drain
from benchmarks.harness.figures import Figure
from benchmarks.harness.fixtures import (
    NewDatabase,
    empty_queue,
    insert,
    insert_finished,
    insert_workload,
)
from benchmarks.harness.processes import BenchmarkError, daemon, milliseconds
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import QUEUED
from benchmarks.harness.workload import Workload
from tests.support.ports import free_port

ORDER = 85
_PASSWORD = secrets.token_hex()
_AUTHORIZATION = f"Basic {base64.b64encode(f'me:{_PASSWORD}'.encode()).decode()}"
REFRESH_SECONDS = 5  # as in the dashboard's script


@scenario("dashboard", seconds=60)
def on_postgres(bench: Bench) -> Iterator[Figure]:
    """The dashboard's slowest page on a million rows, and a drain with the overview open."""
    yield from _measure(bench, bench.postgres)


@scenario("dashboard-sqlite", seconds=45)
def on_sqlite(bench: Bench) -> Iterator[Figure]:
    """The same on SQLite."""
    yield from _measure(bench, bench.sqlite)


def _measure(bench: Bench, new: NewDatabase) -> Iterator[Figure]:
    fixture, orders = empty_queue(new), f"'order:' || (n % {bench.size(100_000)})"
    insert_finished(fixture, bench.size(550_000), orders)
    failure = {"status": "'Error'", "error_type": "'Error' || (n % 20)", "error": "'no paper'"}
    insert(fixture, bench.size(50_000), run_category=orders, **failure)
    workload = insert_workload(
        fixture, Workload(bench.size(400_000), 8, seconds=2 * REFRESH_SECONDS)
    )
    fixture.settle()
    yield _slowest_page(bench, fixture)
    yield _cost_to_a_drain(bench, fixture, workload)


def _slowest_page(bench: Bench, database: Database) -> Figure:
    newest = database.scalar("SELECT max(id) FROM queue")
    pages = [
        "/",
        "/tasks",
        "/tasks?error=matches+nothing",
        f"/tasks?category=order:*&before={newest // 2}",
        f"/tasks/{newest}",
        "/errors",
        "/schedules",
        "/cancel",
        "/pause?category=*",
        "/metrics",
    ]

    def first_visits() -> Metrics:
        with _dashboard(database) as port:  # a new one, so that nothing is cached
            return {page: _visit(port, page) for page in pages}

    status = QUEUED.command(database, "status")
    standings = bench.compare(
        Contender("queued", first_visits),
        Contender("`queue status`", lambda: {"ms": milliseconds(status)}),
    )
    readings = (standings.best("queued", metric=page) for page in pages)
    return Figure(
        f"{database.title}, the dashboard's slowest page on a million rows",
        "ms",
        max(readings, key=lambda reading: reading.value or 0),
        standings.best("`queue status`", metric="ms"),
        at_most=1,
        control=True,
    )


def _cost_to_a_drain(bench: Bench, fixture: Database, workload: Workload) -> Figure:
    def watched() -> Metrics:
        closed = threading.Event()

        def watch(port: int) -> None:
            # The first visit falls within the drain.
            closed.wait(REFRESH_SECONDS / 2 * bench.scale)
            _visit(port, "/")
            while not closed.wait(REFRESH_SECONDS):
                _visit(port, "/")

        with fixture.copy() as database, _dashboard(database) as port, ThreadPoolExecutor() as pool:
            watching = pool.submit(watch, port)
            try:
                return {"rate": drain(QUEUED, database, workload).rate}
            finally:
                closed.set()
                watching.result()

    standings = bench.compare(
        Contender("queued", watched), draining("no dashboard", fixture, workload)
    )
    rates = standings.best("queued"), standings.best("no dashboard")
    return Figure(
        f"{fixture.title}, with the dashboard open", "tasks/s", *rates, at_least=0.9, control=True
    )


@contextlib.contextmanager
def _dashboard(database: Database) -> Iterator[int]:
    port, log = free_port(), database.folder / "web.log"
    log.unlink(missing_ok=True)
    command = QUEUED.command(database, "web", "--port", str(port))
    with daemon(command, log, {"QUEUED_WEB_PASSWORD": _PASSWORD}) as server:
        while "dashboard started" not in log.read_text():
            server.check_alive()
            time.sleep(0.05)
        _visit(port, "/healthz")
        yield port


def _visit(port: int, page: str) -> float:
    """In milliseconds."""
    start = time.monotonic()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", page, headers={"Authorization": _AUTHORIZATION})
        response = connection.getresponse()
        body = response.read()
    if response.status != 200:
        raise BenchmarkError(f"{page} answered {response.status}:\n{body.decode()[-3000:]}")
    return (time.monotonic() - start) * 1000
