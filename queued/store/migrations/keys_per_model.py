"""Defines the steps of migration 0003 that give each model its own unique keys.

A key may now have several rows in `queue_keys`, and the one with the highest `task_id` names its
holder. `tables.py` describes them.
"""

from queued.store import tables
from queued.store.migrations.changes import create_index, extend_key
from queued.store.migrations.steps import Step, Target

_SQLITE_FORMAT = "'%Y-%m-%d %H:%M:%f'"


def steps(target: Target, version: str) -> list[Step]:
    """Return the steps. Where a trigger takes keys, it changes together with the table."""
    changed = [*extend_key(target, tables.keys, version), *_assign_models(target)]
    if target.is_postgres:
        # Unique adds read this index but never write it, so SERIALIZABLE sees no conflict in that.
        others = create_index(target, tables.keys, "queue_keys_others", ["unique_key"], "slot <> 0")
        changed += [others, *_functions(target)]
    elif not target.is_mysql:
        dropped = ["DROP TRIGGER queue_discard_twin", "DROP TRIGGER queue_take_key"]
        changed = [*dropped, *changed, *_sqlite_triggers(target)]
    pending = ["pending_id"], "pending_id IS NOT NULL"
    index = create_index(target, tables.keys, "queue_keys_pending", *pending)
    return [
        Step(version, "give each model its own keys", changed),
        Step(version, "create queue_keys_pending", [index]),
    ]


def _assign_models(target: Target) -> list[str]:
    """Return the statements that give each key its task's model, or all models if that is gone."""
    keys, tasks = target.qualified("queue_keys"), target.qualified("queue")
    model = f"coalesce((SELECT t.model FROM {tasks} AS t WHERE t.id = task_id), '')"
    return [
        f"UPDATE {keys} SET model = {model} WHERE model = ''",
        f"UPDATE {keys} SET slot = task_id WHERE model = ''",
    ]


def _functions(target: Target) -> list[str]:
    """Return the statements that define the functions that take and lock keys on PostgreSQL."""
    keys, tasks = target.qualified("queue_keys"), target.qualified("queue")
    home = f"(SELECT relnamespace::regnamespace FROM pg_class WHERE oid = '{tasks}'::regclass)"

    def holds(row: str) -> str:
        return (
            f"({row}.held_until > clock_timestamp() OR EXISTS (SELECT FROM {tasks}"
            f" WHERE id = {row}.task_id AND finished IS NULL AND NOT replayed))"
        )

    first_slot = "unique_key = NEW.unique_key AND model = NEW.model AND slot = 0"
    # They run with their owner's rights, so no caller's table may stand in for ours.
    path = "'pg_catalog'" if target.schema else home
    return [
        f"SELECT set_config('search_path', {path} || ', pg_temp', true)",
        f"""CREATE OR REPLACE FUNCTION {target.qualified("queue_take_key")}() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    until timestamptz := clock_timestamp() + make_interval(secs => NEW.unique_for);
    other record;
    taken record;
BEGIN
    IF NEW.wait_reason = 'debounced' THEN RETURN NEW; END IF;
    SELECT * INTO other FROM {keys}
    WHERE unique_key = NEW.unique_key AND slot <> 0 AND model IN (NEW.model, '')
    ORDER BY task_id DESC LIMIT 1;
    IF FOUND THEN
        IF {holds("other")} THEN RETURN NULL; END IF;
    END IF;
    LOOP
        INSERT INTO {keys} (unique_key, model, task_id, held_until)
        VALUES (NEW.unique_key, NEW.model, NEW.id, until) ON CONFLICT DO NOTHING;
        IF FOUND THEN RETURN NEW; END IF;
        SELECT * INTO taken FROM {keys} WHERE {first_slot};
        IF taken.task_id > coalesce(other.task_id, 0) AND {holds("taken")} THEN RETURN NULL; END IF;
        UPDATE {keys} SET task_id = NEW.id, held_until = until
        WHERE {first_slot} AND task_id = taken.task_id;
        IF FOUND THEN RETURN NEW; END IF;
    END LOOP;
END $$""",
        # A producer has no right to write `queue_keys` itself.
        f"""CREATE OR REPLACE FUNCTION {target.qualified("queue_lock_keys")}(pairs json)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
    pair json;
BEGIN
    IF NOT has_any_column_privilege(caller, '{tasks}', 'INSERT') THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for table queue';
    END IF;
    FOR pair IN SELECT json_array_elements(pairs) LOOP
        INSERT INTO {keys} (unique_key, model, task_id) VALUES (pair ->> 0, pair ->> 1, 0)
        ON CONFLICT DO NOTHING;
        CONTINUE WHEN FOUND;
        PERFORM FROM {keys} AS k WHERE unique_key = pair ->> 0 AND model = pair ->> 1 AND slot = 0
        AND {holds("k")} IS NOT TRUE FOR UPDATE;
    END LOOP;
END $$""",
    ]


def _sqlite_triggers(target: Target) -> list[str]:
    takes_key = "WHEN NEW.unique_key IS NOT NULL AND NEW.wait_reason IS NULL"
    until = f"strftime({_SQLITE_FORMAT}, julianday('now') + NEW.unique_for / 86400)"
    return [
        f"""CREATE TRIGGER queue_discard_twin BEFORE INSERT ON queue {takes_key} BEGIN
    SELECT RAISE(IGNORE) FROM (
        SELECT task_id, held_until FROM queue_keys
        WHERE unique_key = NEW.unique_key AND model IN (NEW.model, '')
        ORDER BY task_id DESC LIMIT 1
    ) WHERE held_until > {target.now}
    OR EXISTS (SELECT 1 FROM queue WHERE id = task_id AND finished IS NULL AND NOT replayed);
END""",
        f"""CREATE TRIGGER queue_take_key AFTER INSERT ON queue {takes_key} BEGIN
    DELETE FROM queue_keys WHERE unique_key = NEW.unique_key AND model = NEW.model AND slot = 0;
    INSERT INTO queue_keys (unique_key, model, task_id, held_until)
    VALUES (NEW.unique_key, NEW.model, NEW.id, {until});
END""",
    ]
