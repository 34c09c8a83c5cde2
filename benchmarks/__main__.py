"""The command line."""

import signal
import sys
from pathlib import Path

import click

from benchmarks.harness.processes import STATE
from benchmarks.harness.scenario import discover
from benchmarks.reporting import tables
from benchmarks.reporting.chart import write_chart
from benchmarks.reporting.results import Results
from benchmarks.suite import install_peers, run_suite

SCENARIOS = discover()


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)), metavar="[SCENARIO]...")
@click.option("--list", "list_only", is_flag=True, help="Name the scenarios.")
@click.option("--all", "everything", is_flag=True, help="Include those that run only on request.")
@click.option("--runs", default=3, type=click.IntRange(1), help="Runs per median (default 3).")
@click.option(
    "--scale",
    default=1.0,
    type=click.FloatRange(0, min_open=True),
    help="Multiply every size, say by 0.05 for a quick trial. Results are kept apart.",
)
@click.option("--no-peers", is_flag=True, help="Compare with the peers' last saved figures.")
@click.option(
    "--against",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="In `released` and `distant`, compare with this checkout instead. Repeatable.",
)
@click.option(
    "--row", "rows", multiple=True, help="Measure only this row of those two. Repeatable."
)
@click.option(
    "--oban-python",
    envvar="BENCH_OBAN_PYTHON",
    show_envvar=True,
    type=click.Path(exists=True, dir_okay=False),
    help="A Python 3.12 or later to install Oban with, if none is on the PATH.",
)
@click.option("--report", is_flag=True, help="Print the saved results in Markdown; draw the chart.")
@click.option(
    "--chart",
    default=STATE / "chart.svg",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where --report writes it (default .bench/chart.svg).",
)
def main(
    names: tuple[str, ...],
    list_only: bool,
    everything: bool,
    runs: int,
    scale: float,
    no_peers: bool,
    against: tuple[Path, ...],
    rows: tuple[str, ...],
    oban_python: str | None,
    report: bool,
    chart: Path,
) -> None:
    """Measure queued beside other task queues, and save the results under .bench/.

    Exits with 1 if a run fails or breaks a promise, but not for a missed target.
    """
    for checkout in against:
        if not (checkout / "queued" / "__init__.py").exists():
            raise click.UsageError(f"--against needs a checkout, but {checkout} has no queued/")
    results = Results(scale)
    if list_only:
        for scenario in SCENARIOS.values():
            remark = "" if scenario.by_default else " (on request)"
            click.echo(f"{scenario.name:<19}{scenario.summary}{remark}")
    elif report:
        if not (figures := results.figures(names or SCENARIOS)):
            raise click.ClickException(f"no figures in {results.path}; run the benchmarks first")
        click.echo(tables.markdown(figures, results.conditions(names or SCENARIOS)))
        if write_chart(figures, chart):
            click.echo(f"The chart is in {chart}", err=True)
    else:
        # Unwind as for Ctrl-C, so that the server and the workers are stopped.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        chosen = names or [name for name, s in SCENARIOS.items() if s.by_default or everything]
        peers = [] if no_peers else install_peers(oban_python)
        failed = run_suite([SCENARIOS[name] for name in chosen], peers, runs, scale, against, rows)
        tables.print_table(results.figures(chosen))
        if rows and not failed and not results.figures(chosen):
            raise click.UsageError("--row names no row of these scenarios; --list shows them")
        if failed:
            raise click.ClickException(f"these scenarios failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
