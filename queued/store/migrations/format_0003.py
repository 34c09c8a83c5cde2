"""Defines migration 0003, which is not released yet.

It creates each table and column that `tables.py` marks with its version. Add any other change, such
as an index or a move of data, to `steps`.

The same steps finish new tables and upgrade those of 0.1.0 and 0.2.0. A step may change any private
column or table, but it must not rewrite the rows of finished tasks, or break a plain INSERT.

- On PostgreSQL and SQLite a step is one transaction. On MySQL each change of a table commits, so
  the step must be repeatable from any point. The helpers in `changes` see to that.
- On PostgreSQL, alter a table instead of replacing it, because that keeps its grants.
- A step is plain SQL, so that `queue db upgrade --sql` can print it.
"""

from collections.abc import Iterator

from queued.store import tables
from queued.store.migrations import format_0001, format_0002, keys_per_model, writers
from queued.store.migrations.changes import (
    add_column,
    column_definition,
    copy_grants,
    create_index,
    create_table,
    drop_table,
    extend_key,
    unless_column_exists,
    version_of,
)
from queued.store.migrations.steps import Step, Target

VERSION = "0003"
# It names the first step, and the constraint that an older processor violates.
LEASE_GUARD = "queue_older_processors_must_stop"


def steps(target: Target) -> list[Step]:
    """Return the steps in the order in which they run. `queue_version` is set after the last."""
    return [
        _shut_out_older_processors(target),
        *_add_tables_and_columns(target),
        *keys_per_model.steps(target, VERSION),
        _move_closures(target),
        _hold_for_retries(target),
        *_merge_schedules(target),
        _store_waits(target),
        *_prepare_blocks(target),
        _empty_settings(target),
        *writers.steps(target, VERSION),
        *_index_categories(target),
        _index_imports(target),
    ]


def _shut_out_older_processors(target: Target) -> Step:
    """Return the step that fails while an older processor has a lease, and then denies it one.

    An older processor stores no `version`, so the constraint keeps it from registering or renewing.
    One whose lease has run out keeps its row, so that its tasks are taken over by its own rules.
    """
    processors, turns = target.qualified("queue_processors"), target.qualified("queue_turns")
    version = column_definition(target, tables.processors.c.version)
    alter = f"ALTER TABLE {processors} ADD COLUMN {version}"
    if target.is_postgres or target.is_mysql:
        alter += f", ADD CONSTRAINT {LEASE_GUARD} CHECK (version IS NOT NULL OR expires <= renewed)"
        guard = unless_column_exists(target, "queue_processors", "version", alter)
    else:
        # A processor's own connections to SQLite ignore CHECK constraints.
        triggers = (
            f"CREATE TRIGGER queue_lease_{event.lower()} BEFORE {event} ON {processors}"
            " WHEN NEW.version IS NULL AND NEW.expires > NEW.renewed"
            f" BEGIN SELECT RAISE(ABORT, '{LEASE_GUARD}'); END"
            for event in ("INSERT", "UPDATE")
        )
        guard = [alter, *triggers, f"UPDATE {processors} SET expires = expires"]
    statements = [
        f"UPDATE {processors} SET expires = renewed WHERE expires <= {target.now}",
        *guard,
        # This fences off its dispatch cycles, as a takeover does.
        f"DELETE FROM {turns} WHERE holder IN (SELECT id FROM {processors} WHERE version IS NULL)",
    ]
    return Step(VERSION, LEASE_GUARD, statements)


def _add_tables_and_columns(target: Target) -> Iterator[Step]:
    """Yield a step for each new table and column, unless it comes with a constraint or a key."""
    with_own_steps = {tables.processors.c.version, *tables.keys.c, *tables.schedules.c}
    for name, table in tables.metadata.tables.items():
        if table.info["version"] == VERSION:
            # Only the roles that use every table have grants on the lanes.
            grants = copy_grants(target, tables.lanes, table)
            yield Step(VERSION, f"create {name}", [create_table(target, table), *grants])
            continue
        for column in table.c:
            if version_of(column) == VERSION and column not in with_own_steps:
                yield Step(VERSION, f"add {name}.{column.name}", [add_column(target, column)])


def _hold_for_retries(target: Target) -> Step:
    """Return the step that gives `on_error = "wait"` effect for the retries that are to come.

    The mark counts only in a category whose rules agree, so the step need not know them.
    """
    statement = (
        f"UPDATE {target.qualified('queue')} SET holds = true WHERE run_at IS NOT NULL"
        " AND status = 'Error' AND replace(run_category, ':', '') <> run_category"
    )
    return Step(VERSION, "hold categories for their retries", [statement])


def _store_waits(target: Target) -> Step:
    """Return the step that gives waiting tasks the columns that say why and where they must run."""
    queue, checkpoints = target.qualified("queue"), target.qualified("queue_checkpoints")
    waits = f"FROM {checkpoints} AS c WHERE c.task_id = queue.id AND c.finished IS NULL"
    first = f"{waits} ORDER BY c.until IS NULL, c.until, c.name LIMIT 1"
    crashes = f"""SELECT 1 FROM {target.qualified("queue_trials")} AS t WHERE t.task_id = queue.id
    AND t.trial > coalesce(queue.trials_before, 0) AND t.error_type = 'Interrupted'
    AND substr(t.error, 1, 18) = 'its shared worker '"""
    statements = [
        f"UPDATE {queue} SET wait_reason = 'debounced' WHERE run_at IS NOT NULL AND claim < 0",
        f"UPDATE {queue} SET wait_reason = (SELECT c.kind {first}),"
        f" wait_name = (SELECT c.name {first})"
        f" WHERE run_at IS NOT NULL AND status = 'Pending' AND EXISTS (SELECT 1 {waits})",
        f"UPDATE {queue} SET run_alone = true"
        f" WHERE finished IS NULL AND number_of_trials > 0 AND EXISTS ({crashes})",
    ]
    return Step(VERSION, "store the reasons to wait", statements)


def _prepare_blocks(target: Target) -> list[Step]:
    """Return the steps after which processors find every blocked category, and store its block."""
    blocks, limits = tables.blocks, tables.limits
    line = ["allowance", "precedence", "blocked_at"]
    indexes = [
        create_index(target, blocks, "queue_blocks_due", ["until"], "until IS NOT NULL"),
        create_index(target, blocks, "queue_blocks_lines", line, "allowance IS NOT NULL"),
        create_index(target, limits, "queue_limits_opening", ["opens_at"], "opens_at IS NOT NULL"),
        create_index(
            target,
            tables.limit_values,
            "queue_limit_changes",
            ["review_at"],
            "review_at IS NOT NULL",
        ),
    ]
    statements = [
        f"UPDATE {target.qualified('queue')} SET parked = false WHERE parked = true",
        drop_table(target, format_0002.HINTS.name),
    ]
    steps = [Step(VERSION, f"index the blocks, {n}", [each]) for n, each in enumerate(indexes, 1)]
    return [*steps, Step(VERSION, "unpark all tasks", statements)]


def _index_imports(target: Target) -> Step:
    index = create_index(target, tables.imports, "queue_imports_tasks", ["task_id"])
    return Step(VERSION, "index the imported rows by task", [index])


def _index_categories(target: Target) -> list[Step]:
    """Return the steps that let one category's tasks and audit entries be found."""
    columns = ["run_category", "id"]
    tasks = create_index(target, tables.queue, "queue_by_category", columns, "depth >= 0")
    entries = create_index(target, tables.audit, "queue_audit_categories", ["category", "id"])
    return [
        Step(VERSION, "index the tasks by category", [tasks]),
        Step(VERSION, "index the audit trail by category", [entries]),
    ]


def _empty_settings(target: Target) -> Step:
    """Return the step that moves the orphans to their table, and deletes what is outdated.

    The other records were about older processors, or have been copied by earlier steps.
    """
    settings = target.qualified("queue_settings")
    values = target.json_number("value", 0), *(target.json_text("value", n) for n in (1, 2))
    statements = [
        f"INSERT INTO {target.qualified('queue_orphans')} (holder, why, rules)"
        f" SELECT {', '.join(values)} FROM {settings} WHERE substr(name, 1, 8) = 'orphans:'",
        f"DELETE FROM {settings} WHERE name NOT IN ('rules', 'finished')"
        " AND substr(name, 1, 5) <> 'lock:'",
    ]
    return Step(VERSION, "empty queue_settings", statements)


def _move_closures(target: Target) -> Step:
    """Return the step that moves each closure of a limit, `[until, 0]`, out of its `starts`."""
    until, count = (target.json_number("starts", 0, index) for index in (0, 1))
    rest = "(starts::jsonb - 0)::text" if target.is_postgres else "json_remove(starts, '$[0]')"
    statement = (
        f"UPDATE {target.qualified('queue_limits')}"
        f" SET closed_until = {until}, starts = {rest} WHERE {count} = 0"
    )
    return Step(VERSION, "move the closures of limits", [statement])


def _merge_schedules(target: Target) -> list[Step]:
    """Return the steps that move the ticks of the file's schedules into the table of stored ones.

    A processor copies each entry's task in before it fires it.
    """
    table, old = tables.schedules, format_0001.FILE_SCHEDULES.name
    # The spec up to its last space, and the time of the last tick. A history is [that, skipped].
    line = "rtrim(spec, replace(spec, ' ', ''))"
    seconds, skipped = (target.json_number("history.value", index) for index in (0, 1))
    last_tick = f"strftime('%Y-%m-%d %H:%M:%f', {seconds}, 'unixepoch')"
    if target.is_postgres:
        last_tick = f"to_timestamp({seconds})"
    elif target.is_mysql:
        line = "left(spec, length(spec) - length(substring_index(spec, ' ', -1)))"
        last_tick = f"TIMESTAMP '1970-01-01 00:00:00' + INTERVAL round({seconds} * 1e6) MICROSECOND"
    copy = f"""INSERT INTO {target.qualified(table.name)} (
    name, in_file, cron, timezone, model, payload, run_category,
    next_at, task_id, last_tick, skipped, categories
) SELECT
    entry.name, true, rtrim({line}), substr(spec, length({line}) + 1), '', '', '',
    next_at, task_id, {last_tick}, coalesce({skipped}, 0), '[]'
FROM {target.qualified(old)} AS entry LEFT JOIN {target.qualified("queue_settings")} AS history
ON substr(history.name, 1, 6) = 'ticks:' AND substr(history.name, 7) = entry.name"""
    keyed = extend_key(target, table, VERSION)
    if not (target.is_postgres or target.is_mysql):
        keyed.append(create_index(target, table, f"{table.name}_due", ["next_at"]))
    return [
        Step(VERSION, f"add {table.name}.in_file", keyed),
        Step(VERSION, f"copy {old}", [copy]),
        Step(VERSION, f"drop {old}", [drop_table(target, old)]),
    ]
