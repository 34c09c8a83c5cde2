"""Names, text, times and sizes, whatever the server's or the session's settings."""

from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy

from queued import DatabaseError, Queue

pytestmark = [pytest.mark.mariadb_only, pytest.mark.also_on_mysql]

NAMES = [
    "a",
    "A",
    "á",
    "a ",
    "a\t",
    "한",
    "ß",
    "ss",
    "😀",
    "😁",
    "it's \\ 100% %s %(x)s",
    "é" * 255,
]
MIB = 1024 * 1024


def test_names_are_compared_exactly(project, queue):
    ids = [queue.add("echo", run_category=name, unique_key=name) for name in NAMES]
    queue.pause("a")

    project.drain()

    assert [[task.id for task in queue.list(category=name)] for name in NAMES] == [[i] for i in ids]
    assert sorted(project.starts()) == ids[1:]
    assert queue.count(model="ECHO") == 0


@pytest.mark.parametrize(
    "setting",
    [
        "NAMES latin1",
        "NAMES utf8mb3",
        "NAMES gbk",
        "sql_mode = 'NO_BACKSLASH_ESCAPES,ANSI'",
        "sql_mode = '', time_zone = '-08:00', auto_increment_increment = 1",
    ],
)
def test_an_applications_settings_change_nothing(queue, producer, setting):
    producer.exec_driver_sql(f"SET {setting}")
    payload = {"names": NAMES, "long": "縗' \\" * 2000}
    at = datetime(2100, 7, 1, 12, 0, 0, 250_000, UTC)
    tasks = [{"model": "echo", "payload": payload, "run_category": n, "run_at": at} for n in NAMES]

    ids = queue.add_many([*tasks, tasks[0] | {"unique_key": "😀"}], connection=producer)
    producer.commit()

    for task, name in zip(map(queue.get, ids), [*NAMES, NAMES[0]], strict=True):
        assert (task.run_category, task.payload, task.run_at) == (name, payload, at)
        assert abs(task.created - datetime.now(UTC)) < timedelta(minutes=5)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("run_category", "repeat('x', 256)"),
        ("run_category", "repeat('x', 300)"),
        ("run_category", "''"),
        ("run_category", "concat('a', char(0))"),
        ("run_category", "_utf8mb4 X'61EDA080'"),  # An encoded surrogate.
        ("payload", "_utf8mb4 X'61EDA080'"),
        ("run_at", "'next week'"),
        ("run_at", "'2030-00-10'"),
    ],
)
def test_a_producer_outside_strict_mode_cannot_store_what_is_invalid(producer, column, value):
    producer.exec_driver_sql("SET sql_mode = ''")

    with pytest.raises(sqlalchemy.exc.DBAPIError, match=f"queue_valid_{column}|Invalid utf8mb4"):
        producer.exec_driver_sql(f"INSERT INTO queue (model, {column}) VALUES ('echo', {value})")


def test_the_largest_payload_fits_the_default_packet_even_if_it_is_all_quotes(project, queue):
    payload = {"text": "'" * (8 * MIB - 20)}
    task_id = queue.add("echo", payload)

    project.drain()

    assert queue.get(task_id).result == payload


def test_ids_are_right_where_they_step_by_more_than_one(project, database_server):
    database_server.sql("SET GLOBAL auto_increment_increment = 3")
    try:
        with Queue(project.database_url) as queue:
            ids = queue.add_many({"model": "echo", "payload": {"n": n}} for n in range(5))
    finally:
        database_server.sql("SET GLOBAL auto_increment_increment = 1")

    assert [project.queue.get(task_id).payload["n"] for task_id in ids] == list(range(5))


@pytest.fixture
def small_packets(database_server):
    ((usual,),) = database_server.sql("SELECT @@global.max_allowed_packet")
    database_server.sql(f"SET GLOBAL max_allowed_packet = {MIB}")
    yield
    database_server.sql(f"SET GLOBAL max_allowed_packet = {usual}")


def test_a_payload_above_the_packet_size_is_refused_and_nothing_stored(small_packets, project):
    queue = project.queue
    large = {"model": "echo", "payload": {"text": "x" * MIB}}
    many = [{"model": "echo", "payload": {"text": "x" * 1000}}] * 2500

    with project.engine.begin() as mine:
        for connection in None, mine:
            for tasks in [large], [*many, large], [large | {"unique_key": "k"}]:
                with pytest.raises(DatabaseError, match="max_allowed_packet"):
                    queue.add_many(tasks, connection=connection)
            with pytest.raises(DatabaseError, match="max_allowed_packet"):
                queue.add(**large, connection=connection)

    assert queue.count() == 0
    assert len(queue.add_many(many)) == queue.count() == 2500
    assert "max_allowed_packet" in project.invoke("doctor").stdout


def test_a_result_above_the_packet_size_is_lost_without_a_second_trial(small_packets, project):
    project.add_services(
        """
        from queued import service

        service("large", max_executions=1)(lambda payload: "x" * payload["size"])
        """
    )
    queue = project.queue
    ids = queue.add_many({"model": "large", "payload": {"size": n}} for n in (1, MIB, MIB // 2))

    project.drain()

    assert [queue.get(task_id).status for task_id in ids] == ["Complete"] * 3
    assert [queue.get(task_id).result_lost for task_id in ids] == [False, True, False]
    assert "max_allowed_packet" in queue.get(ids[1]).error
