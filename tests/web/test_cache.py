import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from queued.web.cache import LONGEST_KEPT, Cache


class Database:
    """A clock, and a query that moves it."""

    def __init__(self, cost):
        self.cost, self.now, self.reads = cost, 0, 0

    def read(self):
        self.now += self.cost
        self.reads += 1
        return self.reads

    def slowed(self, query):
        return lambda *args, **options: self.read() and query(*args, **options)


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


@pytest.mark.any_database
def test_pages_keep_costly_counts_until_a_change_is_made(queue, visitor, monkeypatch):
    database = Database(cost=1)
    visitor.client.application.extensions["cache"] = Cache(lambda: database.now)
    for name in "status", "errors":
        monkeypatch.setattr(queue, name, database.slowed(getattr(queue, name)))

    for address in ["/", "/?period=day", "/errors", "/metrics"] * 2:
        visitor.open(address)
    assert database.reads == 3

    visitor.open("/pause?category=a").confirm()
    assert visitor.text("#pauses .row") == "Paused Resume a"


@pytest.mark.sqlite_only
def test_the_time_spent_creating_the_tables_does_not_keep_a_new_queue_empty(project, visitor):
    file = Path(project.database_url.removeprefix("sqlite:///"))

    def clock():
        """Creating the database takes one second, and nothing else takes any time."""
        return 1.0 if file.exists() else 0.0

    visitor.client.application.extensions["cache"] = Cache(clock)
    visitor.open("/")

    project.queue.add("echo")

    assert visitor.open("/").texts(".tile")[0] == "Pending 1"
