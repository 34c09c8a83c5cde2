"""Defines the steps of migration 0003 that give `store/horizons.py` its effect on PostgreSQL."""

from queued.store import tables
from queued.store.migrations import format_0001
from queued.store.migrations.steps import Step, Target

_WRITER = "pg_current_xact_id()::text::bigint"
_INDEXES = {
    **{name: format_0001.INDEXES[name] for name in ("ready", "timers", "deadlines")},
    "signals_new": ("queue_signals", "(delivered, id) WHERE delivered IS NULL"),
    "keys_pending": ("queue_keys", "(pending_id) WHERE pending_id IS NOT NULL"),
}


def steps(target: Target, version: str) -> list[Step]:
    """Return the steps that keep `writer` true, and add it to the end of some indexes."""
    if not target.is_postgres:
        return []
    defaults = [
        f"ALTER TABLE {target.qualified(table.name)} ALTER COLUMN writer SET DEFAULT {_WRITER}"
        for table in (tables.queue, tables.signals, tables.keys)
    ]
    indexes = [
        Step(version, f"add writer to queue_{name}", _extend_index(target, name, *index))
        for name, index in _INDEXES.items()
    ]
    return [Step(version, "record the writers", [*defaults, *_trigger(target)]), *indexes]


def _extend_index(target: Target, name: str, table: str, definition: str) -> list[str]:
    extended = definition.replace(") WHERE ", ", writer) WHERE ", 1)
    return [
        f"DROP INDEX {target.qualified(f'queue_{name}')}",
        f"CREATE INDEX queue_{name} ON {target.qualified(table)} {extended}",
    ]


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
