"""Unique keys, which no trigger enforces here."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from queued.store.backends.mysql.unique_keys import KeyClaim, settle
from tests.support.triggers import MESSAGE, refuse
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.mariadb_only, pytest.mark.also_on_mysql]

INSERT = "INSERT INTO queue (model, unique_key) VALUES ('echo', 'k')"


def insert(project):
    project.sql(INSERT)
    return project.sql("SELECT max(id) FROM queue")[0][0]


def test_of_plain_inserts_the_first_holds_the_key_and_the_rest_are_cancelled(project, queue):
    before = queue.add("echo")
    first, second = insert(project), insert(project)
    behind = queue.add("echo")

    assert queue.add("echo", unique_key="k") == first
    project.drain()

    assert project.starts() == [before, first, behind]
    duplicate = queue.get(second)
    assert (duplicate.status, duplicate.number_of_trials) == ("Cancelled", 0)
    assert f"held by task {first}" in duplicate.error
    assert queue.add("echo", unique_key="k") > behind


def test_plain_inserts_of_different_models_are_no_duplicates(project, queue):
    first = queue.add("other", unique_key="k", delay="1h")
    second = insert(project)

    project.drain()

    assert project.starts() == [second]
    assert queue.add("other", unique_key="k") == first


def test_a_duplicate_stays_one_though_the_holder_ends_before_the_check(project, queue):
    holder = queue.add("echo", unique_key="k")
    duplicate = insert(project)
    queue.cancel(holder)
    successor = insert(project)

    assert queue.add("echo", unique_key="k") == successor
    project.drain()

    assert project.starts() == [successor]
    assert queue.get(duplicate).status == "Cancelled"


def test_unique_for_outlasts_the_holder_for_plain_inserts_too(project, queue):
    holder = queue.add("echo", unique_key="k", unique_for="1h")
    project.sql("DELETE FROM queue")
    duplicate = insert(project)

    project.drain()

    assert queue.get(duplicate).status == "Cancelled"
    assert queue.add("echo", unique_key="k") == holder


def test_more_keys_than_one_check_takes_run_in_order_and_once(project, queue):
    queue.count()
    # In falling order of name, so that the first in line is checked last.
    rows = ", ".join(f"('echo', 'k{999 - n % 600}')" for n in range(1200))
    project.sql(f"INSERT INTO queue (model, unique_key) VALUES {rows}")

    project.drain()

    assert project.starts() == list(range(1, 601))
    assert queue.count(status="Cancelled") == 600


def test_a_key_that_an_open_transaction_is_taking_stalls_no_other(project, queue, producer):
    holder = queue.add("echo", unique_key="k", run_category="other", connection=producer)
    duplicate = insert(project)
    project.sql("INSERT INTO queue (model, unique_key, run_category) VALUES ('echo', 'free', 'b')")
    project.start()

    project.wait_for(duplicate + 1, "Complete")
    assert queue.get(duplicate).status == "Pending"
    producer.commit()

    project.wait_for(duplicate, "Cancelled")
    project.wait_for(holder, "Complete")


def test_an_old_snapshot_neither_misses_a_holder_nor_sees_a_finished_one(project, queue):
    finished = queue.add("echo", unique_key="old")
    with project.engine.connect() as producer:
        producer.exec_driver_sql("SELECT count(*) FROM queue")
        queue.cancel(finished)
        newer = queue.add("echo", unique_key="new")

        assert queue.add("echo", unique_key="new", connection=producer) == newer
        again = queue.add("echo", unique_key="old", connection=producer)
        assert again > newer
        assert queue.add("echo", unique_key="old", connection=producer) == again


def test_a_transaction_sees_the_key_of_its_own_plain_insert(queue, producer):
    holder = producer.exec_driver_sql(INSERT).lastrowid

    assert queue.add("echo", unique_key="k", connection=producer) == holder


def test_a_duplicate_in_an_open_transaction_blocks_nobody(project, queue, producer):
    holder = queue.add("echo", unique_key="k")
    assert queue.add("echo", unique_key="k", connection=producer) == holder
    producer.exec_driver_sql(INSERT)

    project.drain()

    assert queue.get(holder).status == "Complete"
    assert queue.add("echo", unique_key="k") > holder


def test_adds_that_wait_for_a_key_agree_when_its_taker_rolls_back(queue, producer, database_server):
    queue.add("echo", unique_key="k", connection=producer)
    waiting = "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'INSERT INTO queue_k%'"
    with ThreadPoolExecutor(3) as pool:
        adds = [pool.submit(queue.add, "echo", unique_key="k") for _ in range(3)]
        wait_until(lambda: len(database_server.sql(waiting)) == 3)
        producer.rollback()

        assert [each.result() for each in adds] == [task.id for task in queue.list()] * 3


def claim(task_id, created=None, held_until=None, finished=None):
    return KeyClaim("k", "m", task_id, created, held_until, finished is None, finished, read_at=100)


@pytest.mark.parametrize(
    ("claims", "holder", "duplicates"),
    [
        ([claim(1), claim(2, created=5)], 1, {2: 1}),
        ([claim(1, finished=4), claim(2, created=5), claim(3, created=6)], 2, {3: 2}),
        ([claim(1, finished=6), claim(2, created=5), claim(3, created=7)], 3, {2: 1}),
        ([claim(1, held_until=9, finished=4), claim(2, created=5)], 1, {2: 1}),
        ([claim(2, created=5), claim(3)], 3, {2: 3}),
    ],
)
def test_each_insert_is_judged_as_of_its_own_time(claims, holder, duplicates):
    last, found = settle(claims)

    assert (last.task_id, found) == (holder, duplicates)


def test_a_duplicate_that_cannot_be_cancelled_fails_alone(project, queue):
    queue.count()
    first, second = insert(project), insert(project)
    behind = queue.add("echo")
    refuse(project, "UPDATE", "NEW.status = 'Cancelled'")

    project.drain()

    assert project.starts() == [first, behind]
    assert (queue.get(second).status, MESSAGE in queue.get(second).error) == ("Error", True)
