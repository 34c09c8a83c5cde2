"""Creates and upgrades the tables, and tells which version they have.

`queue_version` names the oldest release that can still use the tables, so an upgrade leaves it
alone. `queue_migrations` records the steps that have run since.
"""

import time
from collections.abc import Iterable
from weakref import WeakSet

from sqlalchemy import Column, MetaData, Table, Text, select

from queued.model.errors import Conflict, SchemaError
from queued.store.database import Database
from queued.store.migrations import additions, initial
from queued.store.migrations.steps import Step, Target
from queued.store.session import Session
from queued.store.tables import VERSION_TABLE, migrations

RELEASED_VERSION = "0001"
CURRENT_VERSION = additions.VERSION

# Seconds for which a step is tried again while others hold its locks, and between the attempts.
_RETRY_FOR = 120.0
_RETRY_PAUSE = 0.3

_STORED_VERSION = select(Table(VERSION_TABLE, MetaData(), Column("version_num", Text)))
_STEPS_DONE = select(migrations.c.version, migrations.c.step)

_known_upgraded: WeakSet[Database] = WeakSet()


def stored_version(database: Database, session: Session) -> str | None:
    """Return the newest version that the tables have in full, or None if there are none."""
    if not _has_tables(database, session):
        return None
    return RELEASED_VERSION if _pending_steps(database, session) else CURRENT_VERSION


def is_upgraded(database: Database, session: Session) -> bool:
    """Tell whether all that migration 0002 adds is there. Only a yes is remembered."""
    if database not in _known_upgraded and not _pending_steps(database, session):
        _known_upgraded.add(database)
    return database in _known_upgraded


def require_upgraded(database: Database, session: Session, feature: str) -> None:
    """Raise SchemaError unless the tables are upgraded. `feature` names what needs that."""
    if not is_upgraded(database, session):
        raise SchemaError(
            f"{feature} needs version {CURRENT_VERSION} of queued's tables, and those in "
            f"{database} are older; run `queue db upgrade`"
        )


def ensure_usable_tables(database: Database, *, create: bool) -> None:
    """Create the tables if they are missing. Older ones stay as they are, for a client."""
    with database.session() as session:
        if _has_tables(database, session):
            return
    if not create:
        raise _outdated(database, None)
    _create_tables(database)


def ensure_tables_within(database: Database, session: Session, *, create: bool) -> None:
    """Create missing tables in a caller's transaction, which locks the whole database."""
    if _has_tables(database, session):
        return
    if not create:
        raise _outdated(database, None)
    target = _target(database)
    _run(session, initial.statements(target))
    _run(session, _recorded(additions.steps(target), target))


def ensure_tables(database: Database, *, create: bool, upgrade: bool) -> str | None:
    """Bring the tables up to date, or raise if that is not allowed. Return their former version."""
    with database.session() as session:
        version = stored_version(database, session)
    if version == CURRENT_VERSION:
        return version
    if not (upgrade if version else create):
        raise _outdated(database, version)
    if version:
        _upgrade_tables(database)
    else:
        _create_tables(database)
    return version


def creation_sql(database: Database) -> str:
    """Return the script that creates the tables, without connecting to the database."""
    target = _target(database)
    added = _recorded(additions.steps(target), target)
    return (
        _script(["BEGIN"])
        + initial.script(target)
        + _script([*added, *initial.closing(target), "COMMIT"])
    )


def upgrade_sql(database: Database, session: Session) -> str:
    """Return the script that brings existing tables up to date. It is empty if they are."""
    target = _target(database)
    statements: list[str] = []
    for step in _pending_steps(database, session):
        statements += ["BEGIN", *target.limit_lock_waits(), *_recorded([step], target), "COMMIT"]
    return _script(statements)


def _has_tables(database: Database, session: Session) -> bool:
    """Tell whether our tables exist. Raise if they are too new, or if `queue` is not ours."""
    # In this order, tables that a rival creates meanwhile are not taken for someone else's.
    has_queue = database.backend.has_table(session, "queue")
    has_version = database.backend.has_table(session, VERSION_TABLE)
    version = session.value(_STORED_VERSION) if has_version else None
    if version and version > RELEASED_VERSION:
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
    return bool(version)


def _pending_steps(database: Database, session: Session) -> list[Step]:
    has_record = database.backend.has_table(session, migrations.name)
    done = set(map(tuple, session.rows(_STEPS_DONE))) if has_record else set()
    steps = additions.steps(_target(database))
    return [step for step in steps if (step.version, step.name) not in done]


def _create_tables(database: Database) -> None:
    """Run every migration in one transaction. A rival may have been first, which is no error."""
    target = _target(database)
    with database.errors(), database.shared_transaction() as (connection, session):
        database.backend.lock_schema(session)
        if not _has_tables(database, session):
            initial.run(target, connection)
        _run(session, _recorded(_pending_steps(database, session), target))
        _run(session, initial.closing(target))
        session.script("COMMIT")


def _upgrade_tables(database: Database) -> None:
    give_up = time.monotonic() + _RETRY_FOR
    while True:
        try:
            if not _run_next_step(database):
                return
            give_up = time.monotonic() + _RETRY_FOR
        except Conflict:
            if time.monotonic() > give_up:
                raise Conflict(
                    f"another transaction keeps the tables in {database} locked; "
                    "end it, and run `queue db upgrade` again"
                ) from None
            time.sleep(_RETRY_PAUSE)


def _run_next_step(database: Database) -> bool:
    """Run and record one step, while other upgrades wait. Return False if none was left."""
    target = _target(database)
    with database.transaction() as session:
        _run(session, target.limit_lock_waits())
        database.backend.lock_schema(session)
        pending = _pending_steps(database, session)
        if not pending:
            return False
        _run(session, _recorded(pending[:1], target))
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


def _outdated(database: Database, version: str | None) -> SchemaError:
    state = f"of the older version {version}" if version else "missing"
    return SchemaError(f"queued's tables in {database} are {state}; run `queue db upgrade`")
