"""Defines migration 0002, which release 0.2.0 added. What it produces never changes."""

from queued.store.migrations.changes import Kind, add_column, create_index, create_table
from queued.store.migrations.steps import Step, Target

VERSION = "0002"


def steps(target: Target) -> list[Step]:
    """Return the steps in the order in which they run."""
    return [
        _create_migrations_table(target),
        _create_imports_table(target),
        _create_timings_table(target),
        _create_checkpoint_tables(target),
        _create_stored_schedules_table(target),
        _create_edits_table(target),
        *_add_allowances(target),
        Step(
            VERSION,
            "add queue_outbox.headers",
            add_column(target, "queue_outbox", "headers", Kind.TEXT),
        ),
        _create_hints_table(target),
    ]


def _add_allowances(target: Target) -> list[Step]:
    """Return the steps for `per` and `running` in `[limits]`."""
    found = []
    for table, column, kind in (
        ("queue_limits", "idle_at", Kind.NUMBER),
        ("queue_lanes", "running_limit", Kind.NAME),
    ):
        index = f"{table}_{column}"
        found.append(
            Step(VERSION, f"add {table}.{column}", add_column(target, table, column, kind))
        )
        # MySQL has no partial index, so every lane would pay for one. The table stays small there.
        if not (target.is_mysql and table == "queue_lanes"):
            statements = create_index(target, table, index, [column], f"{column} IS NOT NULL")
            found.append(Step(VERSION, f"create {index}", statements))
    return found


def _create_migrations_table(target: Target) -> Step:
    table = target.qualified("queue_migrations")
    statements = [
        f"CREATE TABLE IF NOT EXISTS {table}"
        " (version TEXT NOT NULL, step TEXT NOT NULL, PRIMARY KEY (version, step))"
    ]
    if target.is_mysql:
        statements = create_table(
            target, "queue_migrations", key=dict.fromkeys(("version", "step"), Kind.NAME)
        )
    if target.is_postgres:
        # Roles that were granted the released tables alone must be able to see what has run.
        statements.append(f"GRANT SELECT ON {table} TO PUBLIC")
    return Step(VERSION, "create queue_migrations", statements)


def _create_timings_table(target: Target) -> Step:
    buckets = {f"{kind}_{n}": Kind.INTEGER for kind in ("run", "wait") for n in range(18)}
    columns = {"failed": Kind.INTEGER, "run_seconds": Kind.NUMBER, "wait_seconds": Kind.NUMBER}
    key = {"minute": Kind.INTEGER, "model": Kind.NAME}
    statements = create_table(target, "queue_timings", key=key, columns=columns | buckets)
    return Step(VERSION, "create queue_timings", statements)


def _create_imports_table(target: Target) -> Step:
    key = {"old_id": Kind.INTEGER, "source": Kind.NAME}
    statements = create_table(target, "queue_imports", key=key, columns={"task_id": Kind.INTEGER})
    return Step(VERSION, "create queue_imports", statements)


def _create_checkpoint_tables(target: Target) -> Step:
    length = "char_length" if target.is_mysql else "length"
    name_check = f"name IS NOT NULL AND {length}(name) BETWEEN 1 AND 255"
    if not (target.is_postgres or target.is_mysql):
        name_check += " AND typeof(name) = 'text'"
    statements = [
        *create_table(
            target,
            "queue_signals",
            key={"id": Kind.ID},
            columns={
                "name": Kind.NAME,
                "value": Kind.TEXT,
                "created": Kind.CREATED,
                "delivered": Kind.INSTANT,
            },
            checks=[name_check],
            unique=["name"],
        ),
        *create_index(
            target, "queue_signals", "queue_signals_new", ["delivered", "id"], "delivered IS NULL"
        ),
        *create_table(
            target,
            "queue_checkpoints",
            key={
                "task_id": Kind.INTEGER,
                "step": Kind.NAME,
                "name": Kind.NAME,
                "occurrence": Kind.INTEGER,
            },
            columns={
                "number": Kind.INTEGER,
                "kind": Kind.TEXT,
                "value": Kind.TEXT,
                "awaits": Kind.NAME,
                **dict.fromkeys(("started", "until", "finished"), Kind.INSTANT),
            },
        ),
        *create_index(
            target,
            "queue_checkpoints",
            "queue_checkpoints_waits",
            ["awaits", "task_id"],
            "awaits IS NOT NULL",
        ),
    ]
    return Step(VERSION, "create queue_signals and queue_checkpoints", statements)


def _create_stored_schedules_table(target: Target) -> Step:
    table = "queue_stored_schedules"
    columns = {
        **dict.fromkeys(("cron", "timezone", "model", "payload", "run_category"), Kind.TEXT),
        **dict.fromkeys(("next_at", "last_tick"), Kind.INSTANT),
        **dict.fromkeys(("task_id", "skipped"), Kind.INTEGER),
    }
    checks = [f"{name} IS NOT NULL" for name in columns if name not in ("last_tick", "task_id")]
    statements = [
        *create_table(target, table, key={"name": Kind.NAME}, columns=columns, checks=checks),
        *create_index(target, table, f"{table}_due", ["next_at"]),
    ]
    return Step(VERSION, f"create {table}", statements)


def _create_edits_table(target: Target) -> Step:
    columns = {"task_id": Kind.INTEGER, "edited": Kind.INSTANT, "payload": Kind.TEXT}
    statements = [
        *create_table(target, "queue_edits", key={"id": Kind.ID}, columns=columns),
        *create_index(target, "queue_edits", "queue_edits_task", ["task_id", "id"]),
    ]
    return Step(VERSION, "create queue_edits", statements)


def _create_hints_table(target: Target) -> Step:
    columns = {"categories": Kind.TEXT, "created": Kind.CREATED}
    statements = create_table(target, "queue_hints", key={"id": Kind.ID}, columns=columns)
    return Step(VERSION, "create queue_hints", statements)
