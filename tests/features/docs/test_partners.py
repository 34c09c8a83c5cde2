"""docs/partners.md and its example do what they say."""

import pytest

from tests.support.examples import start_example
from tests.support.manual import blocks, run_console, stale_excerpts
from tests.support.waiting import wait_until

pytestmark = pytest.mark.any_database


def test_the_walk_through_runs(project, queue):
    assert stale_excerpts("partners.md") == []
    marketplace = start_example(project, "marketplace", "marketplace.py", "MARKETPLACE_URL")

    for block in blocks("partners.md", language="console"):
        run_console(project, block)

    assert [task.id for task in queue.list(status="Error")] == [8]
    assert queue.count(status="Complete") == 499
    assert marketplace.stdout.count("took") < 12


def test_a_quota_that_is_too_high_costs_no_trial(project):
    marketplace = start_example(project, "marketplace", "marketplace.py", "MARKETPLACE_URL")
    queue = project.queue
    queue.set_limit("marketplace", rate="100/s")
    update = {"model": "stock.push", "payload": {"sku": "A1", "count": 1}, "max_executions": 1}
    queue.add_many(update | {"run_category": f"sku:{n}"} for n in range(800))

    project.start()

    wait_until(lambda: queue.count(status="Complete") == 800, timeout=60)
    assert "429" in marketplace.stderr
