"""Runs or prints migration 0001. Alembic is slow to import, so that waits until it is needed."""

import io
import sqlite3
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from queued.store.migrations import mysql
from queued.store.migrations.steps import Target

if TYPE_CHECKING:
    from alembic.config import Config


def run(target: Target, connection: Connection) -> None:
    """Create the released tables in the connection's transaction, unless they exist."""
    if target.is_mysql:
        for sql in mysql.create_tables(target.schema):
            connection.exec_driver_sql(sql)
        return
    from alembic import command

    command.upgrade(_config(target, connection), "head")


def script(target: Target) -> str:
    """Return the statements that create the released tables, without BEGIN and COMMIT."""
    if target.is_mysql:
        return "".join(f"{sql};\n\n" for sql in mysql.create_tables(target.schema))
    from alembic import command

    output = io.StringIO()
    config = _config(target, None)
    config.output_buffer = output
    command.upgrade(config, "head", sql=True)
    return output.getvalue()


def statements(target: Target) -> list[str]:
    """Split SQLite's script, because its driver commits before it runs a whole one."""
    found = [""]
    for line in script(target).splitlines(keepends=True):
        found[-1] += line
        if sqlite3.complete_statement(found[-1]):
            found.append("")
    return found[:-1]


def _config(target: Target, connection: Connection | None) -> "Config":
    from alembic.config import Config

    config = Config(
        attributes={"schema": target.schema, "dialect": target.dialect, "connection": connection}
    )
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config
