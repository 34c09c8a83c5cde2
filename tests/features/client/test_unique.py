import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from queued import InvalidInput
from tests.support.locks import lock_waits
from tests.support.waiting import wait_until


def test_a_twin_is_discarded(queue):
    holder = queue.add("echo", {"n": 1}, unique_key="k")

    assert queue.add("echo", {"n": 2}, unique_key="k") == holder
    assert [(task.id, task.payload) for task in queue.list()] == [(holder, {"n": 1})]


@pytest.mark.also_on_mysql
def test_each_model_has_its_own_keys(project, queue):
    models = ["echo", "other", "Echo", "echo "]
    project.sql("INSERT INTO queue (model, unique_key) VALUES ('other', 'k')")
    ids = [queue.add(model, unique_key="k", unique_for="1h") for model in models]

    assert [queue.get(task_id).model for task_id in ids] == models
    assert queue.add_many({"model": model, "unique_key": "k"} for model in models) == ids
    project.sql(f"DELETE FROM queue WHERE id = {ids[0]}")
    assert queue.add("echo", unique_key="k") == ids[0]
    assert queue.add("fifth", unique_key="k") > max(ids)


@pytest.mark.servers_only
@pytest.mark.also_on_mysql
def test_an_open_add_delays_only_its_own_key_and_model(project, queue):
    def tasks(model, keys):
        return [{"model": model, "unique_key": key} for key in keys]

    with project.engine.connect() as mine, ThreadPoolExecutor() as pool:
        holder = queue.add("echo", unique_key="b", connection=mine)
        waiting = pool.submit(queue.add_many, tasks("echo", "ab"))
        wait_until(lambda: lock_waits(project) == 1)

        assert len(set(queue.add_many(tasks("other", "ab") + tasks("echo", "cd")))) == 4
        mine.commit()
        assert waiting.result()[1] == holder


@pytest.mark.servers_only
@pytest.mark.also_on_mysql
@pytest.mark.parametrize("was_used", [False, True])
def test_transactions_that_wait_for_a_key_agree_when_its_taker_rolls_back(project, queue, was_used):
    def add_in_transaction():
        with project.engine.begin() as mine:
            return queue.add("echo", unique_key="k", connection=mine)

    if was_used:
        queue.cancel(queue.add("echo", unique_key="k"))
    with ThreadPoolExecutor() as pool, project.engine.connect() as first:
        queue.add("echo", unique_key="k", connection=first)
        adds = [pool.submit(add_in_transaction) for _ in range(3)]
        wait_until(lambda: lock_waits(project) == 3)
        first.rollback()

        assert [each.result() for each in adds] == [t.id for t in queue.list(status="Pending")] * 3


@pytest.mark.postgresql_only
def test_serializable_transactions_with_different_keys_both_commit(project, queue):
    engine = project.engine.execution_options(isolation_level="SERIALIZABLE")
    with engine.begin() as first, engine.begin() as second:
        for n, connection in enumerate([first, second] * 2):
            queue.add("echo", unique_key=f"k{n}", connection=connection)

    assert queue.count() == 4


@pytest.mark.without_mariadb  # See tests/features/mysql/test_unique_keys.py.
def test_a_plain_insert_takes_and_respects_a_key(project, queue):
    for _ in range(2):
        project.sql("INSERT INTO queue (model, unique_key) VALUES ('echo', 'k')")

    assert [task.id for task in queue.list()] == [queue.add("echo", unique_key="k")]


def test_twins_within_one_batch_get_the_firsts_id(queue):
    a, plain, b, duplicate = queue.add_many(
        {"model": "echo", "unique_key": key} for key in ("a", None, "b", "a")
    )

    assert a == duplicate < plain < b
    assert queue.count() == 3


def test_a_key_is_free_once_its_task_is_final_and_a_replay_does_not_take_it(queue):
    first = queue.add("echo", unique_key="k")
    queue.cancel(first)
    queue.retry(first)

    second = queue.add("echo", unique_key="k")

    assert second != first
    assert queue.add("echo", unique_key="k") == second


def test_a_replay_does_not_disturb_the_keys_new_holder(queue):
    first = queue.add("echo", unique_key="k")
    queue.cancel(first)
    second = queue.add("echo", unique_key="k")

    assert queue.retry(first).ids == [first]
    assert queue.add("echo", unique_key="k") == second


def test_unique_for_outlasts_the_task_and_its_deletion(project, queue):
    first = queue.add("echo", unique_key="k", unique_for="1h")
    queue.cancel(first)
    project.sql("UPDATE queue SET created = '2020-01-01', finished = '2020-01-01'")
    assert queue.cleanup("1d") == 1

    assert queue.add("echo", unique_key="k") == first
    assert queue.count() == 0


def test_unique_for_ends_but_never_before_the_task(queue):
    unfinished = queue.add("echo", unique_key="unfinished", unique_for="50ms")
    finished = queue.add("echo", unique_key="finished", unique_for="50ms")
    queue.cancel(finished)

    wait_until(lambda: queue.add("echo", unique_key="finished") != finished)

    assert queue.add("echo", unique_key="unfinished") == unfinished


def test_unique_for_needs_a_key(queue):
    with pytest.raises(InvalidInput, match="unique_key"):
        queue.add("echo", unique_for=5)


def test_a_rolled_back_task_holds_no_key(project, queue):
    with project.engine.connect() as mine:
        queue.add("echo", {"n": 1}, unique_key="k", connection=mine)

    assert queue.get(queue.add("echo", unique_key="k")).payload == {}


def test_concurrent_adds_agree_on_one_holder(queue):
    with ThreadPoolExecutor(6) as pool:
        for round_ in range(1, 6):
            holders = set(pool.map(lambda _: queue.add("echo", unique_key="k"), range(12)))

            assert (len(holders), queue.count()) == (1, round_)
            queue.cancel(holders)


@pytest.mark.also_on_mysql
@pytest.mark.parametrize("in_transaction", [False, True])
def test_concurrent_batches_with_the_same_keys_in_any_order_agree(project, queue, in_transaction):
    def add_shuffled(seed):
        keys = random.Random(seed).sample([f"k{n}" for n in range(30)], 30)
        tasks = [{"model": "echo", "unique_key": key} for key in keys]
        with project.engine.begin() if in_transaction else nullcontext() as mine:
            ids = queue.add_many(tasks, connection=mine)
        return dict(zip(keys, ids, strict=True))

    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(add_shuffled, range(6)))

    assert answers == [{task.unique_key: task.id for task in queue.list()}] * 6
