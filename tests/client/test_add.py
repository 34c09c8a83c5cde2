from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session

from queued import InvalidInput, Queue, TaskNotFound


@pytest.fixture(scope="module")
def project(module_project):
    module_project.queue.add("echo")  # creates the tables
    module_project.sql("CREATE TABLE orders (id integer)")
    return module_project


@pytest.fixture(autouse=True)
def empty_tables(project):
    project.sql("DELETE FROM queue")
    project.sql("DELETE FROM orders")


def count(project, table="queue"):
    return project.sql(f"SELECT count(*) FROM {table}")[0][0]


def nested(depth):
    return {"a": nested(depth - 1)} if depth > 1 else {}


def test_a_task_is_committed_with_its_defaults_when_add_returns(project, queue):
    task_id = queue.add("shop.label")

    assert project.sql(
        "SELECT id, model, status, run_category, priority, number_of_trials, run_at FROM queue"
    ) == [(task_id, "shop.label", "Pending", "default", 0, 0, None)]
    assert queue.get(task_id).payload == {}


def test_every_input_column_is_a_keyword(queue):
    tokyo = timezone(timedelta(hours=9))
    columns = {
        "run_category": "order:7",
        "meta_data": {"tenant": "é"},
        "priority": -3,
        "run_at": datetime(2100, 1, 2, 3, 4, 5, tzinfo=tokyo),
        "max_executions": 5,
        "timeout": 1.5,
        "deadline": datetime(2101, 1, 1, tzinfo=UTC),
        "unique_key": "label-7",
        "break_on_child_fail": True,
    }

    task = queue.get(queue.add("shop.label", {"order": 7}, **columns))

    assert {name: getattr(task, name) for name in columns} == columns
    assert task.payload == {"order": 7}


@pytest.mark.parametrize("delay", [600, "10m", timedelta(minutes=10)], ids=repr)
def test_delay_sets_run_at(queue, delay):
    task = queue.get(queue.add("echo", delay=delay))

    assert (task.run_at - task.created).total_seconds() == pytest.approx(600, abs=30)


def test_add_many_returns_the_ids_in_the_order_given(queue):
    ids = queue.add_many(
        {"model": "echo", "payload": {"n": n}} | ({"priority": 1} if n % 2 else {})
        for n in range(2500)
    )

    assert ids == sorted(set(ids))
    for n in (0, 1, 1234, 2499):
        task = queue.get(ids[n])
        assert (task.payload, task.priority) == ({"n": n}, n % 2)


def test_add_many_of_nothing_adds_nothing(queue):
    assert queue.add_many([]) == []


def test_add_many_adds_nothing_if_a_late_task_is_invalid(project, queue):
    with pytest.raises(InvalidInput):
        queue.add_many([*[{"model": "echo"}] * 12_000, {"model": "echo", "payload": [1]}])

    assert count(project) == 0


def test_add_many_adds_nothing_if_its_source_raises(project, queue):
    def tasks():
        yield from [{"model": "echo"}] * 12_000
        raise OSError("the file went away")

    with pytest.raises(OSError, match="went away"):
        queue.add_many(tasks())

    assert count(project) == 0


def test_add_many_names_an_unknown_column(queue):
    with pytest.raises(InvalidInput, match="prority"):
        queue.add_many([{"model": "echo", "prority": 1}])


@pytest.mark.parametrize("kind", ["connection", "session"])
@pytest.mark.parametrize(("ending", "kept"), [("commit", 1), ("rollback", 0)])
def test_tasks_share_the_fate_of_the_callers_transaction(project, queue, kind, ending, kept):
    with Session(project.engine) if kind == "session" else project.engine.connect() as mine:
        queue.add("echo", connection=mine)
        mine.execute(text("INSERT INTO orders VALUES (7)"))
        queue.add_many([{"model": "echo"}] * 2, connection=mine)
        assert count(project) == 0
        getattr(mine, ending)()

    assert (count(project, "orders"), count(project)) == (kept, 3 * kept)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"payload": [1]}, "object"),
        ({"payload": {"n": float("nan")}}, "NaN"),
        ({"payload": {"n": float("inf")}}, "Infinity"),
        ({"payload": {"n": object()}}, "object"),
        ({"payload": {"text": "x" * 8 * 2**20}}, "8 MiB"),
        ({"meta_data": {"text": "x" * 8 * 2**20}}, "8 MiB"),
        ({"payload": nested(101)}, "100"),
        ({"model": "m" * 256}, "255"),
        ({"model": ""}, "model"),
        ({"run_category": "c" * 256}, "255"),
        ({"run_category": "a\x00b"}, "run_category"),
        ({"priority": "high"}, "priority"),
        ({"priority": 2**70}, "priority"),
        ({"max_executions": -1}, "max_executions"),
        ({"timeout": -1}, "timeout"),
        ({"delay": "soon"}, "soon"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_bad_input_is_refused_by_name(project, queue, arguments, named):
    with pytest.raises(InvalidInput, match=named):
        queue.add(**{"model": "echo", **arguments})

    assert count(project) == 0


def test_input_at_the_limits_is_accepted(queue):
    task = queue.get(queue.add("é" * 255, nested(100), run_category="漢" * 255))

    assert (task.model, task.payload, task.run_category) == ("é" * 255, nested(100), "漢" * 255)


def test_threads_can_share_a_queue(project, queue):
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda n: queue.add("echo", {"n": n}), range(80)))

    assert len(ids) == count(project) == 80


def test_a_queue_can_use_the_applications_engine(project, queue):
    borrowed = Queue(project.engine)
    task_id = borrowed.add("echo", {"n": 1})
    borrowed.close()

    assert queue.get(task_id).payload == {"n": 1}


@pytest.mark.postgresql_only
def test_the_short_postgres_scheme_is_accepted(project, queue):
    other = Queue(project.database_url.replace("postgresql://", "postgres://"))
    task_id = other.add("echo")
    other.close()

    assert queue.get(task_id).model == "echo"


def test_get_names_a_task_that_does_not_exist(queue):
    with pytest.raises(TaskNotFound, match="987654"):
        queue.get(987654)
