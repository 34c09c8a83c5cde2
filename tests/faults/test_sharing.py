"""Several processors on one database."""

import sys

import pytest

from tests.faults.hosts import live_processors, start
from tests.support.waiting import wait_until

pytestmark = pytest.mark.servers_only

SERVICES = """
    import time

    from queued import service

    @service("busy")
    def busy(payload):
        time.sleep(0.05)
"""
# The command, with a search that pauses for a day at the first category that it cannot take.
PAUSING_FOR_GOOD = """
from unittest.mock import patch

from queued.cli import main
from queued.processor.dispatch import search

patch.multiple(search, _FREE_SECONDS=0, _WASTED_SHARE=1e-10, _LONGEST_PAUSE=86_400).start()
main()
"""
CATEGORIES = 4
_LATEST = "SELECT processor_id FROM queue WHERE status = 'Complete' ORDER BY finished DESC LIMIT 40"


def test_busy_categories_spread_over_processors_as_they_come_and_go(project, queue):
    project.add_services(SERVICES)
    # One processor has workers enough for all, so it gives categories up only to be fair.
    project.configure(processor={"workers": CATEGORIES, "lease": "10s"})
    queue.add_many({"model": "busy", "run_category": f"c{n % CATEGORIES}"} for n in range(8000))

    def share(name):
        return project.sql(_LATEST).count((name,)) / 40

    first = start(project, "first")
    wait_until(lambda: share("first") == 1, "the first to run everything")
    start(project, "second")
    wait_until(lambda: 0.4 <= share("second") <= 0.6, "an even spread")
    # Not just in passing, on the way to the other extreme.
    done = "SELECT count(*) FROM queue WHERE status = 'Complete'"
    later = project.sql(done)[0][0] + 80
    wait_until(lambda: project.sql(done)[0][0] > later)
    assert 0.2 <= share("second") <= 0.8

    assert first.stop() == 0
    wait_until(lambda: share("second") == 1, "the second to run everything")
    assert live_processors(project) == ["second"]
    assert project.sql("SELECT max(number_of_trials) FROM queue") == [(1,)]


def test_a_new_processor_takes_about_half_of_the_busy_shared_categories(project, queue):
    project.add_services(SERVICES.replace('"busy"', '"busy", shared=True').replace("0.05", "0.5"))
    project.configure(processor={"workers": 1, "shared_workers": 1, "tasks_per_worker": 40})
    # With many more categories, an offer could end before a slow machine has listed them.
    queue.add_many({"model": "busy", "run_category": f"c{n % 40}"} for n in range(4000))

    def lanes():
        return {each.name: each.lanes for each in queue.status().processors}

    start(project, "first")
    wait_until(lambda: lanes() == {"first": 40}, "the first to run everything")
    start(project, "second")

    wait_until(lambda: 16 <= lanes()["second"] <= 24, "an even spread")


def test_an_offer_ends_the_pause_of_a_peers_search(project, queue):
    project.add_services(SERVICES)
    project.configure(processor={"workers": CATEGORIES})
    queue.add_many({"model": "busy", "run_category": f"c{n % CATEGORIES}"} for n in range(8000))
    start(project, "first")
    wait_until(lambda: queue.status().processors[0].lanes == CATEGORIES, "the first to be busy")

    project.spawn("-c", PAUSING_FOR_GOOD, "processor", "--name", "second", program=sys.executable)

    wait_until(lambda: ("second",) in project.sql(_LATEST), "the second to run a task")


def test_processors_whose_category_settings_differ_say_which(project):
    project.configure(categories={"order:*": {"on_error": "hold"}, "mail": {"concurrency": 2}})
    first = start(project, "first", lease=5)
    project.configure(categories={"mail": {"concurrency": 8}})
    second = start(project, "second", lease=5)

    for processor, other in (second, "first"), (first, "second"):
        warning = processor.wait_for_log("settings differ", level="warning")
        assert other in str(warning)
        assert "categories.mail" in str(warning)
        assert "order" not in str(warning)
    assert len(second.logs("settings differ")) == 1


def test_a_second_processor_passes_a_tree_that_stays_on_the_first(project):
    project.add_services(
        """
        from queued import current_task, service

        @service("parent")
        def parent(payload):
            for _ in range(80):
                current_task().add_child("block")
        """
    )
    project.configure(processor={"workers": 2}, categories={"default": {"concurrency": 8}})
    queue = project.queue
    parent = queue.add("parent")
    start(project, "first")
    wait_until(lambda: len(project.starts()) == 2)
    others = queue.add_many([{"model": "echo"}] * 5)

    start(project, "second")

    for task_id in others:
        project.wait_for(task_id, "Complete", processor_id="second")
    assert {child.processor_id for child in queue.list(parent=parent)} == {"first", None}
