"""`connection=`: tasks in the application's own transaction."""

import contextlib
import sqlite3

import psycopg
import pytest
import sqlalchemy
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from queued import InvalidInput, Queue, QueuedError
from tests.support.triggers import MESSAGE, allow, refuse

KINDS = ["connection", "session", "scoped_session", "driver", "driver_with_dict_rows"]


def driver_connection(project, autocommit=False):
    if project.database_url.startswith("sqlite"):
        level = None if autocommit else ""
        return sqlite3.connect(project.engine.url.database, isolation_level=level)
    if project.database_url.startswith("mysql"):
        arguments = project.engine.url.translate_connect_args(username="user")
        return pytest.importorskip("pymysql").connect(**arguments, autocommit=autocommit)
    return psycopg.connect(project.database_url, autocommit=autocommit)


def connect(project, kind):
    if kind == "connection":
        return project.engine.connect()
    if kind == "session":
        return Session(project.engine)
    if kind == "scoped_session":
        return scoped_session(sessionmaker(project.engine))
    if kind == "sqlalchemy_autocommit":
        return project.engine.connect().execution_options(isolation_level="AUTOCOMMIT")
    connection = driver_connection(project, autocommit=kind == "driver_autocommit")
    if kind == "driver_with_dict_rows" and project.engine.name == "mysql":
        connection.cursorclass = pytest.importorskip("pymysql.cursors").DictCursor
    elif kind == "driver_with_dict_rows":
        is_sqlite = isinstance(connection, sqlite3.Connection)
        connection.row_factory = (
            (lambda _, row: {"row": row}) if is_sqlite else psycopg.rows.dict_row
        )
    return connection


def counts(project):
    tables = ("orders", "queue", "queue_outbox")
    return [project.sql(f"SELECT count(*) FROM {table}")[0][0] for table in tables]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("ending", "kept"), [("commit", [1, 4, 1]), ("rollback", [0, 0, 0])])
def test_tasks_share_the_fate_of_the_callers_transaction(project, queue, kind, ending, kept):
    order = "INSERT INTO orders VALUES (7)"
    with contextlib.closing(connect(project, kind)) as mine:
        first = queue.add("echo", {"text": "100% :x ?"}, unique_key="k", connection=mine)
        mine.cursor().execute(order) if "driver" in kind else mine.execute(sqlalchemy.text(order))
        tasks = [
            {"model": "echo", "delay": 5},
            {"model": "echo"},
            {"model": "echo", "unique_key": "k"},
        ]
        ids = queue.add_many([{"model": "echo"}, *tasks], connection=mine)
        queue.publish("order.placed", {"order": 7}, connection=mine)
        assert counts(project) == [0, 0, 0]
        getattr(mine, ending)()

    assert ids == [first + 1, first + 2, first + 3, first]
    assert counts(project) == kept


@pytest.mark.parametrize("kind", ["driver_autocommit", "sqlalchemy_autocommit"])
def test_in_autocommit_the_tasks_are_committed_at_once(project, queue, kind):
    with contextlib.closing(connect(project, kind)) as mine:
        queue.add("echo", connection=mine)
        queue.add_many([{"model": "echo"}] * 2, connection=mine)

        assert queue.count() == 3


def test_a_transaction_begun_by_hand_in_autocommit_is_left_open(project, queue):
    with contextlib.closing(connect(project, "driver_autocommit")) as mine:
        mine.cursor().execute("BEGIN")
        queue.add("echo", connection=mine)
        mine.cursor().execute("ROLLBACK")

    assert queue.count() == 0


def test_bad_input_leaves_the_callers_transaction_usable_and_unchanged(project, queue):
    with project.engine.begin() as mine:
        with pytest.raises(InvalidInput):
            queue.add_many([*[{"model": "echo"}] * 3000, {"model": ""}], connection=mine)
        mine.execute(sqlalchemy.text("INSERT INTO orders VALUES (7)"))

    assert counts(project) == [1, 0, 0]


def test_a_call_that_the_database_refuses_halfway_leaves_nothing(project, queue):
    queue.count()
    refuse(project, "INSERT", "NEW.model = 'refused'")
    with project.engine.begin() as mine:
        mine.execute(sqlalchemy.text("INSERT INTO orders VALUES (7)"))
        with pytest.raises(sqlalchemy.exc.DBAPIError, match=MESSAGE):
            queue.add_many(
                [{"model": "e", "unique_key": "k"}, {"model": "refused"}], connection=mine
            )

    allow(project)
    # On PostgreSQL, any error undoes the whole transaction.
    assert counts(project) == [project.engine.name != "postgresql", 0, 0]


def test_what_is_not_a_connection_is_refused_with_the_kinds_that_are(project, queue):
    with contextlib.closing(driver_connection(project)) as connection:
        for wrong in (project.engine, project.database_url, connection.cursor()):
            with pytest.raises(InvalidInput, match="Session or Connection"):
                queue.add("echo", connection=wrong)


def test_a_connection_to_another_database_is_refused(queue, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as other:
        with pytest.raises(InvalidInput, match="must be one database"):
            queue.add("echo", connection=other)

        assert other.execute("SELECT name FROM sqlite_master").fetchall() == []


def test_first_use_can_be_inside_a_transaction_that_has_written(tmp_path):
    """The caller holds SQLite's one write lock, so no other connection could create the tables."""
    file = tmp_path / "shop.db"
    with Queue(f"sqlite:///{file}") as queue, contextlib.closing(sqlite3.connect(file)) as mine:
        mine.execute("CREATE TABLE orders (id integer)")
        for ending in (mine.rollback, mine.commit):
            mine.execute("INSERT INTO orders VALUES (7)")
            first = queue.add("echo", unique_key="k", connection=mine)
            assert queue.add("echo", unique_key="k", connection=mine) == first
            ending()

        assert [task.id for task in queue.list()] == [first]


def test_without_auto_migrate_a_borrowed_connection_creates_nothing(tmp_path):
    file = tmp_path / "shop.db"
    queue = Queue(f"sqlite:///{file}", auto_migrate=False)
    with contextlib.closing(sqlite3.connect(file)) as mine:
        with pytest.raises(QueuedError, match="queue db upgrade"):
            queue.add("echo", connection=mine)

        assert not mine.in_transaction
