"""No debounced add waits for another transaction, and a burst still ends as one run.

All calls are made on one thread, so an add that waited would never return.
"""

import contextlib

import pytest

from queued import Processor
from queued.testing import drain

pytestmark = [pytest.mark.servers_only, pytest.mark.also_on_mysql]

LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]


@pytest.fixture
def begin(project):
    """Open an application's transaction, which has taken its snapshot."""
    project.sql("CREATE TABLE IF NOT EXISTS products (id INTEGER PRIMARY KEY, price INTEGER)")
    project.sql("DELETE FROM products")
    project.sql("INSERT INTO products VALUES (1, 0), (2, 0)")
    with contextlib.ExitStack() as stack:

        def begin(level=None):
            connection = stack.enter_context(project.engine.connect())
            if level:
                connection.execution_options(isolation_level=level)
            connection.exec_driver_sql("SELECT price FROM products WHERE id = 0")
            return connection

        yield begin


def start_due(queue):
    """Run what can start. A cycle that waited for a lock would raise Conflict."""
    drain(queue, skip_delays=False)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("has_holder", [False, True])
def test_overlapping_adds_end_as_one_run(queue, add, ran, begin, level, has_holder):
    ids = [add(0, "1h")] if has_holder else []
    transactions = [begin(level) for _ in range(6)]
    ids += [add(n, "1h", connection=each) for n, each in enumerate(transactions, start=1)]
    ids.append(add(7, "1h"))
    queue.add("index", {"n": -1})
    for each in reversed(transactions):
        each.commit()
    ids.append(add(8, "1h"))

    drain(queue)

    assert ran == [-1, 8]
    assert all(queue.get(task_id).final for task_id in ids)


def test_adds_do_not_deadlock_with_the_applications_rows(queue, add, ran, begin):
    both, second = begin("READ COMMITTED"), begin("READ COMMITTED")
    both.exec_driver_sql("UPDATE products SET price = 1 WHERE id = 1")
    add(1, connection=both)
    second.exec_driver_sql("UPDATE products SET price = 2 WHERE id = 2")
    add(2, connection=second)
    second.commit()
    both.exec_driver_sql("UPDATE products SET price = 3 WHERE id = 2")
    add(3, connection=both)
    both.commit()

    drain(queue)

    assert ran == [3]


def test_batches_of_debounced_adds_in_opposite_orders(queue, ran, begin):
    def add_many(n, keys, connection):
        options = {"model": "index", "payload": {"n": n}, "debounce": 0}
        queue.add_many([{"unique_key": key, **options} for key in keys], connection=connection)

    add_many(1, "ab", None)
    first, second = begin(), begin()
    add_many(2, "ab", first)
    add_many(3, "ba", second)
    add_many(4, "ab", None)
    first.commit()
    second.commit()
    drain(queue)

    assert ran == [4, 4]


def test_an_add_that_commits_after_a_later_one_has_run_still_runs(queue, add, ran, begin):
    slow = begin()
    add(1, connection=slow)
    add(2)
    start_due(queue)
    slow.commit()
    start_due(queue)

    assert ran == [2, 1]


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_an_older_payload_never_runs_after_a_newer_one(queue, add, ran, begin, end):
    add(1)
    mine = begin()
    add(2, connection=mine)
    add(3)
    start_due(queue)
    getattr(mine, end)()
    start_due(queue)

    assert ran == [3]


@pytest.mark.parametrize("state", ["due", "ready", "overdue"])
def test_an_open_add_holds_up_no_cycle(queue, add, ran, begin, state):
    add(1, deadline="2020-01-01T00:00Z" if state == "overdue" else None)
    if state == "ready":
        with Processor(queue, categories=["elsewhere"]) as processor:
            assert processor.get_task() is None
    mine = begin()
    add(2, connection=mine)
    queue.add("index", {"n": 0})

    start_due(queue)
    assert ran[-1] == 0
    mine.commit()
    start_due(queue)

    assert ran[-1] == 2


def test_a_merged_burst_keeps_its_place_in_line(queue, add, ran, begin):
    add(1)
    queue.add("index", {"n": 0})
    with Processor(queue, categories=["elsewhere"]) as processor:
        assert processor.get_task() is None
    mine = begin()
    add(2, connection=mine)
    mine.commit()
    drain(queue)

    assert ran == [2, 0]


def test_overlapping_adds_do_not_postpone_a_burst_past_its_most(project, queue, add, ran, begin):
    add(1, "1h", debounce_max="5m")
    project.sql("UPDATE queue SET created = '2020-01-01 00:00:00'")
    first, second = begin(), begin()
    add(2, "1h", debounce_max="5m", connection=first)
    add(3, "1h", debounce_max="5m", connection=second)
    first.commit()

    start_due(queue)

    assert ran == [2]


def test_a_cleanup_does_not_wait_for_an_open_add(project, queue, add, begin):
    queue.add("index", unique_key="product:7")
    project.sql("DELETE FROM queue")
    mine = begin()
    task_id = add(1, connection=mine)

    queue.cleanup("1d")
    mine.commit()

    assert project.sql("SELECT task_id FROM queue_keys") == [(task_id,)]
