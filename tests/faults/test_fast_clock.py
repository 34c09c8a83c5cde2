"""Times that were stored while the database's clock was a year fast are corrected."""

import json
import os
import time
from datetime import timedelta

import pytest

from queued.store.backends.sqlite.lease_files import LeaseFiles
from tests.support.waiting import wait_until

YEAR = 365 * 86400
CORRECTED = "times corrected"
SERVICES = """
    from queued import Snooze, current_task, service

    @service("closes")
    def closes(payload):
        if not current_task().meta_data:
            current_task().update_meta("snoozed", True)
            raise Snooze(payload["seconds"], limit=True)

    @service("sleeps")
    def sleeps(payload):
        current_task().sleep("nap", payload["seconds"])
"""
TIMES = {
    "queue": ("created", "run_at", "due", "first_processed", "last_processed"),
    "queue_checkpoints": ("started", "until"),
    "queue_keys": ("held_until",),
    "queue_processors": ("started", "renewed", "expires"),
    "queue_stored_schedules": ("next_at", "last_tick"),
}
A_YEAR_LATER = {
    "sqlite": "strftime('%Y-%m-%d %H:%M:%f', {}, '+365 days')",
    "postgresql": "{} + interval '8760 hours'",
    "mysql": "{} + INTERVAL 365 DAY",
}
# With this before pg_catalog in the search path, a test sets the clock of its own database.
SETTABLE_CLOCK = """
    CREATE TABLE lead AS SELECT interval '0' AS lead;
    CREATE FUNCTION public.clock_timestamp() RETURNS timestamptz LANGUAGE sql
        AS 'SELECT pg_catalog.clock_timestamp() + lead FROM public.lead';
    DO $$ BEGIN EXECUTE format(
        'ALTER DATABASE %I SET search_path = public, pg_catalog', current_database()
    ); END $$
"""


def date_a_year_ahead(project):
    """Make all that is stored what it would be if the clock had been a year fast until now."""
    later = A_YEAR_LATER[project.engine.name].format
    for table, columns in TIMES.items():
        project.sql(f"UPDATE {table} SET {', '.join(f'{c} = {later(c)}' for c in columns)}")
    project.sql(f"UPDATE queue_activity SET minute = minute + {YEAR // 60} WHERE minute > 0")
    closures = f"written_at = written_at + {YEAR}, closed_until = closed_until + {YEAR}"
    project.sql(f"UPDATE queue_limits SET {closures}")
    for name, starts in project.sql("SELECT name, starts FROM queue_limits"):
        moved = [(at + YEAR, count) for at, count in json.loads(starts)]
        statement = "UPDATE queue_limits SET starts = :starts WHERE name = :name"
        project.sql(statement, name=name, starts=json.dumps(moved))


def corrected(processor, kind):
    return sum(entry.get(kind, 0) for entry in processor.logs(CORRECTED))


def hours_off(queue, instant):
    return round((instant - queue.now()).total_seconds() / 3600)


@pytest.mark.also_on_mysql
def test_each_wait_keeps_its_length_and_a_given_time_stays(project, queue):
    project.add_services(SERVICES)
    project.configure(defaults={"backoff": "1h", "max_backoff": "1h"})
    waits = {
        queue.add("fail"): 1,
        queue.add("closes", {"seconds": "2h"}): 2,
        queue.add("sleeps", {"seconds": "3h"}): 3,
        queue.add("echo", delay="4h"): 4,
        queue.add("echo", unique_key="debounced", debounce="1h"): 5,
    }
    project.drain()
    queue.add("echo", unique_key="debounced", debounce="5h")
    # These fill more than a page.
    queue.add_many({"model": "echo", "delay": "400d"} for _ in range(250))
    date_a_year_ahead(project)
    given = queue.add("echo", run_at=queue.now() + timedelta(days=366))
    run_at = queue.get(given).run_at
    given_while_fast = queue.add("echo", run_at="2400-01-01T00:00Z")
    later = A_YEAR_LATER[project.engine.name].format("created")
    project.sql(f"UPDATE queue SET created = {later} WHERE id = :id", id=given_while_fast)

    processor = project.start()

    wait_until(lambda: corrected(processor, "tasks") == 255)
    assert {each: hours_off(queue, queue.get(each).run_at) for each in waits} == waits
    assert queue.get(given).run_at == run_at
    assert queue.get(given_while_fast).run_at.year == 2400
    assert "clock" in processor.logs(CORRECTED)[0]["reason"]
    assert sum(each.failed for each in queue.activity()) == 0


@pytest.mark.also_on_mysql
def test_limits_schedules_keys_leases_and_sleeps_go_on(project, queue):
    project.add_services(SERVICES)
    project.configure(
        processor={"lease": "4s"},
        limits={"rate": {"rate": "2/s"}, "closed": {"running": 1}},
        categories={name: {"limit": name} for name in ("rate", "closed")},
        schedules={"file": {"cron": "* * * * * *", "model": "echo", "run_category": "file"}},
    )
    queue.schedule("stored", "* * * * * *", "echo", run_category="stored")
    far_month = (queue.now().month + 5) % 12 + 1  # A tick within hours could be a clock's step.
    queue.schedule("yearly", f"0 0 1 {far_month} *", "echo")
    (yearly,) = queue.schedules(search="yearly")
    unique = {"unique_key": "once", "unique_for": "1s"}
    first = queue.add("echo", **unique)
    limited = [queue.add("echo", run_category="rate") for _ in range(2)]
    old = project.start()
    for each in first, *limited:
        project.wait_for(each, "Complete")
    held = queue.add("block", run_category="held")
    project.wait_for_start(held)
    closer = queue.add("closes", {"seconds": 3}, run_category="closed")
    sleeper = queue.add("sleeps", {"seconds": 3})
    wait_until(lambda: queue.get(closer).run_at and queue.get(sleeper).run_at)
    old.kill()
    date_a_year_ahead(project)
    project.open_gate()
    newest = queue.add("echo", run_category="rate")

    processor = project.start("--name", "other")

    for each in newest, closer, sleeper, held:
        project.wait_for(each, "Complete")
    for name in "file", "stored":
        wait_until(lambda name=name: queue.count(category=name, after=newest), f"a tick of {name}")
    assert queue.add("echo", **unique) != first
    assert queue.schedules(search="yearly")[0].upcoming[0] == yearly.upcoming[0]
    kinds = {"schedules": 3, "leases": 1}
    assert {kind: corrected(processor, kind) for kind in kinds} == kinds


@pytest.mark.also_on_mysql
def test_a_key_is_held_for_no_longer_than_unique_for(project, queue):
    brief = queue.add("echo", unique_key="brief", unique_for="1ms")
    kept = queue.add("echo", unique_key="kept", unique_for="1h")
    date_a_year_ahead(project)

    processor = project.start()
    wait_until(lambda: corrected(processor, "keys") == 2)
    for each in brief, kept:
        project.wait_for(each, "Complete")

    assert queue.add("echo", unique_key="kept") == kept
    assert queue.add("echo", unique_key="brief") > kept


@pytest.mark.postgresql_only
def test_running_processors_outlast_a_moment_of_a_fast_clock(project):
    project.run_script(SETTABLE_CLOCK)
    project.configure(
        processor={"workers": 2},
        limits={"partner": {"rate": "2/s"}},
        categories={"partner": {"limit": "partner"}},
        schedules={"file": {"cron": "* * * * * *", "model": "echo", "run_category": "file"}},
    )
    queue = project.queue
    queue.schedule("stored", "* * * * * *", "echo", run_category="stored")
    processors = [project.start("--name", name) for name in "ab"]
    running = queue.add("block", run_category="running")
    project.wait_for_start(running)

    def tick_after(task_id):
        for name in "file", "stored":
            wait_until(lambda name=name: queue.count(category=name, after=task_id) > 1, name)

    tick_after(running)
    project.sql("UPDATE lead SET lead = interval '1 year'")
    limited = queue.add_many({"model": "echo", "run_category": "partner"} for _ in range(12))
    project.wait_for(limited[1], "Complete")
    tick_after(limited[-1])
    project.sql("UPDATE lead SET lead = interval '0'")

    newest = queue.add("echo", run_category="partner")
    project.wait_for(newest, "Complete")
    tick_after(newest)
    project.open_gate()
    project.wait_for(running, "Complete", number_of_trials=1)
    assert not any(each.logs("took over") for each in processors)


def test_a_lease_file_from_a_fast_clock_keeps_its_length(tmp_path, monkeypatch):
    files = LeaseFiles(tmp_path / "queue.db")
    files.extend(1, time.time() + 30)
    now = os.stat(tmp_path).st_ctime - YEAR
    monkeypatch.setattr(time, "time", lambda: now)

    assert files.extended_until(1) == pytest.approx(now + 30, abs=2)
