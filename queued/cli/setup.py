"""Defines `queue services` and `queue db`."""

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import remark, say, say_json
from queued.cli.php import import_
from queued.errors import DatabaseError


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
        if given.get("transactional"):
            given.pop("shared", None)  # A transactional service ignores it.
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


db.add_command(import_)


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
