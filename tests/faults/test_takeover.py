"""Leases: when another processor takes over, and what the old one can still do."""

import signal
import time

import pytest

from tests.faults.hosts import (
    SHORT_LEASE,
    failed_starts,
    freeze,
    live_processors,
    start,
    wait_for_end,
)
from tests.support.mysql import is_mysql
from tests.support.processes import is_alive
from tests.support.waiting import wait_until


def test_another_processor_takes_over_once_the_lease_has_run_out(project, queue):
    interrupted, behind = queue.add("gated"), queue.add("echo")
    only_once = queue.add("gated", run_category="other", max_executions=1)
    old = start(project, "old", lease=SHORT_LEASE)
    for task_id in interrupted, only_once:
        project.wait_for_start(task_id)
    new = start(project, "new")
    assert live_processors(project) == ["new", "old"]

    old.kill()
    renewed = next(each.last_seen for each in queue.status().processors if each.name == "old")
    project.open_gate("trial-2")
    project.wait_for(behind, "Complete")

    task = queue.get(interrupted)
    assert (task.result, task.processor_id) == (2, "new")
    assert (task.last_processed - renewed).total_seconds() > SHORT_LEASE - 0.01
    assert project.starts(category="default") == [interrupted, interrupted, behind]
    assert failed_starts(project, interrupted) == [(1, "Interrupted")]
    project.wait_for(only_once, "Error", error_type="Interrupted", run_at=None)
    assert project.starts(category="other") == [only_once]
    new.wait_for_log("took over")
    assert live_processors(project) == ["new"]


@pytest.mark.servers_only
def test_a_task_may_outlast_the_lease_and_a_namesake_takes_nothing(project, queue):
    task_id = queue.add("gated")
    start(project, "web", lease=SHORT_LEASE)
    began = project.wait_for_start(task_id)["at"]
    project.configure(state_dir="another-host")
    namesake = start(project, "web")

    wait_until(lambda: time.time() > began + 1.5 * SHORT_LEASE)
    project.open_gate("trial-1")

    assert project.wait_for(task_id, "Complete").number_of_trials == 1
    assert not namesake.logs("took over")


def test_a_frozen_processor_loses_its_workers_and_its_late_success_is_refused(project, queue):
    succeeding, running = queue.add("gated"), queue.add("block", run_category="other")
    old = start(project, "old", lease=SHORT_LEASE)
    worker = project.wait_for_start(running)["pid"]
    project.wait_for_start(succeeding)
    new = start(project, "new")

    freeze(project, old)
    project.open_gate("trial-1")
    wait_until(lambda: project.journal("end", id=succeeding))
    project.wait_for_start(running, trial=2)
    assert not is_alive(worker)
    project.wait_for_start(succeeding, trial=2)
    old.signal(signal.SIGCONT)
    old.wait_for_log("lease lost")
    wait_until(lambda: live_processors(project) == ["new", "old"], "the old one to join again")

    task = queue.get(succeeding)
    assert (task.status, task.result, task.processor_id) == ("Processing", None, "new")
    project.open_gate("trial-2")
    project.open_gate()
    assert project.wait_for(succeeding, "Complete").result == 2
    assert new.stop() == 0
    assert project.wait_for(queue.add("echo"), "Complete").processor_id == "old"


@pytest.mark.servers_only
@pytest.mark.also_on_mysql
def test_a_processor_frozen_inside_its_transaction_does_not_block_the_takeover(
    project, queue, proxy
):
    task_id = queue.add("gated")
    old = start(project, "old", lease=SHORT_LEASE, through=proxy)
    project.wait_for_start(task_id)
    start(project, "new")

    # The statement that stores the result arrives, and locks the row. No commit follows.
    result = b"THEN '1'" if is_mysql(project.database_url) else b'["1"]'
    frozen = proxy.when(result, lambda: freeze(project, old))
    project.open_gate("trial-1")
    project.open_gate("trial-2")

    assert frozen.wait(30)
    assert project.wait_for(task_id, "Complete", processor_id="new").result == 2


@pytest.mark.servers_only
def test_a_processor_that_is_cut_off_stops_its_tasks_before_another_starts_them(
    project, queue, proxy
):
    task_id = queue.add("gated")
    old = start(project, "old", lease=SHORT_LEASE, through=proxy)
    worker = project.wait_for_start(task_id)["pid"]
    start(project, "new")

    proxy.stall()
    project.wait_for_start(task_id, trial=2)
    assert not is_alive(worker)
    proxy.heal()
    old.wait_for_log("lease lost")
    project.open_gate("trial-2")

    assert project.wait_for(task_id, "Complete", processor_id="new").result == 2
    assert failed_starts(project, task_id) == [(1, "Interrupted")]


@pytest.mark.servers_only
def test_a_lone_processor_resumes_after_an_outage_longer_than_its_lease(project, queue, proxy):
    running = queue.add("gated")
    finished = queue.add("block", run_category="other")
    start(project, "alone", lease=SHORT_LEASE, through=proxy)
    worker = project.wait_for_start(running)["pid"]
    project.wait_for_start(finished)

    proxy.refuse()
    project.open_gate()
    wait_for_end(worker)
    wait_until(lambda: not live_processors(project), "the lease to run out")
    proxy.heal()
    project.open_gate("trial-2")

    assert project.wait_for(running, "Complete").result == 2
    assert failed_starts(project, running) == [(1, "Interrupted")]
    assert project.wait_for(finished, "Complete").number_of_trials == 1
