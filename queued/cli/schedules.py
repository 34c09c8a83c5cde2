"""Defines `queue schedule`, `queue unschedule` and `queue schedules`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from queued.cli import options
from queued.cli.add import JSON, check_model
from queued.cli.app import App
from queued.cli.output import remark, report, say, say_json
from queued.domain.audit import Author
from queued.formatting import counted, relative

if TYPE_CHECKING:
    from queued.cli.tables import Cell
    from queued.reports.types import ScheduleStatus

_STORED_IN_TABLE = 100
_TICK = "{:%a %Y-%m-%d %H:%M:%S %Z}"


@click.command()
@click.argument("name")
@click.argument("cron")
@click.argument("model", shell_complete=options.complete_model)
@click.argument("payload", type=JSON, required=False, metavar="[JSON]")
@click.option(
    "--category",
    "run_category",
    metavar="NAME",
    shell_complete=options.complete_category,
    help="The category of its tasks. Default: default.",
)
@click.option("--timezone", metavar="ZONE", help="The zone of CRON. Default: UTC, or Django's.")
@click.option("--no-check", is_flag=True, help="Accept a MODEL that is not a service here.")
@options.audited
@options.as_json
@click.pass_obj
def schedule(app: App, /, no_check: bool, author: Author, as_json: bool, **entry: Any) -> None:
    """Store a schedule in the database, or replace the one of that name.

    Each tick of CRON adds a task for the service MODEL, with JSON as its payload. Quote CRON.

    \b
    Example:
      queue schedule report:7 '0 3 * * *' shop.report '{"tenant": 7}' --timezone Europe/Paris
    """
    if not no_check:
        check_model(app, entry["model"])
    app.queue.schedule(**entry, **author)
    name = entry["name"]
    stored = next((each for each in app.queue.schedules(search=name) if each.name == name), None)
    if as_json:
        say_json(stored)
    elif stored:
        say(f'Scheduled "{name}". Its next tick is {_TICK.format(stored.upcoming[0])}.')


@click.command()
@click.argument("name")
@options.audited
@options.as_json
@click.pass_obj
def unschedule(app: App, name: str, author: Author, as_json: bool) -> None:
    """Remove a stored schedule. Tasks that it has added stay.

    \b
    Example:
      queue unschedule report:7
    """
    removed = app.queue.unschedule(name, **author)
    text = f'Removed the schedule "{name}".' if removed else f'There is no schedule "{name}".'
    report(as_json, {"removed": removed}, text)


@click.command()
@click.option(
    "--count",
    type=click.IntRange(1, 1000),
    default=3,
    metavar="N",
    help="Firing times to show for each. Default: 3.",
)
@click.option("--search", metavar="TEXT", help="Only those with this in name, model or category.")
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help=f"The most to list. Default: {_STORED_IN_TABLE} stored ones, or all with --json.",
)
@options.as_json
@click.pass_obj
def schedules(app: App, count: int, search: str | None, limit: int | None, as_json: bool) -> None:
    """List the configured and the stored schedules, with their last and next ticks.

    \b
    Example:
      queue schedules --count 5
      queue schedules --search tenant:7
    """
    from queued.cli.tables import Column, draw, table

    if as_json:
        say_json(app.queue.schedules(count, search=search, limit=limit))
        return
    limit = limit or len(app.config.schedules) + _STORED_IN_TABLE
    found = app.queue.schedules(count, search=search, limit=limit + 1)
    if not found:
        remark(
            "No schedule matches."
            if search
            else "There are no schedules. Add one with `queue schedule`, "
            "or as a [schedules.NAME] section of queued.toml."
        )
        return
    columns: list[str | Column] = [
        "Schedule",
        Column("Kind", is_optional=True),
        "Cron",
        "Model",
        Column("Next", is_exact=True),
        Column("Due", is_optional=True),
        "Last tick",
        "Last task",
        Column("Last success", is_optional=True),
    ]
    draw(table(columns, [row for each in found[:limit] for row in _rows(each)]))
    if len(found) > limit:
        remark(f"These are the first {limit:,}. Use --search, or a higher --limit.")


def _rows(each: ScheduleStatus) -> list[list[Cell]]:
    first, *later = [_TICK.format(tick) for tick in each.upcoming] or ["never"]
    due = relative(each.upcoming[0]) if each.upcoming else ""
    last_tick = relative(each.last_tick) if each.last_tick else ""
    last = f"{each.last_task_id} {each.last_status or 'deleted'}" if each.last_task_id else ""
    if each.skipped:
        last_tick += (
            f", {'skipping' if each.skipping else 'skipped'} ({counted(each.skipped, 'tick')})"
        )
    kind = "stored" if each.stored else "configured"
    rows: list[list[Cell]] = [[each.name, kind, each.cron, each.model, first, due, last_tick, last]]
    rows[0].append(relative(each.last_success))
    return rows + [["", "", "", "", tick, "", "", "", ""] for tick in later]
