"""The runbook's incident, with its commands run as written."""

import re

import pytest

from queued.domain.audit import local_user
from queued.reports.types import WaitingFor
from tests.features.cli.references import DOCS
from tests.support import manual
from tests.support.dashboard import Visitor, open_app
from tests.support.waiting import wait_until

SHOP = """
    import os
    from queued import service

    @service("shop.label")
    def label(payload):
        if not os.path.exists(os.path.join(os.path.dirname(__file__), "carrier.open")):
            raise ConnectionError("the carrier does not answer")

    @service("shop.notify", max_executions=1)
    def notify(payload):
        return payload["email"]
"""


def follow(project, *headings):
    for heading in headings:
        for block in manual.blocks("runbook.md", heading):
            manual.run_console(project, block)


@pytest.mark.servers_only
def test_the_incident_is_resolved_by_the_commands_on_the_page(project):
    project.configure(imports=[], defaults={"backoff": 0})
    project.configure(categories={"order:*": {"on_error": "hold"}})
    project.add_services(SHOP)
    queue, order = project.queue, {"payload": {"order": 18423}, "run_category": "order:18423"}
    queue.add_many({"model": "shop.label", "run_category": f"order:{n}"} for n in range(3099))
    queue.add_many({"model": "shop.notify", "run_category": "mail"} for _ in range(900))
    queue.add_many({"model": model, **order} for model in ("shop.notify", "shop.label"))
    # Only the two examples really fail, which saves time. The rest are made to match.
    failed = "UPDATE queue SET status = 'Error', number_of_trials = 1, finished = created, "
    project.sql(
        failed + "error_type = 'ConnectionError', error = 'carrier', holds = true WHERE id < 3099"
    )
    project.sql(failed + "error_type = 'KeyError' WHERE run_category = 'mail'")
    project.start()
    project.wait_for(3099, "Error", number_of_trials=10)
    project.wait_for(4000, "Error")

    follow(project, "See what is wrong")
    project.open_gate("carrier")
    follow(project, "Replay a group", "Find out why a task is not moving", "Give up on a task")
    wait_until(lambda: queue.count(status="Complete") == 3100, timeout=90, interval=0.2)
    follow(
        project, "Stop the damage", "When nothing runs", "Get alerted sooner", "Delete old tasks"
    )

    assert queue.get(4001).status == "Complete"
    assert [(group.model, group.count) for group in queue.errors()] == [("shop.notify", 900)]


def test_the_page_covers_every_reason_to_wait():
    reasons = re.findall(r"\w+", WaitingFor.__doc__.partition("one of:")[2])

    table = (DOCS / "runbook.md").read_text().partition("| Reason |")[2].partition("\n\n")[0]

    listed = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)

    assert sorted(listed) == sorted(reasons)


@pytest.mark.any_database
def test_the_nights_questions_are_answered_by_the_commands_and_the_dashboard(project):
    project.configure(schedules={"import": {"cron": "0 3 * * *", "model": "shop.import"}})
    project.add_services(
        """
        import logging, time
        from queued import service

        def fetch_page(number):
            logging.info("fetching page %d", number)
            time.sleep(600)

        @service("shop.import")
        def import_orders():
            fetch_page(7)
        """
    )
    queue = project.queue
    visitor = Visitor(open_app(queue))
    queue.run_schedule("import")
    queue.add("echo")
    project.start()
    wait_until(lambda: queue.logs(1))
    assert "behind task 1" in visitor.open("/tasks/find?q=default").text("#waiting")

    follow(project, "What did it print, and where was it?", "Who did that?")
    follow(project, "Did last night's import run?")

    assert "Cancelled" in visitor.open("/schedules").rows()[0][6]
    log = visitor.click("#1").text("#log")
    assert "fetching page 7" in log and "in fetch_page" in log
    assert visitor.rows("#audit")[0][1:] == [
        local_user(),
        "cancel",
        "task 1",
        "the partner is down",
    ]
