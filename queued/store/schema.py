"""Checks the version of the tables when a database is opened, and creates or upgrades them.

`queue_version` holds their version, and `queue_migrations` the steps that have run. All other code
may assume current tables.
"""

import time
from collections.abc import Iterable

from sqlalchemy import Column, MetaData, Table, Text, delete, select

from queued.errors import Conflict, OlderProcessorRunning, Refused, SchemaError
from queued.formatting import some
from queued.store import tables
from queued.store.database import Database
from queued.store.migrations import format_0001, format_0002, format_0003
from queued.store.migrations.format_0003 import LEASE_GUARD
from queued.store.migrations.steps import Step, Target
from queued.store.session import Session
from queued.store.tables import CURRENT_VERSION, VERSION_TABLE, migrations, processors

# Seconds for which a step is tried again while others hold its locks, and between the attempts.
_RETRY_FOR = 120.0
_RETRY_PAUSE = 0.3

_STORED_VERSION = select(Table(VERSION_TABLE, MetaData(), Column("version_num", Text)))
_STEPS_DONE = select(migrations.c.version, migrations.c.step)
_LEASES = select(processors.c.id, processors.c.name, processors.c.expires)


def stored_version(database: Database, session: Session) -> str | None:
    """Return the newest version that the tables have in full, or None if there are none.

    It raises if they are too new, or if `queue` is not ours.
    """
    # In this order, tables that a rival creates meanwhile are not taken for someone else's.
    has_queue = database.backend.has_table(session, "queue")
    has_version = database.backend.has_table(session, VERSION_TABLE)
    version: str | None = session.value(_STORED_VERSION) if has_version else None
    if version and version > CURRENT_VERSION:
        raise SchemaError(
            f"the tables in {database} are of version {version}, which this release of queued "
            "cannot use; upgrade queued"
        )
    # An empty version table means that ours are half made, where creating them is not atomic.
    if has_queue and not has_version:
        is_file = database.backend.capabilities.is_file
        remedy = "use another file" if is_file else 'set schema = "queued"'
        raise SchemaError(
            f'{database} has a table "queue" that is not queued\'s, so it is left alone; {remedy}'
        )
    if version in (None, CURRENT_VERSION):
        return version
    # Migration 0002 leaves `queue_version` at 0001.
    pending = {step.version for step in _pending_steps(database, session)}
    return version if format_0002.VERSION in pending else format_0002.VERSION


def ensure_tables(database: Database, *, migrate: bool = True) -> str | None:
    """Bring the tables up to date, or raise if that is not allowed. Return their former version."""
    with database.session() as session:
        version = stored_version(database, session)
    if version == CURRENT_VERSION:
        return version
    if not migrate:
        raise outdated(database, version)
    _migrate(database)
    return version


def ensure_tables_within(database: Database, session: Session, *, migrate: bool = True) -> None:
    """Do as `ensure_tables` in a caller's transaction, which locks the whole database."""
    version = stored_version(database, session)
    if version == CURRENT_VERSION:
        return
    if not migrate:
        raise outdated(database, version)
    while _run_next_step(database, session):
        pass


def outdated(
    database: Database, version: str | None, command: str = "queue db upgrade"
) -> SchemaError:
    """Return the error for tables that are missing or old, and that `command` brings up to date."""
    state = f"of the older version {version}" if version else "missing"
    return SchemaError(f"queued's tables in {database} are {state}; run `{command}`")


def _refuse_older_processors(database: Database, session: Session) -> None:
    """Raise OlderProcessorRunning if a live lease stands in the way of the upgrade.

    The migration's constraint has the last word, but it cannot name them or see a lease file.
    """
    if LEASE_GUARD not in (step.name for step in _pending_steps(database, session)):
        return
    now = session.now()
    names = [
        f'"{name}"'
        for processor_id, name, expires in session.rows(_LEASES)
        if max(expires, database.backend.lease_extended_until(processor_id)) > now
    ]
    if names:
        raise _older_processor_running(database, some(sorted(names)))


def creation_sql(database: Database) -> str:
    """Return the script that creates the tables, without connecting to the database."""
    target = _target(database)
    return _script(["BEGIN", *_creation(target, _all_steps(target)), "COMMIT"])


def upgrade_sql(database: Database, session: Session) -> str:
    """Return the script that brings existing tables up to date. It is empty if they are."""
    if stored_version(database, session) == CURRENT_VERSION:
        return ""
    target = _target(database)
    statements: list[str] = []
    for step in _pending_steps(database, session):
        statements += ["BEGIN", *target.limit_lock_waits(), *_recorded([step], target), "COMMIT"]
    return _script([*statements, *_closing(target)])


def _all_steps(target: Target) -> list[Step]:
    return [*format_0002.steps(target), *format_0003.steps(target)]


def _pending_steps(database: Database, session: Session) -> list[Step]:
    has_record = database.backend.has_table(session, migrations.name)
    done = set(map(tuple, session.rows(_STEPS_DONE))) if has_record else set()
    return [step for step in _all_steps(_target(database)) if (step.version, step.name) not in done]


def _closing(target: Target) -> list[str]:
    """Return the statements that mark the tables as current, once every step has run."""
    return [
        f"UPDATE {target.qualified(VERSION_TABLE)} SET version_num = '{CURRENT_VERSION}'",
        target.insert_once(VERSION_TABLE, version_num=CURRENT_VERSION),
    ]


def _creation(target: Target, steps: Iterable[Step]) -> list[str]:
    return [*format_0001.statements(target), *_recorded(steps, target), *_closing(target)]


def _migrate(database: Database) -> None:
    """Run each step in a transaction of its own, while other migrations wait."""
    give_up = time.monotonic() + _RETRY_FOR
    while True:
        try:
            with database.transaction() as session:
                _run(session, _target(database).limit_lock_waits())
                database.backend.lock_schema(session)
                if not _run_next_step(database, session):
                    return
            give_up = time.monotonic() + _RETRY_FOR
        except Conflict:
            if time.monotonic() > give_up:
                raise Conflict(
                    f"another transaction keeps the tables in {database} locked; "
                    "end it, and run `queue db upgrade` again"
                ) from None
            time.sleep(_RETRY_PAUSE)
        except Refused as error:
            if LEASE_GUARD in str(error):
                raise _older_processor_running(database, "one has just started") from None
            raise SchemaError(f"cannot create or upgrade queued's tables in {error}") from None


def _run_next_step(database: Database, session: Session) -> bool:
    """Run and record one step, or all of them if there are no tables. False if none was left."""
    version = stored_version(database, session)
    if version == CURRENT_VERSION:
        return False
    target, pending = _target(database), _pending_steps(database, session)
    if version is None:
        _run(session, _creation(target, pending))
    else:
        _refuse_older_processors(database, session)
        _run(session, _recorded(pending[:1], target) if pending else _closing(target))
    return True


def _target(database: Database) -> Target:
    return Target(database.engine.dialect.name, database.schema)


def _recorded(steps: Iterable[Step], target: Target) -> list[str]:
    """Return the statements of these steps, each followed by the one that records it."""
    return [sql for step in steps for sql in (*step.statements, step.record(target))]


def _run(session: Session, statements: Iterable[str]) -> None:
    for sql in statements:
        session.script(sql)


def _script(statements: Iterable[str]) -> str:
    return "".join(f"{sql};\n\n" for sql in statements)


def _older_processor_running(database: Database, which: str) -> OlderProcessorRunning:
    return OlderProcessorRunning(
        f"queued's tables in {database} cannot be upgraded while a processor of an older release "
        f"runs ({which}); stop it, or restart it on this release"
    )


def clear(session: Session) -> None:
    """Delete every row but those that say which migrations have run, as is done between tests."""
    for table in tables.metadata.tables.values():
        if table is not tables.migrations:
            session.run(delete(table))
