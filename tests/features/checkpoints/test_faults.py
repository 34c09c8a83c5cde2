"""What is recorded stays recorded, and a trial that has lost its task records nothing."""

import os
import signal
import threading

import pytest
import sqlalchemy

from queued import Processor
from tests.faults.hosts import start
from tests.features.checkpoints.support import (
    KINDS,
    add,
    calls,
    recorded,
    wait_for_entry,
    wait_until_suspended,
)
from tests.support.proxy import Proxy
from tests.support.triggers import refuse
from tests.support.waiting import wait_until


@pytest.mark.parametrize("victim", ["worker", "processor"])
def test_after_kill_9_only_the_call_under_way_repeats(project, victim):
    project.configure(processor={"workers": 2})
    ids = [add(project, kind, ["call", "a"], ["call", "b", None, "gate"]) for kind in KINDS]
    processor = project.start()
    pids = {wait_for_entry(project, "call", task_id, name="b")["pid"] for task_id in ids}
    if victim == "worker":
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    else:
        processor.kill()
        project.start("--wait-for-lock")
    wait_until(lambda: all(project.queue.history(task_id) for task_id in ids))
    project.open_gate()
    for task_id in ids:
        assert project.wait_for(task_id, "Complete").result == [["a", 1], ["b", 2]]
        assert calls(project, task_id) == ["a", "b", "b"]


@pytest.mark.every_database
def test_a_trial_that_has_lost_its_task_records_nothing_and_goes_no_further(project):
    steps = ["call", "a"], ["call", "b", None, "gate"], ["call", "c"]
    ids = [add(project, kind, *steps) for kind in ("sync", "shared.async")]
    processor = project.start()
    for task_id in ids:
        wait_for_entry(project, "call", task_id, name="b")
    project.sql("UPDATE queue SET claim = claim + 1000")
    project.open_gate()
    processor.stop()
    for task_id in ids:
        assert recorded(project, task_id) == ["a"]
        assert calls(project, task_id) == ["a", "b"]
        assert not project.journal("returned", id=task_id, name="b")


def test_an_in_process_trial_stops_at_its_checkpoint_after_a_takeover(project, queue):
    task_id = add(project, "sync", ["call", "a"], ["call", "b", None, "gate"], ["call", "c"])
    errors = []

    def run(processor, task):
        try:
            processor.execute(task)
        except Exception as error:
            errors.append(type(error).__name__)

    with project._forgetting_imports(), Processor(queue, "old") as old:
        thread = threading.Thread(target=run, args=(old, old.get_task()))
        thread.start()
        wait_for_entry(project, "call", task_id, name="b")
        project.sql("UPDATE queue_processors SET expires = started")
        with Processor(queue, "new") as new:
            taken_over = new.get_task()
            project.open_gate()
            thread.join(30)
            assert (errors, recorded(project, task_id)) == (["LeaseLost"], ["a"])
            assert new.execute(taken_over).result == [["a", 1], ["b", 2], ["c", 2]]
    assert calls(project, task_id) == ["a", "b", "b", "c"]


@pytest.mark.any_database
def test_a_thread_that_has_timed_out_keeps_its_result_and_stops(project):
    project.configure(processor={"shutdown_timeout": "1h"})
    project.start()
    # A neighbour keeps the worker alive, which a stuck thread alone would not.
    neighbour = add(project, "shared.sync", ["gate", "neighbour"])
    wait_for_entry(project, "gate", neighbour)
    steps = ["call", "a", None, "gate"], ["call", "b"]
    task_id = add(project, "shared.sync", *steps, timeout=0.3, max_executions=1)
    retired = wait_for_entry(project, "call", task_id)["pid"]

    def has_successor():
        probe = add(project, "shared.sync")
        return project.wait_for_start(probe)["pid"] != retired

    wait_until(has_successor)
    project.open_gate()
    project.wait_for(task_id, "Error", error_type="Timeout")
    assert recorded(project, task_id) == calls(project, task_id) == ["a"]


@pytest.mark.postgresql_only
def test_a_lost_commit_reply_repeats_no_call(project, database_url):
    with Proxy(database_url) as proxy:
        start(project, "far", through=proxy)
        task_id = add(project, "sync", ["call", "a", "the-result", "gate"], ["call", "b"])
        wait_for_entry(project, "call", task_id)
        proxy.lose_commit_reply(after=b"the-result")
        project.open_gate()
        project.wait_for(task_id, "Complete", number_of_trials=1)
        assert not proxy.has_trap
    assert recorded(project, task_id) == calls(project, task_id) == ["a", "b"]


@pytest.mark.every_database
def test_open_transactions_hold_up_only_their_own_signal_or_task(project, queue, database):
    if database == "sqlite":
        queue.signal("slow", 1)  # It has one writer, so nothing can overtake a transaction.
    project.start()
    locked = add(project, "sync", ["wait", "quick"])
    wait_until_suspended(project, locked, "signal")
    with project.engine.connect() as connection:
        if database != "sqlite":
            queue.signal("slow", 1, connection=connection)
            connection.execute(
                sqlalchemy.text(f"UPDATE queue SET priority = 1 WHERE id = {locked}")
            )
        slow = add(project, "sync", ["wait", "slow"])
        quick = add(project, "sync", ["wait", "quick"])
        wait_until_suspended(project, quick, "signal")
        queue.signal("quick", 2)
        project.wait_for(quick, "Complete", result=[2])
        connection.commit()
    project.wait_for(slow, "Complete", result=[1])
    project.wait_for(locked, "Complete", result=[2])


@pytest.mark.postgresql_only
def test_a_checkpoint_that_the_database_refuses_fails_only_its_task(project, queue):
    queue.count()
    project.sql("ALTER TABLE queue_checkpoints ADD CHECK (name <> 'bad')")
    names = ["good", "bad", "good"]
    ids = [add(project, "shared.async", ["call", name], max_executions=1) for name in names]
    project.drain()
    assert [queue.get(each).error_type for each in ids] == [None, "DatabaseError", None]


@pytest.mark.every_database
def test_a_wake_that_the_database_refuses_fails_only_its_task(project, queue):
    ids = [add(project, "sync", ["wait", "go"], priority=number) for number in range(3)]
    project.drain()
    refuse(project, "UPDATE", "NEW.priority = 1 AND NEW.status = 'Pending' AND NEW.run_at IS NULL")
    queue.signal("go")
    project.drain()
    assert [queue.get(each).error_type for each in ids] == [None, "DatabaseError", None]


def test_a_waiting_task_holds_a_category_that_holds(project, queue):
    project.configure(categories={"held": {"on_error": "hold"}})
    first = add(project, "sync", ["wait", "go"], run_category="held")
    second = queue.add("echo", run_category="held")
    project.drain()
    assert queue.details(second).waiting_for.reason == "held"
    assert 'failed, snoozed or waits: "held". `queue show`' in queue.status().notes[0]
    queue.signal("go")
    project.drain()
    assert project.starts() == [first, first, second]


@pytest.mark.any_database
def test_a_worker_that_runs_only_plain_tasks_loads_none_of_this(project, queue):
    task_id = queue.add("modules")
    project.drain()
    # That one has only the exceptions that every runner must know.
    assert queue.get(task_id).result == ["queued.domain.checkpoints"]


READER = """
    from probes import note, pass_gate
    from queued import DatabaseError, current_task, service

    @service("reader")
    def reader():
        note("start")
        pass_gate("read")
        try:
            current_task().created
        except DatabaseError as error:
            note("refused", reason=str(error))
        pass_gate("gate")
        return current_task().checkpoint("a", int, 7)
"""


@pytest.mark.postgresql_only
def test_a_refused_read_raises_in_its_task_and_holds_up_no_checkpoint(project, queue):
    project.add_services(READER, module="readers")
    task_id = queue.add("reader")
    project.start()
    project.wait_for_start(task_id)

    project.sql("ALTER TABLE queue RENAME COLUMN first_processed TO hidden")
    project.open_gate("read")
    (refusal,) = wait_until(lambda: project.journal("refused"), "the read to be refused")
    project.sql("ALTER TABLE queue RENAME COLUMN hidden TO first_processed")
    project.open_gate()

    assert "task.created cannot be read" in refusal["reason"]
    assert "first_processed" in refusal["reason"]
    assert project.wait_for(task_id, "Complete").result == 7
