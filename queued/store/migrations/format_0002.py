"""Defines migration 0002, which release 0.2.0 added. What it produces never changes."""

from collections.abc import Iterator

from sqlalchemy import MetaData, Table

from queued.store import tables
from queued.store.columns import CREATED, ID, TEXT, define
from queued.store.migrations.changes import add_column, create_index, create_table
from queued.store.migrations.steps import Step, Target

VERSION = "0002"
# Migration 0003 drops it.
HINTS = define(
    MetaData(),
    "queue_hints",
    since=VERSION,
    primary_key="id",
    id=ID,
    categories=TEXT,
    created=CREATED,
)


def steps(target: Target) -> list[Step]:
    """Return the steps in the order in which they run."""
    edits_index = create_index(target, tables.edits, "queue_edits_task", ["task_id", "id"])
    headers = add_column(target, tables.outbox.c.headers)
    return [
        _create_migrations_table(target),
        _create(target, tables.imports),
        _create(target, tables.timings),
        _create_checkpoint_tables(target),
        _create_stored_schedules_table(target),
        _create(target, tables.edits, edits_index),
        *_add_allowances(target),
        Step(VERSION, "add queue_outbox.headers", [headers]),
        _create(target, HINTS),
    ]


def _create(target: Target, table: Table, *further: str) -> Step:
    return Step(VERSION, f"create {table.name}", [create_table(target, table), *further])


def _add_allowances(target: Target) -> Iterator[Step]:
    """Yield the steps for `per` and `running` in `[limits]`."""
    for column in tables.limits.c.idle_at, tables.lanes.c.running_limit:
        table, name = column.table, column.name
        yield Step(VERSION, f"add {table.name}.{name}", [add_column(target, column)])
        # MySQL has no partial index, so every lane would pay for one. The table stays small there.
        if not (target.is_mysql and table is tables.lanes):
            index = f"{table.name}_{name}"
            statement = create_index(target, table, index, [name], f"{name} IS NOT NULL")
            yield Step(VERSION, f"create {index}", [statement])


def _create_migrations_table(target: Target) -> Step:
    # Roles that were granted the tables of 0001 alone must be able to see what has run.
    grant = f"GRANT SELECT ON {target.qualified(tables.migrations.name)} TO PUBLIC"
    return _create(target, tables.migrations, *([grant] if target.is_postgres else []))


def _create_checkpoint_tables(target: Target) -> Step:
    signals, checkpoints = tables.signals, tables.checkpoints
    length = "char_length" if target.is_mysql else "length"
    name_check = f"name IS NOT NULL AND {length}(name) BETWEEN 1 AND 255"
    if not (target.is_postgres or target.is_mysql):
        name_check += " AND typeof(name) = 'text'"
    waits = ["awaits", "task_id"], "awaits IS NOT NULL"
    statements = [
        create_table(target, signals, ["UNIQUE (name)", f"CHECK ({name_check})"]),
        create_index(
            target, signals, "queue_signals_new", ["delivered", "id"], "delivered IS NULL"
        ),
        create_table(target, checkpoints),
        create_index(target, checkpoints, "queue_checkpoints_waits", *waits),
    ]
    return Step(VERSION, "create queue_signals and queue_checkpoints", statements)


def _create_stored_schedules_table(target: Target) -> Step:
    table = tables.schedules
    required = "cron", "timezone", "model", "payload", "run_category", "next_at", "skipped"
    statements = [
        create_table(target, table, [f"CHECK ({name} IS NOT NULL)" for name in required]),
        create_index(target, table, f"{table.name}_due", ["next_at"]),
    ]
    return Step(VERSION, f"create {table.name}", statements)
