"""Creating the tables, where every statement commits by itself."""

from datetime import timedelta

import pytest

from queued import Queue, QueuedError
from queued.store import schema
from queued.store.migrations import format_0001
from queued.store.migrations.steps import Target

pytestmark = [pytest.mark.mariadb_only, pytest.mark.also_on_mysql]


@pytest.mark.parametrize("done", [1, 2, 5, None])
def test_an_interrupted_creation_is_finished_by_the_next_use(project, queue, done):
    for statement in format_0001.statements(Target("mysql", None))[:done]:
        project.sql(statement)

    assert queue.get(queue.add("echo")).status == "Pending"
    assert project.report("db", "upgrade") == {"from": "0003", "to": "0003"}


def test_the_script_makes_tables_that_need_nothing_more(project):
    project.configure(auto_migrate=False)
    script = project.invoke("db", "upgrade", "--sql").stdout

    project.run_script(script)

    assert project.report("db", "upgrade")["from"] == schema.CURRENT_VERSION
    assert project.queue.add("echo") == 1


def test_a_schema_is_another_database_beside_a_foreign_table(project, database_server):
    project.sql("CREATE TABLE queue (id integer, job text)")
    with Queue(project.database_url) as plain, pytest.raises(QueuedError, match="set schema"):
        plain.add("echo")
    name = f"{project.engine.url.database}_jobs"
    project.configure(schema=name)
    queue = project.queue

    with project.engine.begin() as mine:
        queue.add("echo", unique_key="k", connection=mine)
    project.sql(f"INSERT INTO {name}.queue (model, unique_key) VALUES ('echo', 'j')")
    project.start()

    project.wait_for(2, "Complete")
    assert queue.cleanup(timedelta(0)) == 2
    assert project.sql("SHOW TABLES") == [("queue",)]


def test_only_the_usual_columns_show(project, queue):
    queue.add("echo")

    with project.engine.connect() as connection:
        names = connection.exec_driver_sql("SELECT * FROM queue").keys()

    assert "ready_category" not in names
    assert "payload" in names
