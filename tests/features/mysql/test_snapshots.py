"""No call rolls the application's transaction back, though MariaDB isolates its snapshot."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.locks import lock_waits
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.mariadb_only, pytest.mark.also_on_mysql]

UNIQUE = {"model": "echo", "unique_key": "k"}
# What happens since the snapshot, and the call that follows in the transaction.
CALLS = {
    "a freed key": (
        lambda queue, _: queue.cancel(queue.add(**UNIQUE)),
        lambda queue, _, **mine: queue.add(**UNIQUE, **mine),
    ),
    "a batch": (
        lambda queue, _: queue.cancel(queue.add(**UNIQUE)),
        lambda queue, _, **mine: queue.add_many([UNIQUE, UNIQUE | {"unique_key": "j"}], **mine),
    ),
    "a debounced add": (
        lambda queue, _: queue.add(**UNIQUE, debounce=60),
        lambda queue, _, **mine: queue.add(**UNIQUE, debounce=60, **mine),
    ),
    "retry": (
        lambda queue, ids: queue.edit(lambda _: {"n": 1}, ids["cancelled"]),
        lambda queue, ids, **mine: queue.retry(ids["cancelled"], **mine).ids,
    ),
    "cancel": (
        lambda queue, ids: queue.edit(lambda _: {"n": 1}, ids["pending"]),
        lambda queue, ids, **mine: queue.cancel(ids["pending"], **mine).ids,
    ),
    "signal": (
        lambda queue, _: queue.signal("paid"),
        lambda queue, _, **mine: not queue.signal("paid", **mine),
    ),
    "schedule": (
        lambda queue, _: queue.schedule("a", "0 1 * * *", "echo"),
        lambda queue, _, **mine: [queue.schedule("a", "0 2 * * *", "echo", **mine)],
    ),
    "unschedule": (
        lambda queue, _: queue.schedule("a", "0 1 * * *", "echo"),
        lambda queue, _, **mine: queue.unschedule("a", **mine),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_on_rows_that_have_changed_since_the_snapshot(project, queue, database, name):
    meanwhile, call = CALLS[name]
    ids = {"cancelled": queue.add("echo"), "pending": queue.add("echo")}
    queue.cancel(ids["cancelled"])
    project.sql("CREATE TABLE orders (id INTEGER)")
    with project.engine.begin() as mine:
        if database == "mariadb":
            assert mine.exec_driver_sql("SELECT @@innodb_snapshot_isolation").scalar()
        mine.exec_driver_sql("SELECT count(*) FROM queue")
        mine.exec_driver_sql("INSERT INTO orders VALUES (7)")
        meanwhile(queue, ids)

        assert call(queue, ids, connection=mine)

    assert project.sql("SELECT id FROM orders") == [(7,)]


@pytest.mark.parametrize("name", ["signal", "schedule"])
def test_transactions_that_wait_for_a_name_go_on_when_its_taker_rolls_back(
    project, queue, producer, name
):
    def call(connection):
        if name == "signal":
            return queue.signal("paid", connection=connection)
        return queue.schedule("a", "0 1 * * *", "echo", connection=connection)

    def call_in_transaction():
        with project.engine.begin() as mine:
            return call(mine)

    call(producer)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(call_in_transaction) for _ in range(3)]
        wait_until(lambda: lock_waits(project) == 3)
        producer.rollback()
        results = [each.result() for each in calls]

    assert (sum(results) if name == "signal" else len(queue.schedules())) == 1
