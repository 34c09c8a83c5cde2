"""The first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import context, op

revision = "0001"
down_revision = None

SQLITE_FORMAT = "'%Y-%m-%d %H:%M:%f'"
SQLITE_NOW = f"strftime({SQLITE_FORMAT}, 'now')"

UNFINISHED = (
    "(status = 'Pending' OR status = 'Processing' OR status = 'Error' AND run_at IS NOT NULL)"
)
IN_LINE = "run_category, priority DESC, coalesce(place, id), depth DESC, id"
# All partial, so that a finished task is in none and an ordinary one in one at a time.
QUEUE_INDEXES = {
    "ready": (
        IN_LINE,
        "holder IS NULL AND run_at IS NULL AND parked = false"
        " AND (status = 'Pending' OR step = 'child_tasks_completed' OR step = 'cleanup')",
    ),
    "claimed": ("holder", "holder IS NOT NULL"),
    "stopping": ("holder", "stopping = true"),
    "timers": ("run_at, id", "run_at IS NOT NULL"),
    "deadlines": ("deadline", f"deadline IS NOT NULL AND holder IS NULL AND {UNFINISHED}"),
    "children": ("parent_id, id", "parent_id IS NOT NULL"),
    "open_children": ("parent_id, id", f"parent_id IS NOT NULL AND {UNFINISHED}"),
    "holding": (IN_LINE, "holds = true"),
    "parked": ("run_category", "parked = true"),
    "errors": ("id", "status = 'Error'"),
}
INSTANTS = ("run_at", "deadline", "created", "first_processed", "last_processed", "finished")


class Ddl:
    """Columns and tables in the spelling of the database at hand."""

    def __init__(self) -> None:
        self.schema: str | None = context.config.attributes["schema"]
        self.postgres: bool = context.config.attributes["dialect"] == "postgresql"
        self.prefix = f'"{self.schema}".' if self.schema else ""
        # Bytewise order makes a prefix one range of an index.
        self.name = sa.Text(collation="C" if self.postgres else None)
        self.instant = sa.DateTime(timezone=True) if self.postgres else sa.Text()

    def id(self) -> sa.Column[int]:
        if self.postgres:
            return sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True)
        return sa.Column("id", sa.Integer, primary_key=True)

    def table(self, name: str, *columns: Any) -> None:
        numbered = any(getattr(column, "name", None) == "id" for column in columns)
        op.create_table(name, *columns, schema=self.schema, sqlite_autoincrement=numbered)

    def index(self, name: str, table: str, columns: str, where: str = "") -> None:
        condition = f" WHERE {where}" if where else ""
        op.execute(f"CREATE INDEX {name} ON {self.prefix}{table} ({columns}){condition}")


def optional(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind)


def required(name: str, kind: Any, default: str | None = None) -> sa.Column[Any]:
    server_default = None if default is None else sa.text(default)
    return sa.Column(name, kind, nullable=False, server_default=server_default)


def key(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def flags(*names: str) -> list[sa.Column[Any]]:
    return [required(name, sa.Boolean, "false") for name in names]


def upgrade() -> None:
    ddl = Ddl()
    create_queue(ddl)
    for name, (columns, where) in QUEUE_INDEXES.items():
        ddl.index(f"queue_{name}", "queue", columns, where)
    create_private_tables(ddl)
    if ddl.postgres:
        set_up_postgres(ddl.prefix)
    else:
        set_up_sqlite()


def create_queue(ddl: Ddl) -> None:
    checks = {
        "status": "status IN ('Pending', 'Processing', 'Complete', 'Error', 'Cancelled')",
        "model": "length(model) BETWEEN 1 AND 255",
        "run_category": "length(run_category) BETWEEN 1 AND 255",
        "unique_key": "length(unique_key) BETWEEN 1 AND 255",
        "number_of_trials": "number_of_trials BETWEEN 0 AND 2000000000",
        "max_executions": "max_executions >= 0",
        "timeout": "timeout > 0 AND timeout < 4e9",
    }
    for name in INSTANTS[:2] if ddl.postgres else ():
        checks[name] = f"{name} >= '1970-01-01Z' AND {name} < '9999-01-01Z'"
    if not ddl.postgres:
        for name, check in sqlite_type_checks().items():
            checks[name] = f"{check} AND {checks[name]}" if name in checks else check
    ddl.table(
        "queue",
        ddl.id(),
        required("model", sa.Text),
        required("status", sa.Text, "'Pending'"),
        required("run_category", ddl.name, "'default'"),
        optional("payload", sa.Text),
        optional("meta_data", sa.Text),
        required("number_of_trials", sa.Integer, "0"),
        required("priority", sa.Integer, "0"),
        optional("run_at", ddl.instant),
        optional("max_executions", sa.Integer),
        optional("timeout", sa.Double),
        optional("deadline", ddl.instant),
        optional("unique_key", sa.Text),
        optional("parent_id", sa.BigInteger),
        *flags("executed", "child_failed", "break_on_child_fail"),
        optional("processor_id", sa.Text),
        required(
            "created", ddl.instant, "clock_timestamp()" if ddl.postgres else f"({SQLITE_NOW})"
        ),
        optional("first_processed", ddl.instant),
        optional("last_processed", ddl.instant),
        optional("finished", ddl.instant),
        optional("result", sa.Text),
        optional("error_type", sa.Text),
        optional("error", sa.Text),
        optional("root_id", sa.BigInteger),
        optional("place", sa.BigInteger),
        required("depth", sa.Integer, "0"),
        optional("step", sa.Text),
        optional("holder", sa.BigInteger),
        optional("claim", sa.BigInteger),
        *flags("stopping", "holds", "parked", "has_completed", "has_cleanup", "replayed"),
        optional("cleanup_starts", sa.Integer),
        optional("trials_before", sa.Integer),
        optional("unique_for", sa.Double),
        optional("due", ddl.instant),
        optional("progress_done", sa.Double),
        optional("progress_total", sa.Double),
        *(sa.CheckConstraint(check, name=f"queue_valid_{name}") for name, check in checks.items()),
    )


def sqlite_type_checks() -> dict[str, str]:
    """SQLite stores any value in any column unless told otherwise."""
    checks = {"timeout": "typeof(timeout) IN ('real', 'null')"}
    for name in ("model", "run_category", "unique_key"):
        checks[name] = (
            f"typeof({name}) IN ('text', 'null') AND instr(CAST({name} AS BLOB), x'00') = 0"
        )
    for name in ("number_of_trials", "priority", "max_executions"):
        checks[name] = f"typeof({name}) IN ('integer', 'null') AND abs({name}) <= 2147483648"
    checks["parent_id"] = "typeof(parent_id) IN ('integer', 'null')"
    for name in ("executed", "child_failed", "break_on_child_fail"):
        checks[name] = f"{name} IN (0, 1)"
    for name in INSTANTS:
        checks[name] = (
            f"{name} IS NULL OR (typeof({name}) = 'text' AND julianday({name}) IS NOT NULL"
            f" AND {name} >= '1970' AND {name} < '9999' AND substr({name}, 5, 1) = '-')"
        )
    # julianday takes the 31st of February.
    for name in INSTANTS[:2]:
        day = f"substr({name}, 1, 10)"
        checks[name] = f"({checks[name]}) AND {day} IS date({day}, '+0 days')"
    return checks


def create_private_tables(ddl: Ddl) -> None:
    ddl.table(
        "queue_trials",
        ddl.id(),
        required("task_id", sa.BigInteger),
        required("trial", sa.Integer),
        required("step", sa.Text),
        optional("processor_id", sa.Text),
        optional("started", ddl.instant),
        required("ended", ddl.instant),
        required("error_type", sa.Text),
        required("error", sa.Text),
    )
    ddl.index("queue_trials_task", "queue_trials", "task_id")
    ddl.table(
        "queue_keys",
        key("unique_key", ddl.name),
        required("task_id", sa.BigInteger),
        optional("held_until", ddl.instant),
    )
    ddl.table(
        "queue_processors",
        ddl.id(),
        *(required(name, sa.Text) for name in ("token", "name", "host", "categories", "rules")),
        *(required(name, sa.Integer) for name in ("pid", "workers")),
        *(required(name, ddl.instant) for name in ("started", "renewed", "expires")),
    )
    ddl.table("queue_turns", key("holder", sa.BigInteger), required("number", sa.BigInteger))
    ddl.table(
        "queue_lanes",
        key("run_category", ddl.name),
        key("seat", sa.Integer),
        required("holder", sa.BigInteger),
    )
    ddl.table("queue_pauses", key("pattern", ddl.name), required("prefix", sa.Boolean))
    ddl.index("queue_pauses_prefixes", "queue_pauses", "pattern", "prefix = true")
    ddl.table("queue_limits", key("name", sa.Text), required("starts", sa.Text))
    ddl.table(
        "queue_schedules",
        key("name", sa.Text),
        required("spec", sa.Text),
        required("next_at", ddl.instant),
        optional("task_id", sa.BigInteger),
    )
    ddl.table("queue_settings", key("name", sa.Text), required("value", sa.Text))
    ddl.table(
        "queue_outbox",
        ddl.id(),
        *(required(name, sa.Text) for name in ("message_id", "routing_key", "body")),
    )
    ddl.table(
        "queue_activity",
        key("minute", sa.BigInteger),
        key("label", sa.Text),
        *(required(name, sa.BigInteger) for name in ("completed", "failed", "waits")),
        *(required(name, sa.Double) for name in ("duration", "waited")),
    )


def set_up_postgres(prefix: str) -> None:
    # Vacuum after a fixed number of changes: a share of the table would grow with its history.
    for table in ("queue", "queue_lanes", "queue_outbox"):
        op.execute(
            f"ALTER TABLE {prefix}{table} SET (autovacuum_vacuum_scale_factor = 0.01,"
            " autovacuum_vacuum_threshold = 10000, autovacuum_vacuum_cost_delay = 1,"
            " vacuum_index_cleanup = true, vacuum_truncate = false)"
        )
    # The function runs with its owner's rights, so no caller's table may stand in for ours.
    home = "'pg_catalog'" if prefix else "quote_ident(current_schema())"
    op.execute(f"SELECT set_config('search_path', {home} || ', pg_temp', true)")
    # A trigger, so that a plain INSERT discards a twin too. A twin takes no lock on a held key.
    op.execute(f"""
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
END $$""")
    op.execute(f"REVOKE ALL ON FUNCTION {prefix}queue_take_key() FROM PUBLIC")
    op.execute(
        f"CREATE TRIGGER queue_take_key BEFORE INSERT ON {prefix}queue FOR EACH ROW"
        f" WHEN (NEW.unique_key IS NOT NULL) EXECUTE FUNCTION {prefix}queue_take_key()"
    )


def set_up_sqlite() -> None:
    op.execute(f"""
CREATE TRIGGER queue_discard_twin BEFORE INSERT ON queue WHEN NEW.unique_key IS NOT NULL BEGIN
    SELECT RAISE(IGNORE) FROM queue_keys WHERE unique_key = NEW.unique_key AND (
        held_until > {SQLITE_NOW}
        OR EXISTS (SELECT 1 FROM queue WHERE id = task_id AND finished IS NULL AND NOT replayed)
    );
END""")
    op.execute(f"""
CREATE TRIGGER queue_take_key AFTER INSERT ON queue WHEN NEW.unique_key IS NOT NULL BEGIN
    DELETE FROM queue_keys WHERE unique_key = NEW.unique_key;
    INSERT INTO queue_keys VALUES (
        NEW.unique_key, NEW.id, strftime({SQLITE_FORMAT}, julianday('now') + NEW.unique_for / 86400)
    );
END""")
    # Instants are compared as text, so "2026-01-31T22:00+01:00" must become UTC in one spelling.
    for name in INSTANTS[:2]:
        in_utc = f"strftime({SQLITE_FORMAT}, NEW.{name})"
        for label, event in ("insert", "INSERT"), ("update", f"UPDATE OF {name}"):
            op.execute(
                f"CREATE TRIGGER queue_{name}_{label} AFTER {event} ON queue"
                f" WHEN NEW.{name} IS NOT NULL AND NEW.{name} <> {in_utc}"
                f" BEGIN UPDATE queue SET {name} = {in_utc} WHERE id = NEW.id; END"
            )
