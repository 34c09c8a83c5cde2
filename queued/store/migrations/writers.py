"""Defines the steps of migration 0003 that give `store/horizons.py` its effect on PostgreSQL."""

from queued.store import tables
from queued.store.migrations import format_0001
from queued.store.migrations.changes import create_index
from queued.store.migrations.steps import Step, Target

_WRITER = "pg_current_xact_id()::text::bigint"
# By name: the table, the columns that follow `writer`, and the rows that it holds.
_INDEXES = {
    "ready": (tables.queue, [], format_0001.INDEXES["ready"][1].partition(" WHERE ")[2]),
    "timers": (tables.queue, ["run_at"], "run_at IS NOT NULL"),
    "deadlines": (
        tables.queue,
        ["deadline"],
        format_0001.INDEXES["deadlines"][1].partition(" WHERE ")[2],
    ),
    "signals": (tables.signals, ["id"], "delivered IS NULL"),
    "keys": (tables.keys, ["pending_id"], "pending_id IS NOT NULL"),
}


def steps(target: Target, version: str) -> list[Step]:
    """Return the steps that keep `writer` true, and index the rows that come and go by it."""
    if not target.is_postgres:
        return []
    defaults = [
        f"ALTER TABLE {target.qualified(table.name)} ALTER COLUMN writer SET DEFAULT {_WRITER}"
        for table in (tables.queue, tables.signals, tables.keys)
    ]
    return [
        Step(version, "record the writers", [*defaults, *_trigger(target)]),
        Step(version, "add writer to queue_ready", _extend_ready_index(target)),
        *(Step(version, f"index {name} by writer", [_index(target, name)]) for name in _INDEXES),
    ]


def _extend_ready_index(target: Target) -> list[str]:
    table, definition = format_0001.INDEXES["ready"]
    extended = definition.replace(") WHERE ", ", writer) WHERE ", 1)
    return [
        f"DROP INDEX {target.qualified('queue_ready')}",
        f"CREATE INDEX queue_ready ON {target.qualified(table)} {extended}",
    ]


def _index(target: Target, name: str) -> str:
    table, columns, condition = _INDEXES[name]
    # This is always true, but keeps the index from any query that does not compare `writer`.
    condition += " AND writer IS NOT NULL"
    return create_index(target, table, f"queue_{name}_by_writer", ["writer", *columns], condition)


def _trigger(target: Target) -> list[str]:
    """Return the statements that correct `writer` after other programs' SQL. Ours sets it."""
    tasks, function = target.qualified("queue"), target.qualified("queue_set_writer")
    may_run = "(NEW.status NOT IN ('Complete', 'Cancelled') OR NEW.step IS NOT NULL)"
    # It runs with its owner's rights, so no caller's table may stand in for ours.
    home = f"(SELECT relnamespace::regnamespace FROM pg_class WHERE oid = '{tasks}'::regclass)"
    path = "'pg_catalog'" if target.schema else home
    return [
        f"SELECT set_config('search_path', {path} || ', pg_temp', true)",
        f"""CREATE FUNCTION {function}() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    UPDATE {tasks} SET writer = {_WRITER} WHERE id = NEW.id;
    RETURN NULL;
END $$""",
        f"REVOKE ALL ON FUNCTION {function}() FROM PUBLIC",
        f"CREATE TRIGGER queue_set_writer AFTER INSERT OR UPDATE ON {tasks} FOR EACH ROW"
        f" WHEN ({may_run} AND NEW.writer <> {_WRITER}) EXECUTE FUNCTION {function}()",
        # Also where replication or a restore writes the rows.
        f"ALTER TABLE {tasks} ENABLE ALWAYS TRIGGER queue_set_writer",
    ]
