"""Defines `queue services` and `queue db`, and `queue php` for a PHP application."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import remark, say, say_json
from queued.errors import ConfigError, DatabaseError, InvalidInput
from queued.formatting import counted, some
from queued.parsing.patterns import entry_for

if TYPE_CHECKING:
    from queued.store.importing.copying import ImportReport


@click.command()
@options.as_json
@click.pass_obj
def services(app: App, as_json: bool) -> None:
    """List the services, which checks that they load.

    The settings are a service's own. Those that it leaves out come from the task's category, else
    from [defaults].

    \b
    Example:
      queue services
    """
    from queued.cli.tables import Column, draw, table

    found = app.services
    merged = app.config.rules({each.model: each.options for each in found}).services
    settings = {
        model: {key: value for key, value in given.items() if not key.startswith("has_")}
        for model, given in merged.items()
    }
    for given in settings.values():
        if given.get("transactional") or given.get("resident"):
            given.pop("shared", None)  # Such a service ignores it.
    if as_json:
        say_json(
            [{"model": m, "target": target, "settings": settings[m]} for m, target, _ in found]
        )
    elif found:
        rows = [
            (model, target, ", ".join(_setting(*each) for each in settings[model].items()))
            for model, target, _ in found
        ]
        draw(table(["Model", "Target", Column("Settings", shrinks=True)], rows))
    else:
        remark('There are no services. Name their modules in queued.toml: imports = ["shop"]')


def _setting(key: str, value: object) -> str:
    return f"{key}={value:g}s" if isinstance(value, float) else f"{key}={value}"


@click.group()
def db() -> None:
    """Create or upgrade the tables, or import a PHP queue.

    \b
    Example:
      queue db upgrade
    """


@db.command()
@click.option("--sql", is_flag=True, help="Print the statements instead of running them.")
@options.as_json
@click.pass_obj
def upgrade(app: App, sql: bool, as_json: bool) -> None:
    """Create the tables, or bring them up to date.

    It is safe to repeat, and it works whatever auto_migrate says.

    \b
    Example:
      queue db upgrade
      queue db upgrade --sql > queued.sql
    """
    from queued.store.schema import ensure_tables
    from queued.store.tables import CURRENT_VERSION

    if sql:
        version, script = _version_and_script(app)
        if as_json:
            say_json({"from": version, "to": CURRENT_VERSION, "sql": script})
        else:
            click.echo(script or f"-- The tables are up to date (version {version}).")
        return
    app.announce_database()
    version = ensure_tables(app.database)
    if as_json:
        say_json({"from": version, "to": CURRENT_VERSION})
    elif version == CURRENT_VERSION:
        say(f"The tables in {app.database} are up to date (version {version}).")
    else:
        did = "Upgraded" if version else "Created"
        say(f"{did} the tables in {app.database} (version {CURRENT_VERSION}).")


def _version_and_script(app: App) -> tuple[str | None, str]:
    """Return the tables' version, and the script that brings them up to date.

    A script is often written on a machine with no access to the database. It then creates them.
    """
    from queued.store import schema

    if not app.database_is_missing():
        try:
            with app.database.session() as session:
                if version := schema.stored_version(app.database, session):
                    return version, schema.upgrade_sql(app.database, session)
        except DatabaseError as error:
            remark(f"This script is for a database without the tables, because: {error}")
    return None, schema.creation_sql(app.database)


def _column_pair(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise InvalidInput(f'"{text}" is not OURS=THEIRS, as in model=job_class')
    return ours.strip().lower(), theirs.strip()


@db.command("import")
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
    with suppress(ConfigError):  # The tasks are copied, and `queue services` has that error.
        if unknown := [model for model in report.models if not app.may_have_service(model)]:
            remark(f"No service here runs {some(unknown)}. Register each, or its tasks will fail.")
    if lacking_steps:
        remark(
            f"These commands are not started for hooks, so a task that has any will fail: "
            f"{', '.join(lacking_steps)}. Give each "
            'steps = ["child_tasks_completed", "cleanup"], or steps = ["run"] if it has no hooks.'
        )
    if source.unread_columns:
        remark(f"Columns that are not read: {', '.join(source.unread_columns)}. See --column.")


def _commands_without_steps(app: App, report: ImportReport) -> list[str]:
    used = {entry_for(app.config.services, model) for model in report.models}
    return [
        name
        for name, each in app.config.services.items()
        if name in used and each.command and not (each.steps or each.resident)
    ]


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
