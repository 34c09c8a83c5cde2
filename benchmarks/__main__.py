"""The command line."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.harness.processes import ROOT, STATE, BenchmarkError
from benchmarks.harness.scenario import discover
from benchmarks.harness.systems import PEERS, QUEUED, release
from benchmarks.reporting import chart, machine, manual, tables
from benchmarks.reporting.results import Results
from benchmarks.suite import Options, install_peers, run_suite

SCENARIOS = discover()


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)), metavar="[SCENARIO]...")
@click.option("--list", "list_only", is_flag=True, help="Name the scenarios and their times.")
@click.option("--install", is_flag=True, help="Only install the peers, and print their versions.")
@click.option("--resume", is_flag=True, help="Run those that failed, or have no saved result.")
@click.option("--report", is_flag=True, help="Print the saved results.")
@click.option("--publish", is_flag=True, help="Write the saved results into the manual and README.")
@click.option("--runs", type=click.IntRange(1), help="Runs per median, if not each scenario's own.")
@click.option(
    "--scale",
    default=1.0,
    type=click.FloatRange(0, min_open=True),
    help="Multiply every size, say by 0.05 for a quick trial. Results are kept apart.",
)
@click.option("--no-peers", is_flag=True, help="Compare with the peers' last saved figures.")
@click.option("--no-time-limits", is_flag=True, help="Let a scenario take as long as it needs.")
@click.option(
    "--against",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="In `released` and `distant`, compare with this checkout instead. Repeatable.",
)
@click.option(
    "--row", "rows", multiple=True, help="Measure only this row of those two. Repeatable."
)
def main(
    names: tuple[str, ...],
    list_only: bool,
    install: bool,
    resume: bool,
    report: bool,
    publish: bool,
    runs: int | None,
    scale: float,
    no_peers: bool,
    no_time_limits: bool,
    against: tuple[Path, ...],
    rows: tuple[str, ...],
) -> None:
    """Measure queued beside other task queues, and save the results under .bench/.

    With no SCENARIO it runs them all, and first sets the older results aside. Exits with 1 if a
    run fails or breaks a promise, but not for a missed target.
    """
    for checkout in against:
        if not (checkout / "queued" / "__init__.py").exists():
            raise click.UsageError(f"--against needs a checkout, but {checkout} has no queued/")
    # A trial at a small size must not replace the real figures.
    results = Results(STATE / ("results.json" if scale == 1 else f"results-at-{scale:g}.json"))
    chosen = list(names or SCENARIOS)
    if list_only:
        _list(chosen)
    elif install:
        _install()
    elif (report or publish) and not results.read():
        raise click.ClickException(f"no figures in {results.path}; run the benchmarks first")
    elif report:
        _report(results, chosen)
    elif publish:
        if names or scale != 1:
            raise click.UsageError("--publish writes every table, from results at full size")
        _publish(results)
    else:
        # Unwind as for Ctrl-C, so that the server and the workers are stopped.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        peers = [] if no_peers else install_peers()
        if not (names or resume or no_peers):
            results.set_aside()
        due = results.incomplete(chosen) if resume else chosen
        options = Options(runs, scale, not no_time_limits, against, rows)
        run_suite([SCENARIOS[name] for name in due], peers, results, options)
        _report(results, chosen)
        if rows and not results.figures(chosen):
            raise click.UsageError("--row names no row of these scenarios; --list shows them")


def _list(names: Sequence[str]) -> None:
    scenarios = [SCENARIOS[name] for name in names]
    for each in scenarios:
        click.echo(f"{each.name:<25}{each.seconds:>4} s  {each.summary}")
    click.echo(f"About {sum(each.seconds for each in scenarios) / 60:.0f} minutes on two cores.")


def _install() -> None:
    peers = install_peers()
    release()
    chart.install()
    for name, value in machine.describe([QUEUED, *peers]).items():
        click.echo(f"{name}: {value}")
    if len(peers) < len(PEERS):
        raise click.ClickException("some peers are not installed")


def _report(results: Results, names: Sequence[str]) -> None:
    tables.print_table(results.figures(names))
    if problems := results.incomplete(names):
        lines = [f"{name}: {problem}" for name, problem in problems.items()]
        raise click.ClickException("\n  ".join(["--resume runs these again:", *lines]))


def _publish(results: Results) -> None:
    try:
        manual.publish(results, ROOT)
    except BenchmarkError as error:
        raise click.ClickException(str(error)) from None
    chart.write_chart(results.figures(SCENARIOS), ROOT / manual.CHART)
    click.echo(f"Wrote {', '.join(manual.PAGES)}, {manual.CHART} and {manual.README}")
    for name, problem in results.incomplete(SCENARIOS).items():
        click.echo(f"Rows of {name} are left out: {problem}", err=True)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
