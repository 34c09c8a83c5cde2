"""The settings of a PostgreSQL database or role do not change what queued does."""

from datetime import UTC, datetime, timedelta

import psycopg
import pytest

pytestmark = pytest.mark.postgresql_only

UNUSUAL = {
    "DateStyle": "German, DMY",
    "TimeZone": "Asia/Kolkata",
    "IntervalStyle": "sql_standard",
    "client_encoding": "LATIN1",
    "standard_conforming_strings": "off",
    "backslash_quote": "off",
    "extra_float_digits": "-15",
    "array_nulls": "off",
    "transform_null_equals": "on",
    "default_transaction_isolation": "serializable",
}
NAME = "it's \\ 100%_😀"
INSTANT = datetime(2100, 2, 1, 12, 0, 0, 123_456, UTC)


@pytest.fixture(autouse=True)
def _unusual_database(postgres, database_url):
    for name, value in UNUSUAL.items():
        postgres.sql(f"ALTER DATABASE {database_url.rpartition('/')[2]} SET {name} = '{value}'")


def test_tasks_run_and_keep_their_names_and_times(project, queue):
    late = queue.add("echo", run_at=INSTANT, unique_key=NAME, unique_for="1h")
    ids = queue.add_many([{"model": "echo", "payload": {"n": NAME}, "run_category": NAME}] * 2)

    project.drain()

    assert [task.result for task in queue.list(category=NAME)] == [{"n": NAME}] * 2
    assert queue.get(late).run_at == INSTANT
    assert queue.add("echo", unique_key=NAME) == late
    assert abs(queue.get(ids[0]).finished - datetime.now(UTC)) < timedelta(minutes=5)


def test_an_old_table_is_imported(project, queue):
    project.sql("CREATE TABLE jobs (id int, model text, payload text, run_at timestamptz)")
    project.sql(f"INSERT INTO jobs VALUES (1, 'echo', '{{}}', '{INSTANT}')")

    columns = ["--column=model=model", "--column=run_at=run_at", "--column=status="]
    project.invoke("db", "import", "jobs", "--timezone", "UTC", *columns)

    assert [task.run_at for task in queue.list()] == [INSTANT]


def test_an_applications_connection_keeps_its_settings(project, queue):
    with psycopg.connect(project.database_url) as mine:
        mine.execute("SET extra_float_digits = 0")
        read = "SELECT name, setting FROM pg_settings ORDER BY name"
        before = mine.execute(read).fetchall()

        late = queue.add("echo", {"n": "é"}, run_at=INSTANT, connection=mine)
        cancelled = queue.add("echo", connection=mine)
        queue.cancel(cancelled, connection=mine)

        assert mine.execute(read).fetchall() == before

    assert (queue.get(late).payload, queue.get(late).run_at) == ({"n": "é"}, INSTANT)
    assert abs(queue.get(cancelled).finished - datetime.now(UTC)) < timedelta(minutes=5)
