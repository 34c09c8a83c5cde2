from pathlib import Path

import pytest

from queued.web.context import Cache
from tests.support.clock import Clock


@pytest.mark.any_database
def test_pages_keep_costly_counts_until_a_change_is_made(queue, visitor, monkeypatch):
    clock = Clock()
    reads = []

    def taking_a_second(query):
        def read(*args, **options):
            clock.now += 1
            reads.append(query)
            return query(*args, **options)

        return read

    visitor.client.application.extensions["cache"] = Cache(clock)
    for name in "status", "errors":
        monkeypatch.setattr(queue, name, taking_a_second(getattr(queue, name)))

    for address in ["/", "/?period=day", "/errors", "/metrics"] * 2:
        visitor.open(address)
    assert len(reads) == 3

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
