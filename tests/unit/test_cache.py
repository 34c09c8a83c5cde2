import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from queued.web.context import LONGEST_KEPT, Cache


class Database:
    """A clock, and a query that moves it."""

    def __init__(self, cost):
        self.cost = cost
        self.now = 0
        self.reads = 0

    def read(self):
        self.now += self.cost
        self.reads += 1
        return self.reads


@pytest.mark.parametrize("cost", [0.01, 1, 5])
def test_however_often_it_is_asked_a_report_takes_a_small_share_of_the_time(cost):
    database = Database(cost)
    cache = Cache(lambda: database.now)

    while database.now < 2000 * cost:
        cache.get("status", database.read)
        database.now += cost

    assert 0.02 < database.reads * cost / database.now < 0.03


def test_a_query_that_hung_is_not_kept_in_proportion():
    database = Database(cost=600)
    cache = Cache(lambda: database.now)
    cache.get("status", database.read)

    database.now += LONGEST_KEPT

    assert cache.get("status", database.read).value == 2


def test_visitors_at_the_same_moment_share_one_reading():
    database, together = Database(cost=1), threading.Barrier(8)
    cache = Cache(lambda: database.now)

    def slow_read():
        threading.Event().wait(0.05)
        return database.read()

    def visit(_):
        together.wait()
        return cache.get("status", slow_read).value

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(visit, range(8))) == {1}


def test_a_failure_is_not_kept():
    cache = Cache()
    with pytest.raises(ZeroDivisionError):
        cache.get("status", lambda: 1 / 0)

    assert cache.get("status", lambda: 7).value == 7
