"""`python -m tests.chaos`: a run, its figures, and exit code 1 if a promise was broken."""

import dataclasses
import pickle
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from tests.chaos.checker import violations
from tests.chaos.evidence import Timeline
from tests.chaos.faults import FAULTS
from tests.chaos.run import SERVERS, Options, run
from tests.chaos.sabotage import SABOTAGES
from tests.chaos.summary import summary
from tests.chaos.workload import WORKLOADS

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Options)}
_SOME = click.IntRange(1)


def option(name, kind, text):
    flag = f"--{name.replace('_', '-')}"
    return click.option(flag, type=kind, default=_DEFAULTS[name], show_default=True, help=text)


@click.command()
@click.option("--seed", type=int, help="Fixes the tasks and the draw of faults, not the timing.")
@option("database", click.Choice([*SERVERS, "sqlite"]), "A throwaway one is made.")
@option("faults", click.IntRange(0), "How many faults strike.")
@option("tasks", _SOME, "How many tasks are added, children included.")
@option("interval", click.FloatRange(0.05), "Seconds between faults.")
@click.option("--only", "kinds", type=click.Choice(list(FAULTS)), multiple=True, help="Repeatable.")
@option("workload", click.Choice(list(WORKLOADS)), "What the tasks do.")
@option("work_seconds", click.FloatRange(0), "Make most adds' tasks take this long in all.")
@option("processors", click.IntRange(2), "Each on a simulated host of its own.")
@option("workers", _SOME, "Per processor.")
@option("producers", _SOME, "Processes that add tasks.")
@option("lease", click.FloatRange(1), "The processors' lease, in seconds.")
@option("batch_size", _SOME, "The processors' batch_size.")
@click.option("--broker", is_flag=True, help="Send events to a RabbitMQ, which is killed too.")
@option("sabotage", click.Choice(list(SABOTAGES)), "Break a safeguard, to see the checker fail.")
def main(seed, **given):
    """Run processors under random faults, then check every promise."""
    options = Options(random.randrange(10**6) if seed is None else seed, **given)
    if impossible := options.kinds - options.possible_faults.keys():
        raise click.UsageError(f"{min(impossible)} needs a database server, or --broker")
    # As for Ctrl-C: end the server and the processors on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="queued-chaos-"))
    click.echo(f"Seed {options.seed}; the journal and the logs are in {folder}", err=True)
    timeline = Timeline(run(options, folder, _show_progress))
    _show_progress("")
    found = violations(timeline)
    click.echo(summary(timeline, found))
    if found:
        (folder / "evidence.pickle").write_bytes(pickle.dumps(timeline.evidence))
        sys.exit(1)
    shutil.rmtree(folder)


def _show_progress(text):
    if sys.stderr.isatty():
        click.echo(f"{text:<40}\r", nl=False, err=True)


main()
