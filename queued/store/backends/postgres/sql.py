"""Holds the SQL that only PostgreSQL understands."""

from functools import cache, lru_cache
from typing import Any

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Double,
    Insert,
    Integer,
    Text,
    Update,
    bindparam,
    case,
    cast,
    false,
    func,
    insert,
    literal,
    literal_column,
    null,
    select,
    text,
    true,
)
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql import JSON, JSONB
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from queued.payloads import letter_case
from queued.store import expressions
from queued.store.backends.base import ROWS_CHANGED, TransactionOptions
from queued.store.backends.portable import Columns
from queued.store.expressions import Instant, sql_literal, to_instant, unindexed
from queued.store.statements import ready_rows_of, stored_values
from queued.store.tables import READY, q, queue

expressions.define_functions(
    "postgresql",
    {
        expressions.to_instant: "to_timestamp({0})",
        expressions.to_epoch: "date_part('epoch', {0})",
        expressions.clock: "clock_timestamp()",
        expressions.statement_time: "statement_timestamp()",
        expressions.byte_length: "octet_length({0})",
        expressions.position: "strpos({0}, {1})",
        expressions.as_unicode: "{0}",
        expressions.equals_in_order: "{0} BETWEEN {1} AND {1}",
        expressions.in_numbers: (
            "{0} = ANY(ARRAY(SELECT json_array_elements_text({1}::json)::bigint))"
        ),
        expressions.in_texts: "{0} = ANY(ARRAY(SELECT json_array_elements_text({1}::json)))",
        expressions.list_elements: "json_array_elements_text({0}::json)",
        expressions.this_writer: "(SELECT pg_current_xact_id()::text::bigint)",
        expressions.oldest_writer: "pg_snapshot_xmin(pg_current_snapshot())::text::bigint",
        expressions.newest_writer: (
            "(SELECT greatest(pg_snapshot_xmax(pg_current_snapshot()), pg_current_xact_id())"
            "::text::bigint)"
        ),
        expressions.with_horizon: "{1}",
    },
)


@compiles(expressions.contains_in_any_case, "postgresql")
def _contains(call: Any, compiler: SQLCompiler, **options: Any) -> str:
    """Translate the letters beyond ASCII, since what `lower` does to them depends on the locale."""
    column, wanted = call.clauses
    folded: Any = func.lower(column.collate("C"))
    if usual := letter_case.usual_forms(wanted.value):
        lists = (literal("".join(each), Text) for each in (usual.keys(), usual.values()))
        folded = func.translate(folded, *lists)
    found = func.strpos(folded, literal(letter_case.fold(wanted.value), Text))
    return f"({compiler.process(found, **options)} > 0)"


# A queue's statistics are nearly always stale, and each of our writes has one good plan.
_PLAN_SETTINGS = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}

# Only those that the current role may end, since any other would fail the whole statement.
END_TRANSACTIONS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN pg_roles ON oid = usesysid"
    " WHERE application_name IN"
    " (SELECT 'queued ' || json_array_elements_text(CAST(:tokens AS json)))"
    " AND pid <> pg_backend_pid()"
    " AND (current_setting('is_superuser') = 'on' OR NOT rolsuper"
    " AND (pg_has_role(usesysid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE')))"
)
OLD_TRANSACTIONS = text(
    "SELECT pid, date_part('epoch', now() - xact_start) FROM pg_stat_activity"
    " WHERE datname = current_database() AND backend_type = 'client backend'"
    " AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL) AND pid <> pg_backend_pid()"
    " AND xact_start <= now() - make_interval(secs => :seconds) ORDER BY xact_start"
)
HAS_TABLE = text(
    "SELECT to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:name))) IS NOT NULL"
)
READS_SNAPSHOT = text(
    "SELECT current_setting('transaction_isolation') IN ('repeatable read', 'serializable')"
)
_CANNOT_PREPARE: Any = literal_column("current_setting('max_prepared_transactions') = '0'")
# Times come back as floats, which must keep their digits. The driver reads dates in one style only.
IS_EXACT = (
    "current_setting('extra_float_digits')::int > 0 AND current_setting('DateStyle') ^@ 'ISO'"
)
MAKE_EXACT = "SET extra_float_digits = 1; SET DateStyle = ISO"
LOCK_NAME = text("SELECT pg_advisory_xact_lock(hashtext(:name))")
# A server can miss the end of its client, and would then keep that client's locks for hours.
_SET_TIMEOUT = (
    "SELECT set_config(name, '{:.0f}', true)"
    " FROM (VALUES ('statement_timeout'), ('idle_in_transaction_session_timeout')) AS s (name)"
    " WHERE current_setting(name) = '0'"
)
_LONGEST_TIMEOUT_MS = 2**31 - 1


@lru_cache
def begin(options: TransactionOptions) -> list[str]:
    """Build the statements that begin a transaction."""
    level = f" ISOLATION LEVEL {options.isolation_level.upper()}" if options.isolation_level else ""
    return [f"BEGIN{level}", *settings(options)]


def settings(options: TransactionOptions) -> list[str]:
    """Build the statements that give an open transaction its settings."""
    lock_timeout = f"{options.lock_wait * 1000:.0f}"
    values = {} if options.shared else {**_PLAN_SETTINGS, "lock_timeout": lock_timeout}
    values["extra_float_digits"] = "1"  # A pooler does not keep what MAKE_EXACT has set.
    if options.max_idle:
        values["idle_in_transaction_session_timeout"] = f"{options.max_idle * 1000:.0f}"
    if options.token:
        values["application_name"] = f"queued {options.token}"
    if not options.durable:
        values["synchronous_commit"] = "off"
    # For the transaction only, because a pooler in transaction mode keeps no session settings.
    calls = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in values.items())
    statements = [f"SELECT {calls}"] if calls else []
    if options.timeout:
        statements.append(_SET_TIMEOUT.format(min(options.timeout * 1000, _LONGEST_TIMEOUT_MS)))
    return statements


def _notification(sender: Any, for_caller: bool) -> Any:
    call = func.pg_notify(bindparam("channel", type_=Text), sender)
    # A transaction that has notified cannot be prepared, and nothing tells whether one will be.
    return case((_CANNOT_PREPARE, cast(call, Text))) if for_caller else call


@cache
def notify(for_caller: bool) -> ClauseElement:
    return select(_notification(bindparam("sender", type_=Text), for_caller))


@cache
def returning_id(statement: Insert, *, notify: bool, for_caller: bool) -> ClauseElement:
    """Make an INSERT return its id and perhaps notify, so that an add takes one round trip."""
    notification = [_notification("", for_caller)] if notify else []
    return statement.returning(statement.table.c.id, *notification)


def _elements(name: str) -> Any:
    return func.json_array_elements_text(cast(bindparam(name, type_=Text), JSON))


@cache
def insert_from_lists(columns: tuple[str, ...]) -> ClauseElement:
    """Build an INSERT of many tasks, which takes one JSON list per column."""
    # Set-returning functions in one select list advance in step.
    given = select(*(_elements(name).label(name) for name in columns)).subquery()

    def typed(name: str) -> Any:
        if name == "delay":
            return cast(given.c[name], Double)
        if isinstance(q[name].type, Instant):
            return to_instant(cast(given.c[name], Double))
        return cast(given.c[name], q[name].type)

    values = stored_values({name: typed(name) for name in columns})
    return insert(queue).from_select(list(values), select(*values.values())).returning(q.id)


def _insert_lists(columns: Columns) -> postgresql.Insert:
    """Start an INSERT that takes one JSON list per column."""
    names = [column.name for column in columns]
    given = (cast(_elements(f"list{n}"), column.type) for n, column in enumerate(columns))
    labelled = (each.label(name) for each, name in zip(given, names, strict=True))
    return postgresql.insert(columns[0].table).from_select(names, select(*labelled))


@cache
def insert_absent_from_lists(columns: Columns) -> ClauseElement:
    return _insert_lists(columns).on_conflict_do_nothing()


@cache
def upsert_from_lists(columns: Columns, overwrite: bool) -> ClauseElement:
    key, *others = [column.name for column in columns]
    statement = _insert_lists(columns)
    # A row that the condition leaves unchanged is locked all the same.
    return statement.on_conflict_do_update(
        index_elements=[key],
        set_={name: statement.excluded[name] for name in others},
        where=None if overwrite else false(),
    ).execution_options(bookkeeping=not overwrite)


def _with_horizons() -> Any:
    """Select the parameters `categories` and `horizons` as rows."""
    horizon = cast(_elements("horizons"), q.writer.type).label("horizon")
    return select(_elements("categories").label("name"), horizon)


def _first_ready(wanted: Any) -> Any:
    first = ready_rows_of(wanted.c.name).where(q.writer >= wanted.c.horizon)
    return first.limit(bindparam("depth", type_=Integer))


@cache
def ready_rows() -> ClauseElement:
    """Build the query for the first ready tasks of many categories."""
    wanted = _with_horizons().subquery("wanted")
    ready = _first_ready(wanted).lateral("ready")
    return select(ready).select_from(wanted).join(ready, true())


@cache
def oldest_writers() -> ClauseElement:
    """Build the query that counts the first ready tasks from before a writer, with their oldest."""
    wanted = _with_horizons().subquery("wanted")
    first = _first_ready(wanted).where(q.writer < bindparam("before"))
    old = first.with_only_columns(q.writer).correlate(wanted).subquery("old")
    counts = select(func.count().label("count"), func.min(old.c.writer).label("writer"))
    each = counts.select_from(old).lateral("each_one")
    return select(wanted.c.name, each).join_from(wanted, each, true()).where(each.c["count"] > 0)


@cache
def ready_categories(with_models: bool) -> ClauseElement:
    """Build `portable.skip_scan` with horizons.

    `categories` are the older ones in the range, in order. Each seek ends at the next of them.
    """
    usual, high = bindparam("usual", type_=q.writer.type), bindparam("high", type_=Text)
    zero, one = literal_column("0", Integer), literal_column("1", Integer)
    lists = (cast(bindparam(name, type_=Text), JSONB) for name in ("categories", "horizons"))
    names, horizons = (select(each).scalar_subquery() for each in lists)

    def step(comes_next: Any, number: Any, passed: Any) -> Any:
        """Select the next name, its number, how many older ones that makes, and its horizon."""
        older = names.op("->>", return_type=Text)(passed)
        new = select(q.run_category.label("name")).where(READY, comes_next, q.writer >= usual)
        new = new.where(q.run_category < func.coalesce(older, high))
        new = new.where(unindexed(q.id <= bindparam("newest"))).order_by(q.run_category).limit(one)
        seek = new.correlate_except(queue).lateral("seek")
        is_older = seek.c.name.is_(None)
        own = cast(horizons.op("->>", return_type=Text)(passed), q.writer.type)
        return seek, select(
            func.coalesce(seek.c.name, older).collate("C").label("name"),
            (number + one).label("number"),
            (passed + cast(is_older, Integer)).label("passed"),
            case((is_older, own), else_=usual).label("horizon"),
        )

    seek, first = step(q.run_category >= bindparam("low", type_=Text), zero, zero)
    nothing = select(one).subquery("nothing")
    found = first.select_from(nothing.outerjoin(seek, true())).cte("found", recursive=True)
    seek, following = step(q.run_category > found.c.name, found.c.number, found.c.passed)
    more = found.c.name.is_not(None) & (found.c.number < bindparam("most", type_=Integer))
    found = found.union_all(following.select_from(found.outerjoin(seek, true())).where(more))
    models = ready_rows_of(found.c.name).where(q.writer >= found.c.horizon)
    model = (
        models.with_only_columns(q.model).limit(one).scalar_subquery() if with_models else null()
    )
    return select(found.c.name, model).where(found.c.name.is_not(None))


@cache
def counted(statement: Update) -> ClauseElement:
    """Make an UPDATE fail unless it changes `expected_rows` rows, so that COMMIT can follow it.

    Plain SQL can raise an error only by making one, here by reading the message as a number.
    """
    changed = statement.returning(true()).cte("changed")
    is_right = func.count() == bindparam("expected_rows", type_=Integer)
    verdict = case((is_right, cast(func.count(), Text)), else_=sql_literal(ROWS_CHANGED))
    return select(cast(verdict, Integer)).select_from(changed).execution_options(writes=True)


@cache
def by_address(statement: Update, columns: Columns) -> Update:
    """Make an UPDATE of one row look at the parameter `address` first, and return the new one.

    An index would lead it through every version of the row that an old snapshot keeps.
    """
    address, is_wanted = literal_column("ctid", Text), statement.whereclause
    assert is_wanted is not None
    rows = select(address).select_from(statement.table).correlate(None)
    given = bindparam("address", type_=Text).op("::")(literal_column("tid"))
    known = rows.where(address == given, unindexed(is_wanted)).scalar_subquery()
    found = func.coalesce(known, rows.where(is_wanted).scalar_subquery())
    return statement.where(address == found).returning(*columns, cast(address, Text))


@cache
def update_from_lists(statement: Update, column: ColumnElement[Any]) -> Update:
    """Join an UPDATE to the JSON lists `ids` and `own`, which hold each task's new value."""
    ids = cast(_elements("ids"), q.id.type).label("id")
    given = select(ids, _elements("own").label("own")).subquery()
    return statement.where(q.id == given.c.id).values({column: cast(given.c.own, column.type)})


@cache
def lock_keys(schema: str | None) -> ClauseElement:
    """Build the call of the function that locks unique keys for a role that may only add tasks."""
    prefix = f'"{schema}".' if schema else ""
    return text(f"SELECT {prefix}queue_lock_keys(CAST(CAST(:keys AS text) AS json))")
