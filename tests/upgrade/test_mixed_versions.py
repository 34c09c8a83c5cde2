"""The released code and this code on one database, before and after its upgrade."""

import itertools
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from queued.model.rules import Rules
from tests.support.project import QUEUE, REPOSITORY
from tests.upgrade.contents import columns, rows, table_names

pytestmark = pytest.mark.without_mariadb  # The release does not run on it.

SERVICES = """
    import queued
    from probes import note
    from queued import service

    @service("locate")
    def locate(payload):
        note("start")
        note("end")
        return queued.__file__

    @service("parent")
    class Parent:
        def run(self, task):
            for category in task.payload["categories"]:
                task.add_child("echo", run_category=category)

        def child_tasks_completed(self, task):
            note("children done")
"""

# Every setting that is stored in the rules belongs here, so that the release is made to read it.
SETTINGS = {
    "defaults": {"backoff": "1h"},
    "limits": {"partner": {"rate": "1000/s"}},
    "categories": {"held": {"on_error": "hold"}, "partner": {"limit": "partner"}},
    "schedules": {"yearly": {"cron": "0 0 1 1 *", "model": "echo"}},
}
# The release refuses these keys in its own file, so it meets them only in the stored rules.
NEWER_SETTINGS = {
    "categories": {"partner": {"shared": True, "rank": 5}, "narrow": {"limit": "narrow"}},
    "limits": {"partner": {"per": "category"}, "narrow": {"running": 2}},
}

# Uses all that the release offers: the client, an in-process processor, the command line and the
# dashboard. Either version runs it.
TOUR = """
    import asyncio

    from click.testing import CliRunner

    from queued import AsyncQueue, Processor, Queue
    from queued.cli import main
    from queued.web import create_app

    queue = Queue.from_config()
    echo = queue.add("echo", {"n": 1}, unique_key="once", run_category="partner")
    assert queue.add("echo", unique_key="once") == echo
    failing, parent = queue.add_many([
        {"model": "fail", "max_executions": 1, "run_category": "held"},
        {"model": "parent", "payload": {"categories": ["a", "b"]}},
    ])
    with Processor(queue) as processor:
        while task := processor.get_task():
            processor.execute(task)
    assert queue.wait(echo, timeout=0) == {"n": 1}
    assert queue.get(parent).status == "Complete"
    assert [trial.error_type for trial in queue.history(failing)] == ["ValueError"]
    waiting = asyncio.run(AsyncQueue.from_config().add("echo", run_category="partner"))
    queue.publish("order.placed", {})

    pages = ["/", "/tasks", f"/tasks/{waiting}", f"/tasks/{parent}", "/errors", "/schedules"]
    browser = create_app(queue, authorize=lambda environ: True).test_client()
    for page in [*pages, "/metrics"]:
        assert browser.get(page).status_code == 200, page

    for command in [
        "add echo", "list", "status", "errors", "schedules", "doctor", f"show {waiting}",
        f"show {parent}", "pause mail", "resume mail", f"retry {failing}", f"cancel {waiting}",
        "cleanup --older-than 0s",
    ]:
        done = CliRunner().invoke(main, command, catch_exceptions=False)
        assert done.exit_code == 0, (command, done.output)
    assert queue.get(failing).status == "Pending"
    assert queue.count(status="Complete") == 0
"""


@pytest.fixture(autouse=True)
def services_and_settings(project):
    project.add_services(SERVICES)
    project.configure(**SETTINGS)


def test_what_the_release_stored_opens_whole(project, release):
    ids = release.python("""
        import json
        from queued import Queue

        queue = Queue.from_config()
        queue.pause("paused")
        print(json.dumps({
            "done": queue.add("locate", unique_key="hourly", unique_for="1h"),
            "failed": queue.add("fail", {"times": 1}, max_executions=1, run_category="held"),
            "held": queue.add("echo", run_category="held"),
            "retrying": queue.add("fail"),
            "delayed": queue.add("echo", delay="1h"),
            "paused": queue.add("echo", {"text": "é"}, run_category="paused", unique_key="once"),
            "parent": queue.add("parent", {"categories": ["default", "paused"]}),
        }))
    """)
    processor = release.start()
    project.wait_for(ids["parent"], "Processing", executed=True)
    project.wait_for(ids["parent"] + 1, "Complete")
    project.wait_for(ids["failed"], "Error")
    assert processor.stop() == 0
    released_columns = columns(project)
    stored = rows(project, released_columns)
    listed = release.report("list")
    assert stored["queue_schedules"] and stored["queue_trials"]

    project.invoke("db", "upgrade")

    assert rows(project, released_columns) == stored
    for old, new in zip(listed, project.report("list"), strict=True):
        assert old.items() <= new.items()
    queue = project.queue
    assert Path(queue.wait(ids["done"], timeout=0)).parent == release.installation.package
    assert queue.add("echo", unique_key="hourly") == ids["done"]
    assert queue.add("echo", unique_key="once") == ids["paused"]
    assert [trial.error_type for trial in queue.history(ids["retrying"])] == ["ValueError"]
    assert queue.paused() == ["paused"]

    queue.resume("paused")
    queue.retry(ids["failed"])
    project.start()

    for name in "failed", "held", "paused", "parent":
        project.wait_for(ids[name], "Complete")
    assert project.starts(category="held") == [ids["failed"], ids["failed"], ids["held"]]
    assert len(project.journal("children done")) == 1
    assert [queue.get(ids[name]).status for name in ("retrying", "delayed")] == ["Error", "Pending"]


def test_the_release_works_on_tables_and_rules_that_this_code_stored(project, release):
    released_file = project.config_file.read_text()
    project.configure(**NEWER_SETTINGS)
    project.drain()
    project.config_file.write_text(released_file)
    assert '"rank": 5' in project.sql("SELECT value FROM queue_settings WHERE name = 'rules'")[0][0]
    assert "queue_migrations" in table_names(project)

    release.python(TOUR)
    # Without a configuration file, a client and its processor go by the stored rules.
    task_id = project.queue.add("echo", run_category="partner")
    narrow = project.queue.add("echo", run_category="narrow")
    status = release.python(f"""
        import json
        import probes
        from queued import Processor, Queue

        queue = Queue({project.database_url!r})
        with Processor(queue, categories=["partner", "narrow"]) as processor:
            queue.details({task_id}), queue.details({narrow})
            processor.execute(processor.get_task())
            print(json.dumps(processor.execute(processor.get_task()).status))
    """)

    assert status == "Complete"


def test_this_code_works_on_the_released_tables_and_leaves_them(project, release):
    before = columns(project)

    tour = project.spawn(project.write("tour.py", TOUR), program=sys.executable)

    assert tour.wait() == 0, tour.stderr
    assert columns(project) == before


def test_processors_of_both_versions_share_categories_in_order(project, release, queue):
    project.configure(processor={"workers": 1})
    old = release.start("--name", "old")
    new = project.start("--name", "new")  # upgrades the tables while the old one runs

    # With its only worker blocked, each in turn leaves the shared categories to the other.
    ids = []
    first = queue.add("block", {"gate": "first"}, run_category="first")
    project.wait_for_start(first)
    for gate in "first", "second", None:
        added = queue.add_many({"model": "locate", "run_category": c} for c in "abc" * 10)
        ids += added
        for task_id in added[-3:]:
            project.wait_for(task_id, "Complete")
        if gate == "first":
            project.wait_for_start(queue.add("block", {"gate": "second"}, run_category="second"))
        if gate:
            project.open_gate(gate)

    packages = {Path(queue.wait(task_id, timeout=0)).parent for task_id in ids}
    assert packages == {release.installation.package, REPOSITORY / "queued"}
    for offset, category in enumerate("abc"):
        events = [(entry["id"], entry["event"]) for entry in project.journal(category=category)]
        assert events == list(itertools.product(ids[offset::3], ["start", "end"]))
    assert [old.stop(), new.stop()] == [0, 0]


def test_each_version_takes_over_from_the_other(project, release, queue):
    project.configure(processor={"workers": 1, "lease": "3s"})
    project.invoke("db", "upgrade")
    blocked = queue.add("block")
    behind = queue.add("echo")
    running = release.start("--name", "first")
    project.wait_for_start(blocked, trial=1)

    for trial, program in (2, QUEUE), (3, release.installation.queue):
        successor = project.start("--name", f"successor-{trial}", program=program)
        running.kill()
        project.wait_for_start(blocked, trial=trial)
        running = successor
    project.open_gate()

    project.wait_for(behind, "Complete")
    assert project.starts() == [blocked, blocked, blocked, behind]
    assert queue.get(blocked).status == "Complete"


@pytest.mark.sqlite_only
def test_rules_with_newer_fields_are_read_by_older_code(release):
    @dataclass
    class LaterRules(Rules):
        quotas: dict = field(default_factory=dict)

    later = LaterRules(defaults={"backoff": 1}, limits={"partner": "5/s"}, quotas={"mail": 3})
    stored = later.to_json()

    assert LaterRules.from_json(stored) == later
    assert Rules.from_json(stored) == Rules(defaults={"backoff": 1}, limits={"partner": "5/s"})
    assert Rules.from_json(json.dumps({"events": ["a"], "unknown": 1})) == Rules(events=["a"])
    assert release.python(f"""
        from queued.model.rules import Rules

        rules = Rules.from_json({stored!r})
        print([rules.policy("echo", rules.category("a")).backoff, rules.rate("partner")[0]])
    """) == [1, 5]
