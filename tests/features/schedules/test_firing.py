"""Stored schedules fire once per tick, by the rules of the configured ones."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from queued import Processor, Queue, service
from queued.store.session import Session
from queued.testing import drain
from tests.support.dashboard import Visitor, open_app
from tests.support.schedules import Peer
from tests.support.triggers import allow, refuse
from tests.support.waiting import wait_until

YEARLY = "0 3 1 1 *"


@pytest.mark.every_database
def test_missed_ticks_become_one_task(queue, make_due, processor):
    queue.schedule("a", YEARLY, "echo", {"tenant": 7}, run_category="tenant:7")
    processor.get_task()
    assert queue.count() == 0

    make_due()
    for _ in range(2):
        processor.get_task()

    [task], [found] = queue.list(), queue.schedules(offset=1)
    assert (task.model, task.payload, task.run_category) == ("echo", {"tenant": 7}, "tenant:7")
    assert (found.last_task_id, found.last_status) == (task.id, "Pending")
    assert found.last_tick <= datetime.now(UTC) < found.upcoming[0]


@pytest.mark.parametrize("name", ["stored", "nightly"])
@pytest.mark.every_database
def test_ticks_are_skipped_while_the_last_task_is_unfinished(
    project, queue, make_due, processor, name
):
    def tick():
        if name == "stored":
            queue.schedule(name, YEARLY, "echo")
            make_due()
            processor.get_task()
        else:
            make_due()
            Peer(queue, queue.config.schedules).cycle()
        return state()

    def state():
        [found] = queue.schedules(search=name)
        return queue.count(), found.skipped, found.skipping, bool(found.last_tick)

    if name == "nightly":
        assert tick() == (0, 0, False, False)
    assert [tick(), tick(), tick()] == [(1, 0, False, True), (1, 1, True, True), (1, 2, True, True)]
    assert "Skipping: 2 ticks" in Visitor(open_app(queue)).open("/schedules").text()
    queue.cancel(all=True)
    assert [state(), tick()] == [(1, 2, False, True), (2, 0, False, True)]


@pytest.mark.also_on_mysql
def test_three_processors_fire_each_of_many_once(project, queue, make_due):
    with project.engine.begin() as mine:
        for n in range(700):
            queue.schedule(f"report:{n}", YEARLY, "echo", {"n": n}, connection=mine)
    make_due()

    def fire(name):
        with Queue(project.database_url) as bare, Processor(bare, name, ["other"]) as processor:
            processor.get_task()

    with ThreadPoolExecutor() as threads:
        list(threads.map(fire, "abc"))

    tasks = {task.id: task.payload for task in queue.list()}
    assert Counter(payload["n"] for payload in tasks.values()) == Counter(range(700))
    for each in queue.schedules(offset=1):
        assert (tasks[each.last_task_id], each.skipped) == (each.payload, 0)


@pytest.mark.servers_only
@pytest.mark.also_on_mysql
def test_an_open_change_delays_only_its_own_schedule(project, queue, make_due, processor):
    for name in "ab":
        queue.schedule(name, YEARLY, name)
    make_due()

    with project.engine.begin() as mine:
        queue.schedule("a", YEARLY, "changed", connection=mine)
        processor.get_task()
        assert [task.model for task in queue.list()] == ["b"]
    processor.get_task()

    assert [task.model for task in queue.list()] == ["b", "changed"]


@pytest.mark.parametrize("fault", ["trigger", "zone"])
def test_a_schedule_that_cannot_fire_stalls_alone(project, queue, make_due, processor, fault):
    for name in "abc":
        queue.schedule(name, YEARLY, name)
    make_due()
    if fault == "trigger":
        refuse(project, "INSERT", "NEW.model = 'b'")
    else:
        project.sql("UPDATE queue_stored_schedules SET timezone = 'Mars/Base' WHERE name = 'b'")

    for _ in range(2):
        processor.get_task()

    assert [task.model for task in queue.list()] == ["a", "c"]
    assert len(queue.schedules()) == 4
    [problem] = processor.executor()._dispatcher.problems()
    assert 'cannot fire the schedule "b"' in problem.message
    if fault == "trigger":
        allow(project)
    else:
        project.sql("UPDATE queue_stored_schedules SET timezone = 'UTC'")
    wait_until(lambda: processor.get_task() or queue.count(model="b") == 1, interval=0.2)


def test_a_cycle_with_nothing_due_sends_no_statement_for_them(queue, processor, monkeypatch):
    queue.schedule("a", YEARLY, "echo")
    processor.get_task()
    sent, call = [], Session.timed_call
    monkeypatch.setattr(Session, "timed_call", lambda *given: sent.append(given) or call(*given))

    processor.get_task()

    [statement] = [
        str(each) for each in sent if "queue_stored" in str(each) or "queue_migr" in str(each)
    ]
    assert "queue_turns" in statement


def test_drain_runs_a_tick_that_is_due_and_skips_to_no_other(project, make_due, no_services_yet):
    service("report")(lambda payload: payload["tenant"])
    with Queue(project.database_url) as queue:
        queue.schedule("a", YEARLY, "report", {"tenant": 7})
        assert drain(queue) == []

        make_due()

        assert [task.result for task in drain(queue)] == [7]


def test_a_daemon_notices_changes_and_its_configuration_wins(project, queue, make_due):
    with Queue(project.database_url) as bare:
        bare.schedule("nightly", YEARLY, "fail")
    make_due()
    daemon = project.start()

    queue.schedule("often", "* * * * * *", "echo", {"v": 1})
    wait_until(lambda: queue.count(status="Complete"))
    queue.schedule("often", "* * * * * *", "echo", {"v": 2})
    wait_until(lambda: any(task.result == {"v": 2} for task in queue.list()))

    assert queue.count(model="fail") == 0
    daemon.wait_for_log("schedule fired")
    daemon.close()
