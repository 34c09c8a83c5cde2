"""Defines `queue db import` and `queue php`, by which a PHP application moves to queued."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import remark, say, say_json
from queued.errors import InvalidInput
from queued.formatting import counted

if TYPE_CHECKING:
    from queued.store.importing.copying import ImportReport


def _column_pair(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise InvalidInput(f'"{text}" is not OURS=THEIRS, as in model=job_class')
    return ours.strip().lower(), theirs.strip()


@click.command("import")
@click.argument("table")
@click.option(
    "--column",
    "columns",
    type=options.Parsed("column", _column_pair),
    multiple=True,
    metavar="OURS=THEIRS",
    help="Read our column from theirs, or from none if THEIRS is empty. Repeatable.",
)
@click.option("--timezone", metavar="ZONE", help="The zone of the table's times: PHP's own.")
@options.dry_run
@options.as_json
@click.pass_obj
def import_(
    app: App,
    table: str,
    columns: tuple[tuple[str, str], ...],
    timezone: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Copy the unfinished tasks of a PHP queue's table.

    TABLE, or SCHEMA.TABLE, is in queued's database, and is left as it is. Order, trial counts and
    whole unfinished trees are kept. If one row cannot be copied, none is. A second run copies only
    the rows that are new.

    \b
    Example:
      queue db import old_queue --timezone Europe/Paris --dry-run
      queue db import jobs --column model=job_class --column payload=arguments
    """
    from queued.config.fields import parse_zone
    from queued.store.importing.copying import import_table
    from queued.store.importing.source import SourceTable

    if len(dict(columns)) < len(set(columns)):
        raise InvalidInput("--column names one of our columns twice; give each one once")
    zone = None if timezone is None else parse_zone(timezone)
    if app.database_is_missing():
        raise InvalidInput(
            f'there is no database {app.database}; set database_url to the one that has "{table}"'
        )
    source = SourceTable(app.database, table, dict(columns), zone)
    report = import_table(
        app.database, source, app.config.rules(), create=app.config.auto_migrate, dry_run=dry_run
    )
    # Only a table that says which tasks have run their main code is of a queue with hooks.
    lacking_steps = _commands_without_steps(app, report) if "executed" in source.columns else []
    if as_json:
        about = {"table": source.name, "dry_run": dry_run, "columns": source.columns}
        about |= {"unread_columns": source.unread_columns, "commands_without_steps": lacking_steps}
        say_json(about | vars(report))
        return
    tasks = counted(report.copied, "task")
    say(f"{'Would copy' if dry_run else 'Copied'} {tasks} from {source.name}.")
    for model, count in report.models.most_common():
        say(f"{count:>9,} to run by {model}")
    _remark_on(report)
    if lacking_steps:
        remark(
            f"These commands are not started for hooks, so a task that has any will fail: "
            f"{', '.join(lacking_steps)}. Give each "
            'steps = ["child_tasks_completed", "cleanup"], or steps = ["run"] if it has no hooks.'
        )
    if source.unread_columns:
        remark(f"Columns that are not read: {', '.join(source.unread_columns)}. See --column.")


def _commands_without_steps(app: App, report: ImportReport) -> list[str]:
    services = app.config.services.items()
    return [name for name, s in services if name in report.models and s.command and not s.steps]


def _remark_on(report: ImportReport) -> None:
    for count, what in (
        (report.finished, "Finished, but part of an unfinished tree"),
        (report.interrupted, "Were running, and start again"),
        (report.overdue, "Past their deadline, so they fail at once (see --column deadline=)"),
        (report.copied_before, "Not copied, because an earlier import did"),
        (report.left_failed, "Not copied, because they have failed"),
        (report.left_below_failed, "Not copied, because an ancestor has failed"),
    ):
        if count:
            remark(f"{what}: {count:,}.")


@click.command()
def php() -> None:
    """Print queued.php, for PHP producers and jobs.

    The file has no dependencies. Keep it with the application's code.

    \b
    Example:
      queue php > queued.php
    """
    from importlib.resources import files

    click.echo(files("queued").joinpath("php", "queued.php").read_text(), nl=False)
