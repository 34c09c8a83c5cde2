"""Resident PHP workers on MariaDB, beside Symfony Messenger and a plain loop over a table."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmarks.harness import processes
from benchmarks.harness.bench import Bench
from benchmarks.harness.contest import Contender, Metrics
from benchmarks.harness.databases import Database
from benchmarks.harness.figures import Figure, Reading
from benchmarks.harness.fixtures import empty_queue
from benchmarks.harness.processes import ROOT, BenchmarkError, Command
from benchmarks.harness.scenario import scenario
from benchmarks.harness.systems import LOGGING

ORDER = 6
FOLDER = ROOT / "benchmarks" / "php"
MAX_TASKS = 1000
SECONDS = 6
LOOP, MESSENGER = "a plain PHP loop", "Symfony Messenger"

# It adds so many jobs to a database, and returns the commands that run them.
SetUp = Callable[[Database, int], list[Command]]


@scenario("php", seconds=100, runs=3)
def php(bench: Bench) -> Iterator[Figure]:
    """MariaDB: PHP jobs that make one INSERT, in an application that takes 150 ms to boot."""
    one, two = f"{MESSENGER}, 1 worker", f"{MESSENGER}, 2 workers"
    sides = {
        "in order": partial(_queued, "'default'", 1),
        "by order": partial(_queued, "CONCAT('order:', seq)", 2),
        one: partial(_messenger, 1),
        two: partial(_messenger, 2),
        LOOP: _loop,
    }
    count = bench.size(3000)
    standings = bench.compare(
        *(
            Contender(name, partial(_run, bench, each, count, SECONDS))
            for name, each in sides.items()
        )
    )
    for name, ours, theirs, target in [
        ("PHP, 1 category", "in order", one, 1),
        ("PHP, 1 category", "in order", LOOP, None),
        ("PHP, a category for each order, 2 workers", "by order", two, 1.5),
    ]:
        rate = replace(standings.best(ours), label="queued")
        yield Figure(name, "tasks/s", rate, standings.best(theirs), at_least=target)


@scenario("php-long", seconds=25)
def php_long(bench: Bench) -> Iterator[Figure]:
    """MariaDB: the boots and the memory of a resident PHP worker over 10,000 tasks."""
    count = bench.size(10_000)
    found = _run(bench, partial(_queued, "'default'", 1), count, 600)
    expected = Reading("one for each `max_tasks`", -(-count // MAX_TASKS))
    yield Figure(
        "PHP, 10,000 tasks", "boots", Reading("queued", found["boots"]), expected, at_most=1
    )
    sizes = Reading("queued", found["most"]), Reading("at its second task", found["early"])
    yield Figure("PHP, 10,000 tasks, its largest heap", "MB", *sizes, at_most=1.05)


def _run(bench: Bench, set_up: SetUp, count: int, seconds: float) -> Metrics:
    """Time the jobs from the first one's row to the last one's, for at most so long."""
    database = bench.mariadb()
    database.sql("CREATE TABLE ledger (n INT PRIMARY KEY, at DOUBLE, bytes INT)")
    commands = set_up(database, count)
    boots, env = database.folder / "boots", _environment(database)
    boots.write_text("")
    with contextlib.ExitStack() as stack:
        log = database.folder / "log"
        daemons = [stack.enter_context(processes.daemon(each, log, env)) for each in commands]
        give_up = time.monotonic() + seconds
        while database.scalar("SELECT count(*) FROM ledger") < count and time.monotonic() < give_up:
            daemons[0].check_alive()
            time.sleep(0.25)
    [(done, span, most)] = database.sql(
        "SELECT count(*), max(at) - min(at), max(bytes) FROM ledger"
    )
    if done < 2:
        raise BenchmarkError(f"{commands[0]} has run {done} jobs:\n{log.read_text()[-2000:]}")
    early = database.scalar("SELECT bytes FROM ledger ORDER BY at LIMIT 1 OFFSET 1")
    sizes = {"most": most / 1e6, "early": early / 1e6}
    return {"rate": (done - 1) / span, "boots": len(boots.read_text()), **sizes}


def _environment(database: Database) -> dict[str, str]:
    return {"BENCH_URL": database.url, "BENCH_BOOTS": str(database.folder / "boots")}


def _queued(category: str, workers: int, database: Database, count: int) -> list[Command]:
    empty_queue(lambda: database)
    database.sql(
        "INSERT INTO queue (model, run_category, payload)"
        f" SELECT 'App.Job', {category}, JSON_OBJECT('n', seq) FROM seq_1_to_{count}"
    )
    command = json.dumps(["php", str(FOLDER / "queued_worker.php")])
    settings = f'[services."App.*"]\ncommand = {command}\nresident = true\n'
    system = replace(LOGGING, settings=settings, imports=())
    return [system.command(database, "processor", f"--workers={workers}")]


def _messenger(workers: int, database: Database, count: int) -> list[Command]:
    command = ["php", str(FOLDER / "messenger.php")]
    processes.run([*command, str(count)], _environment(database))
    return [command] * workers


def _loop(database: Database, count: int) -> list[Command]:
    database.sql(
        "CREATE TABLE jobs (id INT PRIMARY KEY, status CHAR(8), payload TEXT, KEY (status, id))"
    )
    database.sql(
        f"INSERT INTO jobs SELECT seq, 'Pending', JSON_OBJECT('n', seq) FROM seq_1_to_{count}"
    )
    return [["php", str(FOLDER / "loop.php")]]
