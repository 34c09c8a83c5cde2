"""Defines every table and column, and the conditions of the partial indexes.

The migrations create them from these definitions, and add the indexes, constraints and triggers.
`since` names the migration that brought a table or a column. What is released keeps its type and
its order.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, MetaData, bindparam, func, literal_column

from queued.domain.execution import CHILDREN_HOOK, CLEANUP
from queued.reports.timings import BUCKETS
from queued.store.columns import (
    BIGINT,
    BOOLEAN,
    CREATED,
    DOCUMENT,
    FLAG,
    ID,
    INSTANT,
    INTEGER,
    KEY_CHARACTERS,
    LONG_NAME,
    NAME,
    NUMBER,
    TEXT,
    VERSION,
    WRITER,
    define,
    name,
    string,
)
from queued.store.expressions import Instant, sql_literal

VERSION_TABLE = "queue_version"
CURRENT_VERSION = "0003"
# Only where the database has no notifications.
WAKEUPS_TABLE = "queue_wakeups"

metadata = MetaData()
_table = partial(define, metadata)

queue = _table(
    "queue",
    since="0001",
    primary_key="id",
    id=ID,
    model=string(256).required(),
    status=string(16).required("'Pending'"),
    run_category=NAME.required("'default'"),
    payload=DOCUMENT,
    meta_data=DOCUMENT,
    number_of_trials=INTEGER.required("0"),
    priority=INTEGER.required("0"),
    run_at=INSTANT,
    max_executions=INTEGER,
    timeout=NUMBER,
    deadline=INSTANT,
    unique_key=string(256),
    parent_id=BIGINT,
    executed=FLAG,
    child_failed=FLAG,
    break_on_child_fail=FLAG,
    processor_id=TEXT,
    created=CREATED,
    first_processed=INSTANT,
    last_processed=INSTANT,
    finished=INSTANT,
    result=DOCUMENT,
    error_type=TEXT,
    error=TEXT,
    # The rest is private.
    root_id=BIGINT,
    place=BIGINT,  # the topmost ancestor in an unbroken chain of the same category
    depth=INTEGER.required("0"),
    step=string(32),  # waiting for children, or the hook that is due or running
    holder=BIGINT,  # the processor that has claimed it
    claim=BIGINT,  # that processor's dispatch cycle, which tells one start from the next
    stopping=FLAG,  # cancelled while it runs
    holds=FLAG,  # blocks its category
    parked=FLAG,  # out of the ready index, because its category is blocked
    has_completed=FLAG,
    has_cleanup=FLAG,
    replayed=FLAG,  # was final once, so it has given up its unique_key
    cleanup_starts=INTEGER,
    trials_before=INTEGER,  # trials that no longer count, after a replay
    unique_for=NUMBER,
    due=INSTANT,  # when it last became due, if later than `created`, or when its delay began
    progress_done=NUMBER,
    progress_total=NUMBER,
    replaced_by=BIGINT.since("0003"),  # the debounced task that has taken its unique_key over
    revision=BIGINT.since("0003"),  # changes with the payload of a ready task
    wait_reason=TEXT.since("0003"),  # why it has a `run_at`: see domain/waiting.py
    wait_name=TEXT.since("0003"),  # that of the sleep or the signal, or CLOSED_LIMIT
    run_alone=BOOLEAN.since("0003"),  # its shared worker ended, so it needs an ordinary one
    role=TEXT.since("0003"),  # what it is to its parent: see domain/checkpoints.py
    is_workflow=BOOLEAN.since("0003"),  # it has calls or undos, or a descendant has run an undo
    chunk_limit=INTEGER.since("0003"),  # see domain/chunks.py
    typed_result=TEXT.since("0003"),  # see payloads/typed_values.py
    writer=WRITER.since("0003"),
)
trials = _table(
    "queue_trials",
    since="0001",
    primary_key="id",
    id=ID,
    task_id=BIGINT.required(),
    trial=INTEGER.required(),
    step=TEXT.required(),
    processor_id=TEXT,
    started=INSTANT,
    ended=INSTANT.required(),
    error_type=TEXT.required(),
    error=TEXT.required(),
)
checkpoints = _table(
    "queue_checkpoints",
    since="0002",
    primary_key="task_id, step, name, occurrence",
    task_id=BIGINT,
    step=name(KEY_CHARACTERS // 2),
    name=name(KEY_CHARACTERS // 2),
    occurrence=BIGINT,  # for this and what follows, see domain/checkpoints.py
    number=BIGINT,
    kind=TEXT,
    value=TEXT,
    awaits=NAME,  # the signal's name, until the wait is over or the signal is delivered
    started=INSTANT,
    until=INSTANT,
    finished=INSTANT,
    ended=BIGINT.since("0003"),
    typed=TEXT.since("0003"),
    error=TEXT.since("0003"),
    # The children of a call, or the child of an undo once it has been added.
    child_id=BIGINT.since("0003"),
    last_child_id=BIGINT.since("0003"),
)
signals = _table(
    "queue_signals",
    since="0002",
    primary_key="id",
    id=ID,
    name=NAME,
    value=TEXT,
    created=CREATED,
    delivered=INSTANT,
    writer=WRITER.since("0003"),
)
logs = _table(
    "queue_logs",
    since="0003",
    primary_key="task_id, number",
    task_id=BIGINT,
    number=BIGINT,  # for this and what follows, see tasks/logs.py
    start=BIGINT.required(),
    trial=INTEGER.required(),
    entries=TEXT.required(),
)
audit = _table(
    "queue_audit",
    since="0003",
    primary_key="id",
    id=ID,
    token=TEXT.required(),  # tells an entry from one that got its id after a rollback
    created=CREATED,
    actor=TEXT.required(),
    action=TEXT.required(),
    subject=TEXT.required(),
    reason=TEXT,
    category=LONG_NAME,  # the name or prefix that it is about
    tasks=BIGINT.required("0"),
)
audit_tasks = _table(
    "queue_audit_tasks",
    since="0003",
    primary_key="task_id, entry_id",
    task_id=BIGINT,
    entry_id=BIGINT,
)
# The payload that a task had before each edit.
edits = _table(
    "queue_edits",
    since="0002",
    primary_key="id",
    id=ID,
    task_id=BIGINT,
    edited=INSTANT,
    payload=DOCUMENT,
)
# Of the rows for one key and model, that with the highest `task_id` names the holder.
keys = _table(
    "queue_keys",
    since="0001",
    primary_key="unique_key, model, slot",
    unique_key=NAME,
    # Empty for all models, if the task was gone when migration 0003 ran.
    model=NAME.required("''").since("0003"),
    # 0 in the row that unique adds compete for, and otherwise the task's id.
    slot=BIGINT.required("0").since("0003"),
    task_id=BIGINT.required(),
    held_until=INSTANT,
    pending_id=BIGINT.since("0003"),  # a debounced task's id, until it has taken the key over
    debounce_max=NUMBER.since("0003"),
    writer=WRITER.since("0003"),
)
processors = _table(
    "queue_processors",
    since="0001",
    primary_key="id",
    id=ID,
    token=TEXT.required(),
    name=TEXT.required(),
    host=TEXT.required(),
    categories=TEXT.required(),
    rules=TEXT.required(),
    pid=INTEGER.required(),
    workers=INTEGER.required(),  # 0 for a Processor in an application's own process
    started=INSTANT.required(),
    renewed=INSTANT.required(),
    expires=INSTANT.required(),
    # Of the tables that it was written for. Without one, it can have no lease.
    version=VERSION.since("0003"),
    slots=INTEGER.since("0003"),  # how many shared tasks it may run at once
    slots_in_use=INTEGER.since("0003"),
    problems=TEXT.since("0003"),  # a JSON list
    # The latest request to reload that it has seen, and what has come of it.
    reload_number=BIGINT.since("0003"),
    reload_state=TEXT.since("0003"),
    reload_refusal=TEXT.since("0003"),
)
# The latest request to each processor. A client's open transaction must not lock a lease.
reloads = _table(
    "queue_reloads", since="0003", primary_key="holder", holder=BIGINT, number=BIGINT.required()
)
# The removed processors that still hold tasks, which the database has refused to interrupt.
orphans = _table(
    "queue_orphans",
    since="0003",
    primary_key="holder",
    holder=BIGINT,
    why=TEXT.required(),
    rules=TEXT.required(),
)
# The jobs that one processor at a time does.
locks = _table(
    "queue_locks",
    since="0003",
    primary_key="name",
    name=string(KEY_CHARACTERS),
    token=TEXT.required(),
    taken_at=NUMBER.required(),
)
# Each processor's last dispatch cycle. A long cycle must not lock the row that holds the lease.
turns = _table(
    "queue_turns", since="0001", primary_key="holder", holder=BIGINT, number=BIGINT.required()
)
lanes = _table(
    "queue_lanes",
    since="0001",
    primary_key="run_category, seat",
    run_category=NAME,
    seat=INTEGER,
    holder=BIGINT.required(),
    running_limit=NAME.since("0002"),  # the limits of which it has a permit
)
pauses = _table(
    "queue_pauses",
    since="0001",
    primary_key="pattern",
    pattern=LONG_NAME,
    prefix=BOOLEAN.required(),
)
# One row for each allowance. Its times are in seconds since 1970.
limits = _table(
    "queue_limits",
    since="0001",
    primary_key="name",
    name=string(KEY_CHARACTERS),
    starts=TEXT.required(),
    idle_at=NUMBER.since("0002"),
    closed_until=NUMBER.since("0003"),
    written_at=NUMBER.since("0003"),
    # While categories wait in its line: when to look at that again, and their block.
    opens_at=NUMBER.since("0003"),
    reason=TEXT.since("0003"),
    message=TEXT.since("0003"),
    next_start=NUMBER.since("0003"),
)
# What was set at run time for a limit or an allowance: see `LimitValues`.
limit_values = _table(
    "queue_limit_values",
    since="0003",
    primary_key="name",
    name=LONG_NAME,
    rate=TEXT,
    running=INTEGER,
    counts_running=BOOLEAN,
    review_at=NUMBER,  # when to look again at the categories that the former values have blocked
)
# One row for each blocked category: see `Block`. Its times are in seconds since 1970.
blocks = _table(
    "queue_blocks",
    since="0003",
    primary_key="run_category",
    run_category=NAME,
    reason=TEXT.required(),
    message=TEXT.required(),
    task_id=BIGINT.required(),
    until=NUMBER,
    allowance=string(KEY_CHARACTERS),
    blocked_at=NUMBER.required(),
    precedence=INTEGER.required(),  # its rank, negated, so that a line is one range of an index
    rules=BIGINT,  # the fingerprint of the rules that blocked it
)
unknown_services = _table(
    "queue_unknown_services",
    since="0003",
    primary_key="model",
    model=NAME,
    met_at=NUMBER.required(),
)
schedules = _table(
    "queue_stored_schedules",
    since="0002",
    primary_key="name, in_file",
    name=LONG_NAME,
    in_file=FLAG.since("0003"),  # a processor has copied it from its configuration file
    cron=TEXT,  # empty while an entry is not in that file
    timezone=TEXT,
    model=TEXT,
    payload=TEXT,
    run_category=TEXT,
    next_at=INSTANT,
    last_tick=INSTANT,
    task_id=BIGINT,
    skipped=BIGINT,  # ticks, since that task was added
    categories=TEXT.since("0003"),  # those of the last processor to copy it in
    last_success=INSTANT.since("0003"),  # when a task before that one, or a deleted one, succeeded
)
settings = _table(
    "queue_settings",
    since="0001",
    primary_key="name",
    name=string(KEY_CHARACTERS),
    value=TEXT.required(),
)
migrations = _table(
    "queue_migrations",
    since="0002",
    primary_key="version, step",
    version=string(KEY_CHARACTERS // 2),
    step=string(KEY_CHARACTERS // 2),
)
# The rows of other queues' tables that `queue db import` has copied.
imports = _table(
    "queue_imports",
    since="0002",
    primary_key="old_id, source",
    old_id=BIGINT,
    source=LONG_NAME,
    task_id=BIGINT,
)
outbox = _table(
    "queue_outbox",
    since="0001",
    primary_key="id",
    id=ID,
    message_id=TEXT.required(),
    routing_key=TEXT.required(),
    body=TEXT.required(),
    headers=TEXT.since("0002"),
)
activity = _table(
    "queue_activity",
    since="0001",
    primary_key="minute, label",
    minute=BIGINT,
    label=string(KEY_CHARACTERS),
    **dict.fromkeys(("completed", "failed", "waits"), BIGINT.required()),
    **dict.fromkeys(("duration", "waited"), NUMBER.required()),
    final_errors=BIGINT.required("0").since("0003"),
)
# One column for each bucket of the two histograms.
TIMING_FIGURES = {
    "failed": BIGINT,
    "run_seconds": NUMBER,
    "wait_seconds": NUMBER,
    **{f"{kind}_{n}": BIGINT for kind in ("run", "wait") for n in range(BUCKETS)},
}
timings = _table(
    "queue_timings",
    since="0002",
    primary_key="minute, model",
    minute=BIGINT,
    model=LONG_NAME,
    **TIMING_FIGURES,
)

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
HAS_FAILED = (q.status == sql_literal("Cancelled")) | (
    (q.status == sql_literal("Error")) & q.run_at.is_(None)
)
HOLDING = (
    flag(q.holds) & (q.status != sql_literal("Complete")) & (q.status != sql_literal("Cancelled"))
)
# It is always true. Only a query that states it gets the index of all tasks by category, which the
# planner must never choose for a cycle's.
IS_LISTED = q.depth >= literal_column("0")
IS_STORED = schedules.c.in_file == literal_column("false")


def include_name(name: str | None, type_: str, parent_names: Mapping[Any, Any]) -> bool:
    """Keep an application's Alembic autogenerate away from queued's tables.

    In `env.py`: `context.configure(..., include_name=queued.include_name)`.
    """
    return type_ != "table" or name not in (*metadata.tables, VERSION_TABLE, WAKEUPS_TABLE)
