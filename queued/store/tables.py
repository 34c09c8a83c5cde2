"""Declares the tables' columns, and the conditions of their partial indexes.

Constraints, indexes and triggers are defined in `migrations/`.
"""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Double,
    Integer,
    MetaData,
    Table,
    Text,
    bindparam,
    func,
    literal_column,
)

from queued.domain.execution import CHILDREN_HOOK, CLEANUP
from queued.reports.histogram import BUCKETS
from queued.store.expressions import Document, Instant, sql_literal

VERSION_TABLE = "queue_version"
CURRENT_VERSION = "0003"
# Only where the database has no notifications.
WAKEUPS_TABLE = "queue_wakeups"

metadata = MetaData()


def _table(table_name: str, /, **columns: Any) -> Table:
    return Table(table_name, metadata, *(Column(name, kind) for name, kind in columns.items()))


queue = _table(
    "queue",
    id=BigInteger,
    model=Text,
    status=Text,
    run_category=Text,
    payload=Document,
    meta_data=Document,
    number_of_trials=Integer,
    priority=Integer,
    run_at=Instant,
    max_executions=Integer,
    timeout=Double,
    deadline=Instant,
    unique_key=Text,
    parent_id=BigInteger,
    executed=Boolean,
    child_failed=Boolean,
    break_on_child_fail=Boolean,
    processor_id=Text,
    created=Instant,
    first_processed=Instant,
    last_processed=Instant,
    finished=Instant,
    result=Document,
    error_type=Text,
    error=Text,
    # The rest is private.
    root_id=BigInteger,
    place=BigInteger,  # the topmost ancestor in an unbroken chain of the same category
    depth=Integer,
    step=Text,  # waiting for children, or the hook that is due or running
    holder=BigInteger,  # the processor that has claimed it
    claim=BigInteger,  # that processor's dispatch cycle, which tells one start from the next
    # Until its next start, a negative `claim` is the revision of a debounced or edited task.
    stopping=Boolean,  # cancelled while it runs
    holds=Boolean,  # blocks its category
    parked=Boolean,  # out of the ready index, because its category is blocked
    has_completed=Boolean,
    has_cleanup=Boolean,
    cleanup_starts=Integer,
    trials_before=Integer,  # trials that no longer count, after a replay
    replayed=Boolean,  # was final once, so it has given up its unique_key
    replaced_by=BigInteger,  # the debounced task that has taken its unique_key over
    unique_for=Double,
    due=Instant,  # when it last became due, if later than `created`
    progress_done=Double,
    progress_total=Double,
)
trials = _table(
    "queue_trials",
    id=BigInteger,
    task_id=BigInteger,
    trial=Integer,
    step=Text,
    processor_id=Text,
    started=Instant,
    ended=Instant,
    error_type=Text,
    error=Text,
)
checkpoints = _table(
    "queue_checkpoints",
    task_id=BigInteger,
    step=Text,
    name=Text,
    occurrence=BigInteger,  # numbers the waits for one signal; 0 for a checkpoint or a sleep
    number=BigInteger,  # its place among the task's records
    kind=Text,
    value=Text,
    awaits=Text,  # the signal's name, until the wait is over or the signal is delivered
    started=Instant,
    until=Instant,
    finished=Instant,
)
signals = _table(
    "queue_signals", id=BigInteger, name=Text, value=Text, created=Instant, delivered=Instant
)
# The payload that a task had before each edit.
edits = _table("queue_edits", id=BigInteger, task_id=BigInteger, edited=Instant, payload=Document)
# Of the rows for one key and model, that with the highest `task_id` names the holder.
keys = _table(
    "queue_keys",
    unique_key=Text,
    model=Text,  # empty for all models, if the task was gone when migration 0003 ran
    slot=BigInteger,  # 0 in the row that unique adds compete for, and otherwise the task's id
    task_id=BigInteger,
    held_until=Instant,
    pending_id=BigInteger,  # a debounced task's id, until it has taken the key over
    debounce_max=Double,
)
processors = _table(
    "queue_processors",
    id=BigInteger,
    token=Text,
    name=Text,
    host=Text,
    pid=Integer,
    workers=Integer,  # 0 for a Processor in an application's own process
    categories=Text,
    rules=Text,
    started=Instant,
    renewed=Instant,
    expires=Instant,
    version=Text,  # of the tables that it was written for. Without one, it can have no lease
)
# Each processor's last dispatch cycle. A long cycle must not lock the row that holds the lease.
turns = _table("queue_turns", holder=BigInteger, number=BigInteger)
lanes = _table(
    "queue_lanes", run_category=Text, seat=Integer, holder=BigInteger, running_limit=Text
)
pauses = _table("queue_pauses", pattern=Text, prefix=Boolean)
# One row for each allowance. Its times are in seconds since 1970.
limits = _table("queue_limits", name=Text, starts=Text, closed_until=Double, idle_at=Double)
# `categories` is a JSON list.
hints = _table("queue_hints", id=BigInteger, categories=Text, created=Instant)
schedules = _table("queue_schedules", name=Text, spec=Text, next_at=Instant, task_id=BigInteger)
stored_schedules = _table(
    "queue_stored_schedules",
    name=Text,
    cron=Text,
    timezone=Text,
    model=Text,
    payload=Text,
    run_category=Text,
    next_at=Instant,
    last_tick=Instant,
    task_id=BigInteger,
    skipped=BigInteger,  # ticks, since that task was added
)
settings = _table("queue_settings", name=Text, value=Text)
migrations = _table("queue_migrations", version=Text, step=Text)
# The rows of other queues' tables that `queue db import` has copied.
imports = _table("queue_imports", old_id=BigInteger, source=Text, task_id=BigInteger)
outbox = _table(
    "queue_outbox", id=BigInteger, message_id=Text, routing_key=Text, body=Text, headers=Text
)
activity = _table(
    "queue_activity",
    minute=BigInteger,
    label=Text,
    completed=BigInteger,
    failed=BigInteger,
    duration=Double,
    waited=Double,
    waits=BigInteger,
)
# One column for each bucket of the two histograms.
TIMING_FIGURES = {
    "failed": BigInteger,
    "run_seconds": Double,
    "wait_seconds": Double,
    **{f"{kind}_{n}": BigInteger for kind in ("run", "wait") for n in range(BUCKETS)},
}
timings = _table("queue_timings", minute=BigInteger, model=Text, **TIMING_FIGURES)

# The columns of `queue`. Nearly every statement names several, so this is the one short alias.
q = queue.c
NOW = bindparam("now", type_=Instant)
PLACE = func.coalesce(q.place, q.id)
RUN_ORDER = (q.priority.desc(), PLACE, q.depth.desc(), q.id)


def flag(column: Any) -> ColumnElement[bool]:
    """Test a boolean column as an index's condition does. SQLite matches those by their text."""
    condition: ColumnElement[bool] = column == literal_column("true")
    return condition


STARTABLE = (
    q.holder.is_(None)
    & q.run_at.is_(None)
    & (
        (q.status == sql_literal("Pending"))
        | (q.step == sql_literal(CHILDREN_HOOK))
        | (q.step == sql_literal(CLEANUP))
    )
)
READY = STARTABLE & (q.parked == literal_column("false"))
UNFINISHED = (
    (q.status == sql_literal("Pending"))
    | (q.status == sql_literal("Processing"))
    | ((q.status == sql_literal("Error")) & q.run_at.is_not(None))
)
HOLDING = (
    flag(q.holds) & (q.status != sql_literal("Complete")) & (q.status != sql_literal("Cancelled"))
)


def include_name(name: str | None, type_: str, parent_names: Mapping[Any, Any]) -> bool:
    """Keep an application's Alembic autogenerate away from queued's tables.

    In `env.py`: `context.configure(..., include_name=queued.include_name)`.
    """
    return type_ != "table" or name not in (*metadata.tables, VERSION_TABLE, WAKEUPS_TABLE)
