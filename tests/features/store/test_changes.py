"""A step that is built with `changes` comes out right on every database."""

import contextlib
import time

import pytest
from sqlalchemy import MetaData, bindparam, insert, select

from queued import DatabaseError
from queued.store import schema
from queued.store.columns import BIGINT, CREATED, ID, INSTANT, NAME, NUMBER, TEXT, define
from queued.store.database import Database
from queued.store.expressions import Instant
from queued.store.migrations import format_0003
from queued.store.migrations.changes import add_column, create_index, create_table
from queued.store.migrations.steps import Step

pytestmark = pytest.mark.also_on_mysql

metadata = MetaData()
notes = define(
    metadata,
    "queue_notes",
    since="0003",
    primary_key="signal",
    signal=NAME,
    body=TEXT,
    created=CREATED,
    due=INSTANT,
)
numbered = define(
    metadata,
    "queue_numbered",
    since="0003",
    primary_key="id",
    id=ID,
    body=TEXT,
    share=NUMBER,
    n=BIGINT,
)
queue = define(metadata, "queue", since="0001", primary_key="id", id=ID, extra=NAME.since("0003"))
ADD = insert(notes).values(
    signal=bindparam("signal"), body=bindparam("body"), due=bindparam("due", type_=Instant)
)
NOT_FINISHED = "UPDATE queue_version SET version_num = '0001'"


def new_steps(target):
    index = create_index(target, queue, "queue_extra", ["extra"], "extra IS NOT NULL")
    return [
        Step("0003", "test tables", [create_table(target, notes), create_table(target, numbered)]),
        Step("0003", "test column", [add_column(target, queue.c.extra)]),
        Step("0003", "test index", [index]),
    ]


@pytest.fixture(params=["created", "upgraded"])
def store(request, database_url, monkeypatch):
    with contextlib.closing(Database(database_url)) as database:
        if request.param == "upgraded":
            schema.ensure_tables(database)
            database.write(lambda session: session.script(NOT_FINISHED))
        own_steps = format_0003.steps
        monkeypatch.setattr(format_0003, "steps", lambda to: [*own_steps(to), *new_steps(to)])
        schema.ensure_tables(database)
        yield database


def test_names_are_exact_text_is_long_and_times_are_right(store):
    names, body = ["A", "a", "a ", "á" * 255], "😀" * 70_000
    with store.transaction() as session:
        session.run_many(ADD, ({"signal": name, "body": body, "due": 4e9 + 0.5} for name in names))
        session.script("INSERT INTO queue (model, extra) VALUES ('echo', 'x')")
        session.script("INSERT INTO queue_numbered (body) VALUES ('x')")
        assert session.values(select(numbered.c.id)) == [1]
        rows = session.rows(select(notes).order_by(notes.c.signal))

    assert rows == [(name, body, pytest.approx(time.time(), abs=60), 4e9 + 0.5) for name in names]
    with pytest.raises(DatabaseError), store.transaction() as session:
        session.run(ADD, signal="a", body=None, due=None)


@pytest.mark.mariadb_only
def test_a_step_that_committed_but_was_not_recorded_can_be_run_again(store):
    with store.transaction() as session:
        session.script("DELETE FROM queue_migrations WHERE substr(step, 1, 4) = 'test'")
        session.script(NOT_FINISHED)

    assert schema.ensure_tables(store) == "0002"
    assert schema.ensure_tables(store) == schema.CURRENT_VERSION
