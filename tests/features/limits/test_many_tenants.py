"""What very many allowances cost, and whom they delay."""

import signal
import sys
from datetime import UTC, datetime, timedelta

import pytest

from queued import Snooze, service
from queued.store.categories import hints
from queued.testing import drain
from tests.support.waiting import wait_until

STALLING_PROCESSOR = """
    import time
    from pathlib import Path

    from queued.cli import main
    from queued.processor.dispatch import waiters
    from queued.processor.dispatch.search import Cursor

    stalled, add, refused = Path("stalled"), waiters.Waiters.add, set()

    def add_and_count(self, category, *rest):
        add(self, category, *rest)
        refused.add(category)
        if len(refused) >= 150:
            stalled.touch()

    def resumes_at(cursor):
        return time.time() + 30 if cursor.reads and stalled.exists() else 0

    waiters.Waiters.add = add_and_count
    waiters._READS_PER_SECOND = 0.01
    Cursor.resumes_at = property(resumes_at)
    main()
"""


def tenants(count, model="echo", **options):
    return [{"model": model, "run_category": f"tenant:{n}", **options} for n in range(count)]


def limit_tenants(project, **limit):
    project.configure(limits={"api": limit}, categories={"tenant:*": {"limit": "api"}})


def start_stalling(project, *args):
    """Start a processor whose search goes no further in a large family once 150 tenants wait."""
    script = project.write("stalling.py", STALLING_PROCESSOR)
    return project.spawn(script, "processor", *args, program=sys.executable)


def wait_for_stall(project):
    wait_until((project.path / "stalled").exists)


def test_tenants_that_wait_delay_no_other_in_their_family(project, queue):
    limit_tenants(project, rate="1/h", per="category")
    queue.add_many(tenants(300) * 2)
    project.start()
    wait_until(lambda: queue.count(status="Complete") == 300)

    project.wait_for(queue.add("echo", run_category="tenant:new"), "Complete")

    assert queue.count(status="Pending") == 300
    assert project.sql("SELECT count(*) FROM queue_limits") == [(301,)]


def test_a_task_that_becomes_due_does_not_wait_for_a_round_among_waiters(project, queue):
    limit_tenants(project, rate="1/h", per="category")
    queue.add_many(tenants(150) * 2)
    start_stalling(project)
    wait_for_stall(project)

    project.wait_for(queue.add("echo", run_category="tenant:late", delay=1.5), "Complete")


@pytest.mark.also_on_mysql
def test_a_task_that_comes_first_in_any_other_way_does_not_wait_for_a_round_either(project):
    project.configure(
        limits={"api": {"rate": "1/h", "per": "category"}},
        services={"echo": {"limit": "api"}},
    )
    queue = project.queue
    project.open_gate()

    def free(category, **options):
        return queue.add("block", run_category=f"tenant:{category}", **options)

    replayed = free("replayed")
    signalled = queue.add("awaits", {"signal": "go"}, run_category="tenant:signalled")
    queue.pause("tenant:paused")
    resumed = free("paused")
    start_stalling(project)
    project.wait_for(replayed, "Complete")
    wait_until(lambda: queue.get(signalled).run_at)
    waiting = queue.add_many(tenants(150) * 2)[150:]
    behind_cancelled, behind_rolled_back = free(7), free(8)
    wait_for_stall(project)

    queue.signal("go")
    project.wait_for(signalled, "Complete")
    queue.retry([replayed], from_start=True)
    project.wait_for(replayed, "Complete", number_of_trials=2)
    queue.resume("tenant:paused")
    project.wait_for(resumed, "Complete")
    with project.engine.connect() as connection:
        queue.cancel([waiting[8]], connection=connection)
        connection.rollback()
    queue.cancel([waiting[7]])
    project.wait_for(behind_cancelled, "Complete")
    project.wait_for(free(9, priority=1, delay=0.5), "Complete")
    soon = datetime.now(UTC) + timedelta(seconds=1)
    overdue = queue.add("echo", run_category="tenant:10", priority=2, deadline=soon)
    behind_overdue = free(10, priority=1)
    project.wait_for(behind_overdue, "Complete")

    assert queue.get(overdue).status == "Error"
    assert queue.get(behind_rolled_back).status == "Pending"
    assert queue.count(model="echo", status="Complete") == 150


@pytest.mark.postgresql_only
def test_a_processor_hears_of_a_task_that_a_peer_has_woken(project):
    limit_tenants(project, rate="2/h", per="category")
    project.configure(processor={"poll_interval": "1h"})
    queue = project.queue
    signalled = queue.add("awaits", {"signal": "go"}, run_category="tenant:signalled")
    serving = start_stalling(project, "--name", "tenants").popen
    wait_until(lambda: queue.get(signalled).run_at)
    queue.add_many(tenants(150) * 3)
    wait_for_stall(project)
    project.start("--name", "mail", "--category", "mail")
    project.wait_for(queue.add("echo", run_category="mail"), "Complete")

    serving.send_signal(signal.SIGSTOP)
    queue.signal("go")
    project.wait_for(signalled, "Pending", run_at=None)
    serving.send_signal(signal.SIGCONT)

    project.wait_for(signalled, "Complete")


@pytest.mark.servers_only
def test_a_hint_that_commits_late_is_read_once_and_old_ones_are_deleted(project):
    limit_tenants(project, rate="1/h", per="category")
    queue, reader = project.queue, hints.HintReader()
    project.drain()
    early, late = queue.add_many(tenants(2))

    def read():
        return queue._database.read(reader.read)

    with project.engine.begin() as connection:
        queue.cancel([early], connection=connection)
        queue.cancel([late])
        assert read() == ["tenant:1"]
    assert (read(), read()) == (["tenant:0"], [])

    project.sql("UPDATE queue_hints SET created = '2020-01-01' WHERE categories LIKE '%0%'")
    project.drain()
    assert project.sql("SELECT categories FROM queue_hints") == [('["tenant:1"]',)]


@pytest.mark.any_database
def test_tenants_whose_limit_reopens_take_turns_with_other_families(project, queue):
    limit_tenants(project, running=500)
    project.configure(processor={"workers": 1, "batch_size": 1})
    snoozer = queue.add("refused", {"seconds": "2s"}, run_category="tenant:first")
    project.start()
    opens = wait_until(lambda: queue.get(snoozer).run_at)
    queue.add_many([*tenants(150), {"model": "echo", "run_category": "mail", "run_at": opens}])
    mail = queue.add_many([{"model": "echo", "run_category": "mail", "run_at": opens}] * 4)

    wait_until(lambda: not queue.count(status="Pending"))

    assert project.starts().index(mail[-1]) < 75


@pytest.mark.any_database
def test_stop_when_empty_waits_for_a_rate_and_not_for_a_closure(project, queue):
    limit_tenants(project, rate="1/100ms", per="category")
    queue.add("refused", {"seconds": "1h"}, run_category="tenant:0")
    queue.add_many(tenants(2) * 3)

    project.drain()

    assert (queue.count(status="Complete"), queue.count(status="Pending")) == (3, 4)


@pytest.mark.parametrize("skip_delays", [True, False])
def test_a_drain_treats_a_closure_as_a_delay(project, no_services_yet, skip_delays):
    limit_tenants(project, rate="100/s", per="category")
    project.configure(imports=[])
    started = []

    @service("call")
    def call(payload):
        started.append(payload["n"])
        if len(started) == 1:
            raise Snooze("10m", limit=True)

    queue = project.queue
    queue.add_many(
        {"model": "call", "payload": {"n": n}, "run_category": "tenant:7"} for n in (1, 2)
    )
    queue.add("call", {"n": 3}, delay="5m")
    queue.add("call", {"n": 4}, delay="1h")

    drain(queue, skip_delays=skip_delays)

    assert started == ([1, 3, 1, 2, 4] if skip_delays else [1])
