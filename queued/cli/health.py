"""Defines the commands that check a queue: `health` for probes, and `doctor` for people."""

from typing import TYPE_CHECKING

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import duration, say, say_json
from queued.errors import DatabaseError
from queued.formatting import counted
from queued.parsing.patterns import covers

if TYPE_CHECKING:
    from queued.reports.types import ProcessorStatus


@click.command()
@click.option(
    "--max-wait",
    type=options.DURATION,
    help="Fail if a due task has waited longer. Paused and closed categories do not count.",
)
@click.option(
    "--max-errors",
    type=click.IntRange(0),
    metavar="N",
    help="Fail if more tasks have failed for good in the last hour.",
)
@options.category
@click.option("--name", metavar="NAME", help="Need the processor of this name, not just any.")
@click.option("--no-processor", is_flag=True, help="Need no live processor, as when cron runs it.")
@options.as_json
@click.pass_obj
def health(
    app: App,
    max_wait: float | None,
    max_errors: int | None,
    category: str | None,
    name: str | None,
    no_processor: bool,
    as_json: bool,
) -> None:
    """Exit 0 if the queue is moving, else 1, for a probe.

    The database must answer, a processor must be alive, and none may have work that it cannot
    start or store. No schedule may be five minutes overdue, and no task without a timeout may have
    run for an hour.

    \b
    Example:
      queue health --max-wait 10m
    """
    try:
        alive = _live_processors(app, category, name)
        problems = [complaint for each in alive for complaint in each.complaints(category)]
        problems += _queue_problems(app, category, name, max_errors)
        problems += [] if max_wait is None else _long_waits(app, category, max_wait)
        if not alive and not no_processor:
            named = f' named "{name}"' if name else ""
            serving = f' serves "{category}"' if category else ""
            problems.insert(0, f"no live processor{named}{serving}")
    except DatabaseError as error:
        alive = []
        problems = [str(error)]
    if as_json:
        say_json({"healthy": not problems, "problems": problems, "processors": len(alive)})
    elif problems:
        say(f"Unhealthy: {'; '.join(problems)}")
    else:
        say(f"Healthy: {counted(len(alive), 'live processor')}")
    if problems:
        raise SystemExit(1)


def _live_processors(app: App, category: str | None, name: str | None) -> list["ProcessorStatus"]:
    def serves(pattern: str) -> bool:
        return category is None or covers(pattern, category) or covers(category, pattern)

    return [
        each
        for each in app.queue.processors()
        if each.alive and name in (None, each.name) and any(map(serves, each.categories or ["*"]))
    ]


def _queue_problems(
    app: App, category: str | None, name: str | None, max_errors: int | None
) -> list[str]:
    from queued.client.base import producer_of, rules_of
    from queued.reports.overview import described
    from queued.store.queries import health

    with producer_of(app.queue).ready().session() as session:
        found = described(health.problems(session, rules_of(app.queue, session), category, name))
        if (
            max_errors is not None
            and (n := health.recent_final_errors(session, category)) > max_errors
        ):
            found.append(
                f"{counted(n, 'task')} failed for good in the last hour; see `queue errors`"
            )
    return found


def _long_waits(app: App, category: str | None, max_wait: float) -> list[str]:
    waits = [
        (line.oldest_wait, line.run_category)
        for line in app.queue.status(category, fold=False).categories
        if line.oldest_wait and line.oldest_wait > max_wait and not (line.paused or line.opens_at)
    ]
    if not waits:
        return []
    longest, where = max(waits)
    others = f" ({len(waits):,} categories are past --max-wait)" if len(waits) > 1 else ""
    return [f'a task in "{where}" has waited {duration(longest)}{others}']


_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


@click.command()
@options.as_json
@click.pass_obj
def doctor(app: App, as_json: bool) -> None:
    """Check the setup, and give the remedy for what is wrong.

    It changes nothing. Run it as the processor's user, with the same environment. The exit code is
    1 for a problem, or 78 if the configuration or the services do not load; warnings leave it 0.

    \b
    Example:
      queue doctor
    """
    from queued.cli.checks import run_checks
    from queued.cli.root import BAD_CONFIGURATION, FAILED
    from queued.cli.tables import draw, text

    findings = []
    for finding in run_checks(app):
        findings.append(finding)
        if not as_json:
            level = text(f"{finding.level:9}", _STYLES[finding.level])
            message = finding.message.replace("\n", "\n" + " " * 24)
            draw(level + text(f"{finding.check:15}{message}", "default", lines=True))
    if as_json:
        say_json(findings)
    if failed := {finding.check for finding in findings if finding.level == "problem"}:
        raise SystemExit(BAD_CONFIGURATION if failed & {"configuration", "services"} else FAILED)
