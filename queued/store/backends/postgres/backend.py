"""What differs on PostgreSQL."""

import contextlib
import os
import select as polling
import socket
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import psycopg
from sqlalchemy import (
    URL,
    ClauseElement,
    ColumnElement,
    Double,
    Integer,
    Text,
    Update,
    bindparam,
    cast,
    func,
    insert,
    select,
    text,
    true,
)
from sqlalchemy.dialects.postgresql import JSON
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from queued.model.errors import Conflict, DatabaseError, SchemaError
from queued.model.execution import TaskRow
from queued.model.new_task import NewTask
from queued.store.backends.base import Backend, Capabilities, TransactionOptions
from queued.store.backends.notifier import Notifier
from queued.store.backends.postgres.notifier import PostgresNotifier
from queued.store.backends.postgres.pipeline import Pipeline
from queued.store.expressions import Instant, json_list, to_instant
from queued.store.session import Compiler, Session
from queued.store.statements import (
    as_task_rows,
    ready_rows_of,
    stored_values,
)
from queued.store.tables import q, queue

# Without these, a dead peer is noticed only after minutes or hours.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "queued",
}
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
_DEADLOCK, _LOCK_TIMEOUT, _SERIALIZATION = "40P01", "55P03", "40001"
_REMEDIES = {
    "25006": "; it is a read-only standby, so point database_url at the primary",
    "42501": "; grant that to this role, or run `queue db upgrade` as the tables' owner",
    "53100": "; free some disk space",
}

_END_TRANSACTIONS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
    " WHERE application_name IN"
    " (SELECT 'queued ' || json_array_elements_text(CAST(:tokens AS json)))"
    " AND usename = current_user AND pid <> pg_backend_pid()"
)
_OLD_TRANSACTIONS = text(
    "SELECT pid, date_part('epoch', now() - xact_start) FROM pg_stat_activity"
    " WHERE datname = current_database() AND backend_type = 'client backend'"
    " AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL) AND pid <> pg_backend_pid()"
    " AND xact_start <= now() - make_interval(secs => :seconds) ORDER BY xact_start"
)
_HAS_TABLE = text(
    "SELECT to_regclass(concat_ws('.', quote_ident(:schema), quote_ident(:name))) IS NOT NULL"
)


class Postgres(Backend):
    capabilities = Capabilities(row_locks=True)
    driver_error = psycopg.Error

    def connect(self, url: URL | None = None) -> psycopg.Connection[Any]:
        _, given = PGDialect_psycopg().create_connect_args(url or self.url)  # type: ignore[no-untyped-call]
        options: dict[str, Any] = {**_CONNECTION_DEFAULTS, **given, "client_encoding": "utf8"}
        return psycopg.connect(**options)

    def prepare(self, connection: psycopg.Connection[Any]) -> None:
        connection.autocommit = True
        # A pooler makes up the process id that it announces, and loses prepared statements.
        connection.prepare_threshold = None
        server_pid = connection.execute("SELECT pg_backend_pid()").fetchall()[0][0]
        if server_pid == connection.info.backend_pid:
            connection.prepare_threshold = 1

    def own_session(self, compiler: Compiler, connection: psycopg.Connection[Any]) -> Session:
        pipeline = Pipeline(connection)
        return Session(compiler, pipeline.execute, pipeline.execute_many, pipeline.post)

    def is_stale(self, connection: psycopg.Connection[Any]) -> bool:
        if connection.closed:
            return True
        poll = polling.poll()
        poll.register(connection.fileno(), polling.POLLIN)
        return bool(poll.poll(0))

    def cut(self, connection: psycopg.Connection[Any]) -> None:
        with (
            contextlib.suppress(OSError, psycopg.Error),
            socket.socket(fileno=os.dup(connection.fileno())) as line,
        ):
            line.shutdown(socket.SHUT_RDWR)

    def begin(
        self, session: Session, patience: TransactionOptions, *, planned: bool = True
    ) -> None:
        session.post_scripts(_begin(patience, planned))

    def end_idle(self, session: Session) -> None:
        session.post_scripts(["SET LOCAL synchronous_commit = off"])
        session.script("COMMIT")

    def translate(self, error: Exception, where: str) -> DatabaseError:
        state = getattr(error, "sqlstate", None)
        cause = str(error).strip().partition("\n")[0]
        if state in (_DEADLOCK, _LOCK_TIMEOUT, _SERIALIZATION):
            return Conflict(f"{where}: {cause}; another transaction holds rows of the queue")
        if state is None:
            # The server's refusal of a connection comes without a code.
            remedy = (
                "create it, or correct"
                if "does not exist" in cause
                else "check that it is running, and"
            )
            return DatabaseError(f"cannot reach {where}: {cause}; {remedy} database_url")
        return DatabaseError(f"{where}: {cause}{_REMEDIES.get(state, '')}")

    def has_table(self, session: Session, name: str) -> bool:
        return bool(session.value(_HAS_TABLE, schema=self.schema, name=name))

    def lock_schema(self, session: Session) -> None:
        session.script("SELECT pg_advisory_xact_lock(hashtext('queued migrations'))")
        if (encoding := session.value(text("SHOW server_encoding"))) != "UTF8":
            raise SchemaError(
                f"the database's encoding is {encoding}, which cannot hold every text; "
                "use one made with `createdb --encoding=UTF8 --template=template0`"
            )

    def insert_tasks(
        self, session: Session, columns: tuple[str, ...], tasks: Sequence[NewTask]
    ) -> list[int]:
        lists = {name: json_list([task.get(name) for task in tasks]) for name in columns}
        return sorted(session.values(_insert_from_lists(columns), **lists))

    def read_ready(
        self, session: Session, categories: Sequence[str], depth: int, *, lock: bool
    ) -> list[TaskRow]:
        found = session.cursor(_heads(lock), categories=json_list(categories), depth=depth)
        session.catch_up()  # The server is kept busy while we decode these and pack them.
        return as_task_rows(found.fetchall())

    def update_each(
        self,
        session: Session,
        statement: Update,
        column: ColumnElement[Any],
        values_by_id: Mapping[int, Any],
        /,
        **parameters: Any,
    ) -> None:
        lists = {"ids": json_list(values_by_id), "own": json_list(values_by_id.values())}
        session.post(_update_from_lists(statement, column), **lists, **parameters)

    def notifier(self, *, notify: bool) -> Notifier:
        return PostgresNotifier(self) if notify else Notifier()

    def end_transactions(self, session: Session, tokens: Sequence[str]) -> None:
        session.run(_END_TRANSACTIONS, tokens=json_list(tokens))

    def version(self, session: Session) -> str:
        return f"PostgreSQL {session.value(text('SHOW server_version'))}"

    def old_transactions(self, session: Session, seconds: float) -> list[tuple[int, float]]:
        return [(pid, age) for pid, age in session.rows(_OLD_TRANSACTIONS, seconds=float(seconds))]


@cache
def _begin(patience: TransactionOptions, planned: bool) -> list[str]:
    settings = (
        {**_PLAN_SETTINGS, "lock_timeout": f"{patience.lock_wait * 1000:.0f}"} if planned else {}
    )
    if patience.max_idle:
        settings["idle_in_transaction_session_timeout"] = f"{patience.max_idle * 1000:.0f}"
    if patience.token:
        settings["application_name"] = f"queued {patience.token}"
    # For the transaction only, because a pooler in transaction mode keeps no session settings.
    calls = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())
    return ["BEGIN ISOLATION LEVEL READ COMMITTED", *([f"SELECT {calls}"] if calls else [])]


def _elements(name: str) -> Any:
    return func.json_array_elements_text(cast(bindparam(name, type_=Text), JSON))


@cache
def _insert_from_lists(columns: tuple[str, ...]) -> ClauseElement:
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


@cache
def _heads(lock: bool) -> ClauseElement:
    wanted = _elements("categories").table_valued("name").render_derived("wanted")
    line = ready_rows_of(wanted.c.name).limit(bindparam("depth", type_=Integer))
    if lock:
        line = line.with_for_update(key_share=True, skip_locked=True)
    heads = line.lateral("heads")
    return select(heads).select_from(wanted).join(heads, true())


@cache
def _update_from_lists(statement: Update, column: ColumnElement[Any]) -> Update:
    ids = cast(_elements("ids"), q.id.type).label("id")
    given = select(ids, _elements("own").label("own")).subquery()
    return statement.where(q.id == given.c.id).values({column: cast(given.c.own, column.type)})
