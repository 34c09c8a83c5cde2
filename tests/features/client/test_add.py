import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest

from queued import ConfigError, DatabaseError, InvalidInput, Queue, TaskNotFound
from tests.support.ports import free_port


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


def test_add_many_names_the_task_that_is_wrong(queue):
    with pytest.raises(InvalidInput, match="index 1: priority"):
        queue.add_many([{"model": "echo"}, {"model": "echo", "priority": "high"}])


@pytest.mark.parametrize("method", ["add_many", "add_stream"])
@pytest.mark.parametrize("given", [{"model": "echo"}, "echo", None, ["echo"]], ids=repr)
def test_bulk_adds_refuse_what_is_not_several_tasks(queue, method, given):
    with pytest.raises(InvalidInput, match="model"):
        getattr(queue, method)(given)


@pytest.mark.parametrize("method", ["add_many", "add_stream"])
def test_a_source_may_use_the_queue_and_reuse_its_mapping(queue, method):
    def tasks():
        task = {"model": "echo", "payload": {}}
        for n in range(700):
            task["payload"]["n"] = n
            yield task
        queue.add("other")

    getattr(queue, method)(tasks())

    assert [task.payload["n"] for task in queue.list(model="echo")] == list(range(700))
    assert queue.count(model="other") == 1


def test_add_many_stores_each_column_as_add_does(queue):
    text = 'é"\\\n\0\ud800😀'
    task = {
        "model": '{a,"b"}',
        "payload": {text: text},
        "run_category": "NULL",
        "run_at": datetime(2100, 1, 2, 3, 4, 5, 678000, tzinfo=UTC),
        "timeout": "250ms",
        "max_executions": 0,
        "break_on_child_fail": True,
    }
    alone = queue.get(queue.add(**task))

    together, plain = map(queue.get, queue.add_many([task, {"model": "echo"}]))

    assert [getattr(together, name) for name in task] == [getattr(alone, name) for name in task]
    assert together.payload == {text: text}
    assert (plain.run_category, plain.run_at, plain.break_on_child_fail) == ("default", None, False)


@pytest.mark.any_database
def test_add_stream_keeps_a_bounded_part_in_memory(project, queue):
    tasks = ({"model": "echo", "payload": {"text": f"{n:01000}"}} for n in range(20_000))
    tracemalloc.start()
    try:
        assert queue.add_stream(tasks) == 20_000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert count(project) == 20_000
    assert peak < 16_000_000


def test_add_stream_stops_at_the_bad_task_and_adds_nothing(project, queue):
    tasks = iter([*[{"model": "echo"}] * 5000, {"model": ""}, {"model": "unread"}])

    with pytest.raises(InvalidInput, match="model"):
        queue.add_stream(tasks)

    assert (list(tasks), count(project)) == ([{"model": "unread"}], 0)


def test_a_queue_connects_on_first_use_and_hides_the_password():
    queue = Queue(f"postgresql://queue:hunter2@127.0.0.1:{free_port()}/shop")

    with pytest.raises(DatabaseError, match="cannot reach") as refused:
        queue.add("echo")

    assert "hunter2" not in f"{refused.value} {queue!r} {queue.config!r}"


def test_a_schema_that_is_not_a_plain_name_is_refused():
    with pytest.raises(ConfigError, match="schema"):
        Queue("postgresql:///shop", schema='a"b')


@pytest.mark.parametrize("target", [None, Path("queue.db")])
def test_a_target_that_is_neither_url_nor_engine_is_refused(target):
    with pytest.raises(ConfigError, match="from_config"):
        Queue(target)


@pytest.mark.any_database
def test_data_given_as_a_keyword_is_pointed_to_the_payload(queue):
    with pytest.raises(InvalidInput, match="goes in the payload"):
        queue.add("echo", order=7)
