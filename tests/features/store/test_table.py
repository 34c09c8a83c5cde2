"""The public `queue` table, as another language sees it."""

from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy

pytestmark = pytest.mark.also_on_mysql

COLUMNS = """
    id model status run_category payload meta_data number_of_trials priority run_at max_executions
    timeout deadline unique_key parent_id executed child_failed break_on_child_fail processor_id
    created first_processed last_processed finished result error_type error
"""


@pytest.fixture(scope="module")
def project(module_project):
    module_project.queue.add("echo")  # creates the tables
    return module_project


def refusals(project):
    """PyMySQL has no class of its own for a failed CHECK or a bad date."""
    others = (sqlalchemy.exc.OperationalError,) if project.engine.name == "mysql" else ()
    return (sqlalchemy.exc.IntegrityError, sqlalchemy.exc.DataError, *others)


def insert(project, column="priority", value="0", **parameters):
    statement = f"INSERT INTO queue (model, {column}) VALUES ('echo', {value})"
    project.sql(statement, **parameters)
    return project.sql("SELECT max(id) FROM queue")[0][0]


def test_it_has_the_documented_columns_and_other_tables_are_prefixed(project):
    inspector = sqlalchemy.inspect(project.engine)

    assert set(COLUMNS.split()) <= {column["name"] for column in inspector.get_columns("queue")}
    assert [name for name in inspector.get_table_names() if not name.startswith("queue_")] == [
        "queue"
    ]


def test_only_the_model_is_required(project, queue):
    project.sql("INSERT INTO queue (model) VALUES ('echo')")
    [(task_id,)] = project.sql("SELECT max(id) FROM queue")

    task = queue.get(task_id)
    assert (task.status, task.run_category, task.payload) == ("Pending", "default", {})
    assert (task.priority, task.number_of_trials, task.executed) == (0, 0, False)
    assert abs(task.created - datetime.now(UTC)) < timedelta(minutes=5)
    with pytest.raises(refusals(project)):
        project.sql("INSERT INTO queue (run_category) VALUES ('mail')")


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("status", "'pending'"),
        ("status", "NULL"),
        ("priority", "'high'"),
        ("number_of_trials", "-1"),
        ("max_executions", "-1"),
        ("max_executions", "'many'"),
        ("timeout", "-1"),
        ("timeout", "'10m'"),
        ("timeout", "'NaN'"),
        ("run_at", "'next week'"),
        ("run_at", "'2030-13-01 00:00:00'"),
        ("deadline", "'never'"),
        ("deadline", "'infinity'"),
        ("break_on_child_fail", "'perhaps'"),
    ],
)
def test_a_wrong_status_number_or_timestamp_is_refused(project, column, value):
    with pytest.raises(refusals(project)):
        insert(project, column, value)


def test_json_is_kept_as_the_text_that_was_written(project):
    text = '{"b": 1.10,  "a": "\\u0000"}'
    task_id = insert(project, "payload", ":text", text=text)

    assert project.sql("SELECT payload FROM queue WHERE id = :id", id=task_id) == [(text,)]


def test_an_id_is_never_reused(project):
    deleted = insert(project)
    project.sql("DELETE FROM queue WHERE id = :id", id=deleted)

    assert insert(project) > deleted


def test_an_id_has_64_bits(project, queue):
    assert queue.get(insert(project, "id", 2**40)).id == 2**40
