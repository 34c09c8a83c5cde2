"""Creating the tables: on first use, in a race, on request, and never over someone else's."""

import sys

import pytest
import sqlalchemy

from queued import QueuedError
from tests.support.assertions import assert_clear_message
from tests.support.waiting import wait_until

RACER = """
    import os, time

    from queued import Queue

    queue = Queue.from_config()
    print("ready", flush=True)
    while not os.path.exists("gate.open"):
        time.sleep(0.001)
    queue.add("echo")
"""


def tables(project):
    return sqlalchemy.inspect(project.engine).get_table_names()


def test_processes_that_race_to_first_use_all_succeed(project):
    project.write("racer.py", RACER)
    racers = [project.spawn("racer.py", program=sys.executable) for _ in range(3)]
    wait_until(lambda: all(racer.stdout or not racer.running for racer in racers))

    project.open_gate()

    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert project.sql("SELECT count(*) FROM queue") == [(3,)]


def test_db_upgrade_creates_the_tables_and_can_be_repeated(project):
    project.invoke("db", "upgrade")
    project.sql("INSERT INTO queue (model) VALUES ('echo')")

    project.invoke("db", "upgrade")

    assert project.sql("SELECT model FROM queue") == [("echo",)]


def test_an_applications_own_alembic_version_is_left_alone(project):
    project.sql("CREATE TABLE alembic_version (version_num varchar(32))")
    project.sql("INSERT INTO alembic_version VALUES ('theirs')")

    project.invoke("db", "upgrade")

    assert "queue" in tables(project)
    assert project.sql("SELECT * FROM alembic_version") == [("theirs",)]


def test_a_foreign_queue_table_is_refused_and_untouched(project):
    project.sql("CREATE TABLE queue (id integer, model text, status text)")
    project.sql("INSERT INTO queue VALUES (1, 'echo', 'Pending')")

    for args in (["add", "echo", "--no-check"], ["status"], ["db", "upgrade"]):
        assert_clear_message(project.invoke(*args, exit_code=78), "queue", "table")
    assert_clear_message(project.run("processor", exit_code=78), "queue", "table")
    with pytest.raises(QueuedError, match="table"):
        project.queue.add("echo")

    assert tables(project) == ["queue"]
    assert project.sql("SELECT * FROM queue") == [(1, "echo", "Pending")]
