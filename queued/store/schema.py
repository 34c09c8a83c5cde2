"""Creating and upgrading the tables."""

import io
from pathlib import Path
from typing import Any

from sqlalchemy import Column, MetaData, Table, Text, select

from queued.model.errors import SchemaError
from queued.store.database import Database
from queued.store.session import Session
from queued.store.tables import VERSION_TABLE

# The newest migration. Naming it here spares importing Alembic when there is nothing to do.
CURRENT_VERSION = "0001"

_VERSION = select(Table(VERSION_TABLE, MetaData(), Column("version_num", Text)))


def stored_version(database: Database, session: Session) -> str | None:
    """None if there are no tables yet."""
    # In this order, tables that a rival creates meanwhile are not taken for someone else's.
    has_queue = database.backend.has_table(session, "queue")
    if database.backend.has_table(session, VERSION_TABLE):
        version: str | None = session.value(_VERSION)
        if version and version > CURRENT_VERSION:
            raise SchemaError(
                f"the tables in {database} are of version {version}, and this release of queued "
                f"knows only {CURRENT_VERSION}; upgrade queued"
            )
        if version:
            return version
    if has_queue:
        is_file = database.backend.capabilities.is_file
        remedy = "use another file" if is_file else 'set schema = "queued"'
        raise SchemaError(
            f'{database} has a table "queue" that is not queued\'s, so it is left alone; {remedy}'
        )
    return None


def ensure_tables(database: Database, *, create: bool, upgrade: bool) -> str | None:
    """Bring the tables up to date, as far as allowed. Returns the version that they had."""
    with database.session() as session:
        version = stored_version(database, session)
    if version == CURRENT_VERSION:
        return version
    if not (upgrade if version else create):
        raise _outdated(database, version)
    from alembic import command

    with database.errors(), database.shared_transaction() as (connection, session):
        database.backend.lock_schema(session)
        version = stored_version(database, session)
        command.upgrade(_alembic(database, connection=connection), "head")
        session.script("COMMIT")
    return version


def ensure_tables_within(database: Database, session: Session, *, create: bool) -> None:
    """On SQLite, in a transaction that already holds the write lock."""
    from sqlite3 import complete_statement

    version = stored_version(database, session)
    if version == CURRENT_VERSION:
        return
    if version or not create:
        raise _outdated(database, version)
    statement = ""
    for line in upgrade_sql(database, None).splitlines(keepends=True):
        statement += line
        if complete_statement(statement):
            if statement.strip() not in ("BEGIN;", "COMMIT;"):
                session.script(statement)
            statement = ""


def _outdated(database: Database, version: str | None) -> SchemaError:
    state = f"of the older version {version}" if version else "missing"
    return SchemaError(f"queued's tables in {database} are {state}; run `queue db upgrade`")


def upgrade_sql(database: Database, version: str | None) -> str:
    """The script that would bring tables of that version up to date."""
    from alembic import command

    config = _alembic(database, connection=None)
    config.output_buffer = script = io.StringIO()
    command.upgrade(config, f"{version}:head" if version else "head", sql=True)
    return script.getvalue()


def _alembic(database: Database, **attributes: Any) -> Any:
    from alembic.config import Config

    dialect = database.engine.dialect.name
    config = Config(attributes={"schema": database.schema, "dialect": dialect, **attributes})
    folder = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    return config
