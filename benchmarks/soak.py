"""Runs the mix for long on two processors, charts it, and fails if anything still grows."""

import contextlib
import json
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click

from benchmarks.harness import processes
from benchmarks.harness.databases import Database, MySQLDatabase, PostgresDatabase, SQLiteDatabase
from benchmarks.harness.fixtures import empty_queue
from benchmarks.harness.processes import STATE
from benchmarks.harness.systems import QUEUED
from benchmarks.mix import run
from benchmarks.mix.run import Sample
from benchmarks.reporting import chart
from tests.support.mysql import MariaDB
from tests.support.postgres import Postgres

SAMPLES = 120
SNAPSHOT = range(SAMPLES // 8, SAMPLES * 5 // 8)
# The last samples are compared with as many before them. So much more is noise.
LAST = SAMPLES // 8
TOLERANCE = 1.2
BACKLOG, LATENCY = "Tasks waiting", "Add to start (ms)"
CPU, MEMORY, SIZES = "CPU (ms a task)", "Memory of all processes (MB)", "Tables (MB)"
NOISE = {BACKLOG: 20, LATENCY: 50, CPU: 0.1, MEMORY: 0, SIZES: 1}

# By panel and by name, the value at each sample.
Panels = Mapping[str, Mapping[str, Sequence[float]]]


@click.command()
@click.option("--minutes", default=60.0, type=click.FloatRange(2), show_default=True)
@click.option(
    "--database",
    "kind",
    default="postgresql",
    type=click.Choice(["postgresql", "mariadb", "sqlite"]),
    show_default=True,
)
@click.option("--chart", "path", default=STATE / "soak.svg", type=Path, help="Where to draw it.")
def main(minutes: float, kind: str, path: Path) -> None:
    """Run the mix with keep_finished, and a snapshot held for half of the time."""
    python = chart.install()
    system = replace(QUEUED, settings=f"[processor]\nkeep_finished = {minutes * 2}\n")
    samples: list[Sample] = []
    with _database(kind) as database, run.running(system, database, processors=2) as mix:
        for count, is_held in _phases():
            with database.snapshot() if is_held else contextlib.nullcontext():
                for _ in range(count):
                    samples.append(mix.sample(minutes * 60 / SAMPLES))
                    run.show(samples[-1])
    times, drawn = [each.at / 60 for each in samples], panels(samples)
    held = times[SNAPSHOT.start - 1], times[SNAPSHOT.stop - 1]
    data = STATE / f"soak-{kind}.json"
    data.write_text(json.dumps({"minutes": times, "snapshot": held, "panels": drawn}))
    processes.run([python, "-m", "benchmarks.reporting.plot_soak", data, path])
    click.echo(f"Wrote {path}")
    if growing := still_growing(drawn):
        raise click.ClickException("\n  ".join(["these still grow:", *growing]))


def panels(samples: Sequence[Sample]) -> Panels:
    return {
        BACKLOG: {"due": [each.backlog for each in samples]},
        LATENCY: {
            "p50": [each.p50 * 1000 for each in samples],
            "p99": [each.p99 * 1000 for each in samples],
        },
        CPU: {
            "processors": [each.processors_cpu / each.tasks * 1000 for each in samples],
            "database": [each.database_cpu / each.tasks * 1000 for each in samples],
        },
        MEMORY: {"processors": [each.memory for each in samples]},
        SIZES: {name: [each.sizes.get(name, 0) for each in samples] for name in samples[-1].sizes},
    }


def still_growing(drawn: Panels) -> list[str]:
    """Describe each series whose last values are clearly above those before them."""
    found = []
    for title, lines in drawn.items():
        # Memory and sizes are steady, so a slow rise of theirs is no noise.
        tolerance = 1.02 if title in (MEMORY, SIZES) else TOLERANCE
        for name, values in lines.items():
            before, last = map(statistics.median, (values[-2 * LAST : -LAST], values[-LAST:]))
            if last > before * tolerance + NOISE[title]:
                found.append(f"{title}, {name}: from {before:.2f} to {last:.2f}")
    return found


def _phases() -> list[tuple[int, bool]]:
    return [(SNAPSHOT.start, False), (len(SNAPSHOT), True), (SAMPLES - SNAPSHOT.stop, False)]


@contextlib.contextmanager
def _database(kind: str) -> Iterator[Database]:
    STATE.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-", dir=STATE)))
        database: Database
        if kind == "postgresql":
            server = stack.enter_context(Postgres(fsync="on", synchronous_commit="on"))
            database = PostgresDatabase(folder, server)
        elif kind == "mariadb":
            mariadb = stack.enter_context(MariaDB(durable=True, innodb_buffer_pool_size="2G"))
            database = MySQLDatabase(folder, mariadb)
        else:
            database = SQLiteDatabase(folder)
        yield empty_queue(lambda: stack.enter_context(database))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.soak")
