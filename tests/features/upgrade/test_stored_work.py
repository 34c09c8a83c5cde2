"""Each release stores every kind of unfinished work that it has, and this code finishes it."""

from datetime import datetime, timedelta
from pathlib import Path

import pytest

from queued import Queue, testing
from queued.client.base import rules_of
from queued.domain.rules import Rules
from tests.features.upgrade.contents import columns, rows
from tests.support.triggers import allow, refuse
from tests.support.waiting import wait_until

pytestmark = pytest.mark.also_on_mysql

SERVICES = """
    import queued
    from probes import FOLDER, note
    from queued import Snooze, current_task, service

    @service("locate")
    def locate(payload):
        return queued.__file__

    @service("parent")
    class Parent:
        def run(self, task):
            for category in task.payload["categories"]:
                task.add_child("echo", run_category=category)

        def child_tasks_completed(self, task):
            note("children done")

    @service("workflow")
    def workflow(payload):
        task = current_task()
        first = task.checkpoint("first", lambda: note("checkpoint") or queued.__file__)
        if signal := payload.get("signal"):
            return [first, task.wait_for(signal)]
        task.sleep("rest", "1h")
        return [first, None]

    @service("refused")
    def refused(payload):
        if not (FOLDER / "partner.open").exists():
            raise Snooze("1h", limit=True)
"""

FIRST_SETTINGS = {
    "defaults": {"backoff": "1h"},
    "limits": {"daily": {"rate": "1/d"}},
    "categories": {"held": {"on_error": "hold"}, "metered": {"limit": "daily"}},
    "schedules": {"yearly": {"cron": "0 0 1 1 *", "model": "echo", "run_category": "ticks"}},
}
FIRST_WORK = """
    import json
    from queued import Queue

    queue = Queue.from_config()
    queue.pause("paused")
    queue.pause("region:*")
    queue.publish("order.placed", {"id": 7})
    ids = {
        "done": queue.add("locate", unique_key="hourly", unique_for="1h"),
        "failed": queue.add("fail", {"times": 1}, max_executions=1, run_category="held"),
        "held": queue.add("echo", run_category="held"),
        "retrying": queue.add("fail", {"times": 1}),
        "delayed": queue.add("echo", delay="1h"),
        "paused": queue.add("echo", {"text": "é😀"}, run_category="paused", unique_key="once"),
        "in a paused family": queue.add("echo", run_category="region:1"),
        "within the rate": queue.add("echo", run_category="metered"),
        "over the rate": queue.add("echo", run_category="metered"),
        "parent": queue.add("parent", {"categories": ["default", "paused"]}),
        "cancelled": queue.add("echo", delay="1h"),
    }
    queue.cancel(ids["cancelled"])
    print(json.dumps(ids))
"""

SECOND_SETTINGS = {
    "limits": {"partner": {"rate": "100/s"}, "tenants": {"running": 1, "per": "category"}},
    "categories": {"partner": {"limit": "partner"}, "tenant-*": {"limit": "tenants"}},
}
SECOND_WORK = """
    import json
    from queued import Queue

    queue = Queue.from_config()
    queue.schedule("report", "0 3 1 1 *", "echo", {"report": 7}, timezone="Europe/Paris")
    queue.signal("early", 1)
    ids = {
        "asleep": queue.add("workflow"),
        "waiting": queue.add("workflow", {"signal": "later"}),
        "signalled": queue.add("workflow", {"signal": "meanwhile"}),
        "not begun": queue.add("workflow", {"signal": "early"}, delay="1h"),
        "debounced": queue.add("echo", {"n": 1}, unique_key="index", debounce="1h"),
        "edited": queue.add("echo", {"n": 1}, delay="1h"),
        "closing": queue.add("refused", run_category="partner"),
        "closed out": queue.add("echo", run_category="partner"),
        "closing its own": queue.add("refused", run_category="tenant-1"),
        "closed out of its own": queue.add("echo", run_category="tenant-1"),
    }
    queue.add("echo", {"n": 2}, unique_key="index", debounce="1h")
    queue.edit(lambda payload: {"n": 2}, ids["edited"])
    print(json.dumps(ids))
"""
MISSED = "next_at = '2020-01-01 00:00:00.000'"


def statuses(project, ids):
    return {name: project.queue.get(task_id).status for name, task_id in ids.items()}


def unfinished(project, ids):
    return {name for name, status in statuses(project, ids).items() if status != "Complete"}


def skip_delays(project):
    with project._forgetting_imports():
        testing.drain(project.queue, raise_errors=False)


def test_what_every_release_stores_is_finished(project, release):
    project.add_services(SERVICES)
    project.configure(**FIRST_SETTINGS)
    ids = release.python(FIRST_WORK)
    # With --stop-when-empty, it would wait for the rate limit.
    processor = release.start()
    wait_until(lambda: len(processor.logs("task complete")) == 3)
    wait_until(lambda: len(processor.logs("task failed")) == 2)
    assert processor.stop() == 0
    project.sql(f"UPDATE queue_schedules SET {MISSED}")
    listed = release.report("list")
    kept = {t: names for t, names in columns(project).items() if t in ("queue", "queue_trials")}
    # Processors park a task anew when they store its block.
    parking = "parked", "parked_category", "ready_category"
    kept["queue"] = [name for name in kept["queue"] if name not in parking]
    stored = rows(project, kept)

    project.invoke("db", "upgrade")

    assert rows(project, kept) == stored
    for old, new in zip(listed, project.report("list"), strict=True):
        assert old.items() <= new.items()
    queue = project.queue
    assert Path(queue.wait(ids["done"], timeout=0)).parent == release.installation.package
    assert queue.add("locate", unique_key="hourly") == ids["done"]
    assert queue.add("echo", unique_key="once") == ids["paused"]
    assert [trial.error_type for trial in queue.history(ids["retrying"])] == ["ValueError"]
    assert (sorted(queue.paused()), queue.status().unsent_messages) == (["paused", "region:*"], 1)
    before = statuses(project, ids)
    processor = project.start()
    wait_until(lambda: queue.count(category="ticks", status="Complete"), "the missed tick")
    project.wait_for(queue.add("echo"), "Complete")
    assert queue.details(ids["over the rate"]).waiting_for.reason == "rate_limit"
    assert processor.stop() == 0
    assert statuses(project, ids) == before

    queue.resume("paused")
    queue.resume("region:*")
    queue.retry(ids["failed"])
    project.configure(limits={"daily": {"rate": "2/d"}})
    project.drain()
    assert unfinished(project, ids) == {"retrying", "delayed", "cancelled"}
    skip_delays(project)

    assert unfinished(project, ids) == {"cancelled"}
    assert project.starts(category="held") == [ids["failed"], ids["failed"], ids["held"]]
    assert len(project.journal("children done")) == 1
    assert queue.get(ids["paused"]).result == {"text": "é😀"}


def test_what_only_the_last_release_stores_is_finished(project, last_release):
    project.add_services(SERVICES)
    project.configure(**SECOND_SETTINGS)
    ids = last_release.python(SECOND_WORK)
    last_release.drain()
    last_release.run("signal", "meanwhile", "2")
    project.sql(f"UPDATE queue_stored_schedules SET {MISSED}")
    timings = project.sql("SELECT * FROM queue_timings ORDER BY 1, 2")

    project.invoke("db", "upgrade")

    queue = project.queue
    assert project.sql("SELECT * FROM queue_timings ORDER BY 1, 2") == timings
    reasons = [queue.details(ids[name]).waiting_for for name in ("asleep", "waiting", "debounced")]
    assert [each.reason for each in reasons] == ["sleep", "signal", "debounced"]
    assert [old.payload for old in queue.details(ids["edited"]).old_payloads] == [{"n": 1}]
    assert queue.add("echo", {"n": 3}, unique_key="index", debounce="1h") == ids["debounced"]
    queue.signal("later", 3)
    processor = project.start()
    for name in "waiting", "signalled":
        project.wait_for(ids[name], "Complete")
    wait_until(lambda: queue.schedules()[0].last_status == "Complete", "the missed tick")
    for closing, closed in ("closing", "closed out"), ("closing its own", "closed out of its own"):
        waiting_for = queue.details(ids[closed]).waiting_for
        assert waiting_for.reason == "rate_limit"
        assert abs(waiting_for.until - queue.get(ids[closing]).run_at) < timedelta(seconds=1)
    assert processor.stop() == 0
    assert unfinished(project, ids) == ids.keys() - {"waiting", "signalled"}
    [schedule] = queue.schedules()
    assert (schedule.timezone, queue.wait(schedule.last_task_id, 0)) == (
        "Europe/Paris",
        {"report": 7},
    )

    project.open_gate("partner")
    skip_delays(project)

    assert unfinished(project, ids) == set()
    results = {name: queue.get(task_id).result for name, task_id in ids.items()}
    old_code = str(last_release.installation.package / "__init__.py")
    resumed = [results[name] for name in ("asleep", "signalled", "waiting")]
    assert resumed == [[old_code, None], [old_code, 2], [old_code, 3]]
    assert results["not begun"][1] == 1
    assert len(project.journal("checkpoint")) == 4
    assert (results["debounced"], results["edited"]) == ({"n": 3}, {"n": 2})


def test_a_retry_that_was_stored_gets_the_new_defaults(project, release):
    project.configure(defaults={"backoff": "1h"}, categories={"loose:*": {"on_error": "continue"}})
    failing = [
        release.report("add", "fail", '{"times": 4}', "--category", name)["id"]
        for name in ("order:7", "loose:7")
    ]
    release.drain()
    # It has no configuration, so it goes by the rules that the release has stored.
    with Queue(project.database_url) as queue:
        waiting, passing = (queue.add("echo", run_category=n) for n in ("order:7", "loose:7"))
        assert queue.details(waiting).waiting_for.task_id == failing[0]

    skip_delays(project)

    assert project.starts(category="order:7") == [*[failing[0]] * 5, waiting]
    assert project.starts(category="loose:7") == [failing[1], passing, *[failing[1]] * 4]


@pytest.mark.any_database
def test_the_limits_that_were_stored_are_read(project, last_release):
    limits = {"a": {"rate": "5/s"}, "b": {"running": 2}, "c": {"rate": "1/h", "per": "family"}}
    project.configure(limits=limits, defaults={"backoff": 1})
    last_release.drain()

    with Queue(project.database_url) as queue:
        rules = rules_of(queue)

    assert (rules.limits, rules.defaults) == (limits, {"backoff": 1})
    assert Rules.from_json(rules.to_json()) == rules


def test_a_schedule_of_the_file_keeps_its_tick_and_its_history(project, last_release):
    entry = {"cron": "0 0 1 1 *", "timezone": "America/New_York", "model": "echo"}
    project.configure(schedules={"é": entry | {"run_category": "paused"}, "idle": entry})
    last_release.run("pause", "paused")
    last_release.drain()
    for _ in range(3):
        project.sql(f"UPDATE queue_schedules SET {MISSED} WHERE name <> 'idle'")
        last_release.drain()
    project.sql(f"UPDATE queue_schedules SET {MISSED} WHERE name <> 'idle'")
    before = last_release.report("schedules")

    after = project.report("schedules")

    for old, new in zip(before, after, strict=True):
        old_tick, new_tick = (each.pop("last_tick") or "2000-01-01" for each in (old, new))
        assert (
            abs(datetime.fromisoformat(old_tick) - datetime.fromisoformat(new_tick)).total_seconds()
            < 0.01
        )
        assert old.items() <= new.items()
    project.drain()
    assert [each.skipped for each in project.queue.schedules()] == [3, 0]


def test_a_task_that_an_older_processor_could_not_hand_back_runs_again(project, last_release):
    release = last_release
    task_id = release.python("import queued; print(queued.Queue.from_config().add('block'))")
    processor = release.start()
    wait_until(lambda: project.sql("SELECT id FROM queue WHERE holder IS NOT NULL"))
    refuse(project, "UPDATE", "NEW.holder IS NULL")
    processor.kill()
    successor = release.start()
    wait_until(lambda: project.sql("SELECT 1 FROM queue_settings WHERE name LIKE 'orphans:%'"))
    assert successor.stop() == 0
    allow(project)

    project.invoke("db", "upgrade")

    project.open_gate()
    project.start()
    project.wait_for(task_id, "Complete", number_of_trials=2)
    wait_until(lambda: not project.sql("SELECT 1 FROM queue_orphans"))
