"""Defines migration 0001, the tables of release 0.1.0. What it produces never changes.

On MySQL every statement commits by itself, so each can be run again. `queue_version` is created
first and left empty, and until it has a row the tables count as missing.
"""

from collections.abc import Iterator

from sqlalchemy import MetaData

from queued.store.columns import BIGINT, INSTANT, KEY_CHARACTERS, TEXT, define, string
from queued.store.migrations import mysql
from queued.store.migrations.changes import create_table, create_table_with
from queued.store.migrations.steps import Target
from queued.store.tables import VERSION_TABLE, WAKEUPS_TABLE, metadata

VERSION = "0001"

# Migration 0003 drops it.
FILE_SCHEDULES = define(
    MetaData(),
    "queue_schedules",
    since=VERSION,
    primary_key="name",
    name=string(KEY_CHARACTERS),
    spec=TEXT.required(),  # the cron line, a space and the zone
    next_at=INSTANT.required(),
    task_id=BIGINT,
)

_VERSION_PARTS = (
    "version_num VARCHAR(32) NOT NULL",
    "CONSTRAINT queue_version_pkc PRIMARY KEY (version_num)",
)
_WAKEUPS_PARTS = (
    "id BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY",
    "sender VARCHAR(64) NOT NULL DEFAULT ''",
)
_UNFINISHED = (
    "(status = 'Pending' OR status = 'Processing' OR status = 'Error' AND run_at IS NOT NULL)"
)
_IN_LINE = "run_category, priority DESC, coalesce(place, id), depth DESC, id"
# Those of `queue` are partial, so that a finished task is in none, and an ordinary one in one.
INDEXES = {
    "ready": (
        "queue",
        f"({_IN_LINE}) WHERE holder IS NULL AND run_at IS NULL AND parked = false"
        " AND (status = 'Pending' OR step = 'child_tasks_completed' OR step = 'cleanup')",
    ),
    "claimed": ("queue", "(holder) WHERE holder IS NOT NULL"),
    "stopping": ("queue", "(holder) WHERE stopping = true"),
    "timers": ("queue", "(run_at, id) WHERE run_at IS NOT NULL"),
    "deadlines": (
        "queue",
        f"(deadline) WHERE deadline IS NOT NULL AND holder IS NULL AND {_UNFINISHED}",
    ),
    "children": ("queue", "(parent_id, id) WHERE parent_id IS NOT NULL"),
    "open_children": ("queue", f"(parent_id, id) WHERE parent_id IS NOT NULL AND {_UNFINISHED}"),
    "holding": ("queue", f"({_IN_LINE}) WHERE holds = true"),
    "parked": ("queue", "(run_category) WHERE parked = true"),
    "errors": ("queue", "(id) WHERE status = 'Error'"),
    "trials_task": ("queue_trials", "(task_id)"),
    "pauses_prefixes": ("queue_pauses", "(pattern) WHERE prefix = true"),
}

_NAMES = ("model", "run_category", "unique_key")
_GIVEN_INSTANTS = ("run_at", "deadline")
_CHECKS = {
    "status": "status IN ('Pending', 'Processing', 'Complete', 'Error', 'Cancelled')",
    **{name: f"length({name}) BETWEEN 1 AND 255" for name in _NAMES},
    "number_of_trials": "number_of_trials BETWEEN 0 AND 2000000000",
    "max_executions": "max_executions >= 0",
    "timeout": "timeout > 0 AND timeout < 4e9",
}
_TIME_FORMAT = "'%Y-%m-%d %H:%M:%f'"


def statements(target: Target) -> list[str]:
    """Return the statements that create the tables."""
    if target.is_mysql:
        return list(_for_mysql(target))
    return list(_for_postgres(target) if target.is_postgres else _for_sqlite(target))


def _tables(target: Target, constraints: dict[str, list[str]]) -> Iterator[str]:
    yield create_table_with(target, VERSION_TABLE, _VERSION_PARTS)
    for table in *metadata.tables.values(), FILE_SCHEDULES:
        if table.info["version"] == VERSION:
            yield create_table(target, table, constraints.get(table.name, []))


def _constraints(checks: dict[str, str]) -> list[str]:
    return [f"CONSTRAINT queue_valid_{name} CHECK ({check})" for name, check in checks.items()]


def _tables_and_indexes(target: Target, checks: dict[str, str]) -> Iterator[str]:
    yield from _tables(target, {"queue": _constraints(checks)})
    for name, (table, definition) in INDEXES.items():
        yield f"CREATE INDEX queue_{name} ON {target.qualified(table)} {definition}"


def _for_mysql(target: Target) -> Iterator[str]:
    if target.schema:
        yield f"CREATE DATABASE IF NOT EXISTS `{target.schema}`"
    more = {
        "queue": [*mysql.queue_additions(_UNFINISHED), *_constraints(mysql.CHECKS)],
        "queue_trials": ["INDEX queue_trials_task (task_id)"],
        "queue_pauses": ["INDEX queue_pauses_prefixes (prefix)"],
    }
    yield from _tables(target, more)
    yield create_table_with(target, WAKEUPS_TABLE, _WAKEUPS_PARTS)


def _for_postgres(target: Target) -> Iterator[str]:
    if target.schema:
        # Even with IF NOT EXISTS, creating a schema takes a right that its owner may lack.
        schema = target.quoted(target.schema)
        creation = f"IF to_regnamespace('{schema}') IS NULL THEN CREATE SCHEMA {schema}; END IF"
        yield f"DO $$ BEGIN {creation}; END $$"
    ranges = {
        name: f"{name} >= '1970-01-01Z' AND {name} < '9999-01-01Z'" for name in _GIVEN_INSTANTS
    }
    yield from _tables_and_indexes(target, _CHECKS | ranges)
    prefix = target.qualified("")
    # Vacuum after a fixed number of changes: a share of the table would grow with its history.
    for table in ("queue", "queue_lanes", "queue_outbox"):
        yield (
            f"ALTER TABLE {prefix}{table} SET (autovacuum_vacuum_scale_factor = 0.01,"
            " autovacuum_vacuum_threshold = 10000, autovacuum_vacuum_cost_delay = 1,"
            " vacuum_index_cleanup = true, vacuum_truncate = false)"
        )
    # The function runs with its owner's rights, so no caller's table may stand in for ours.
    home = "'pg_catalog'" if prefix else "quote_ident(current_schema())"
    yield f"SELECT set_config('search_path', {home} || ', pg_temp', true)"
    # A trigger, so that a plain INSERT discards a twin too. A twin takes no lock on a held key.
    yield f"""
CREATE FUNCTION {prefix}queue_take_key() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    until timestamptz := clock_timestamp() + make_interval(secs => NEW.unique_for);
    taken record;
BEGIN
    LOOP
        INSERT INTO {prefix}queue_keys VALUES (NEW.unique_key, NEW.id, until)
        ON CONFLICT DO NOTHING;
        IF FOUND THEN RETURN NEW; END IF;
        SELECT * INTO taken FROM {prefix}queue_keys WHERE unique_key = NEW.unique_key;
        IF taken.held_until > clock_timestamp() OR EXISTS (
            SELECT FROM {prefix}queue WHERE id = taken.task_id AND finished IS NULL AND NOT replayed
        ) THEN RETURN NULL; END IF;
        UPDATE {prefix}queue_keys SET task_id = NEW.id, held_until = until
        WHERE unique_key = NEW.unique_key AND task_id = taken.task_id;
        IF FOUND THEN RETURN NEW; END IF;
    END LOOP;
END $$"""
    yield f"REVOKE ALL ON FUNCTION {prefix}queue_take_key() FROM PUBLIC"
    yield (
        f"CREATE TRIGGER queue_take_key BEFORE INSERT ON {prefix}queue FOR EACH ROW"
        f" WHEN (NEW.unique_key IS NOT NULL) EXECUTE FUNCTION {prefix}queue_take_key()"
    )


def _for_sqlite(target: Target) -> Iterator[str]:
    checks = dict(_CHECKS)
    for name, check in _sqlite_type_checks().items():
        checks[name] = f"{check} AND {checks[name]}" if name in checks else check
    yield from _tables_and_indexes(target, checks)
    yield f"""
CREATE TRIGGER queue_discard_twin BEFORE INSERT ON queue WHEN NEW.unique_key IS NOT NULL BEGIN
    SELECT RAISE(IGNORE) FROM queue_keys WHERE unique_key = NEW.unique_key AND (
        held_until > {target.now}
        OR EXISTS (SELECT 1 FROM queue WHERE id = task_id AND finished IS NULL AND NOT replayed)
    );
END"""
    yield f"""
CREATE TRIGGER queue_take_key AFTER INSERT ON queue WHEN NEW.unique_key IS NOT NULL BEGIN
    DELETE FROM queue_keys WHERE unique_key = NEW.unique_key;
    INSERT INTO queue_keys VALUES (
        NEW.unique_key, NEW.id, strftime({_TIME_FORMAT}, julianday('now') + NEW.unique_for / 86400)
    );
END"""
    # Instants are compared as text, so "2026-01-31T22:00+01:00" must become UTC in one spelling.
    for name in _GIVEN_INSTANTS:
        in_utc = f"strftime({_TIME_FORMAT}, NEW.{name})"
        for label, event in ("insert", "INSERT"), ("update", f"UPDATE OF {name}"):
            yield (
                f"CREATE TRIGGER queue_{name}_{label} AFTER {event} ON queue"
                f" WHEN NEW.{name} IS NOT NULL AND NEW.{name} <> {in_utc}"
                f" BEGIN UPDATE queue SET {name} = {in_utc} WHERE id = NEW.id; END"
            )


def _sqlite_type_checks() -> dict[str, str]:
    """Return the checks that keep SQLite from storing any value in any column."""
    checks = {"timeout": "typeof(timeout) IN ('real', 'null')"}
    for name in _NAMES:
        checks[name] = (
            f"typeof({name}) IN ('text', 'null') AND instr(CAST({name} AS BLOB), x'00') = 0"
        )
    for name in ("number_of_trials", "priority", "max_executions"):
        checks[name] = f"typeof({name}) IN ('integer', 'null') AND abs({name}) <= 2147483648"
    checks["parent_id"] = "typeof(parent_id) IN ('integer', 'null')"
    for name in ("executed", "child_failed", "break_on_child_fail"):
        checks[name] = f"{name} IN (0, 1)"
    for name in (*_GIVEN_INSTANTS, "created", "first_processed", "last_processed", "finished"):
        checks[name] = (
            f"{name} IS NULL OR (typeof({name}) = 'text' AND julianday({name}) IS NOT NULL"
            f" AND {name} >= '1970' AND {name} < '9999' AND substr({name}, 5, 1) = '-')"
        )
    # julianday takes the 31st of February.
    for name in _GIVEN_INSTANTS:
        day = f"substr({name}, 1, 10)"
        checks[name] = f"({checks[name]}) AND {day} IS date({day}, '+0 days')"
    return checks
