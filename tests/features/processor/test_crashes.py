"""A processor that is killed, or whose worker dies in the middle of a batch."""

import signal

import pytest

from tests.support.processes import is_alive
from tests.support.waiting import wait_until

SERVICES = """
    import os, subprocess

    from probes import note, pass_gate
    from queued import current_task, service

    @service("quick")
    def quick(payload):
        if payload.get("helper"):
            note("helper", helper=subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        note("start")
        if payload.get("block"):
            pass_gate()
        if payload.get("exit") and current_task().number_of_trials == 1:
            os._exit(1)
"""


@pytest.fixture(autouse=True)
def services(project):
    project.add_services(SERVICES)
    # Far longer than a test may take, so that waiting for either would fail it.
    project.configure(processor={"lease": "1h"}, defaults={"backoff": "1h"})


def quick(count, **payload):
    return [{"model": "quick", "payload": payload}] * count


@pytest.mark.every_database
def test_after_kill_9_nothing_survives_and_a_restart_resumes_at_once(project, queue):
    interrupted = queue.add("quick", {"block": True})
    behind = queue.add("echo")
    only_once = queue.add(
        "quick", {"block": True, "helper": True}, run_category="other", max_executions=1
    )
    processor = project.start()
    workers = [project.wait_for_start(task_id)["pid"] for task_id in (interrupted, only_once)]
    helper = project.journal("helper")[0]["helper"]

    processor.kill()
    wait_until(lambda: not any(map(is_alive, [*workers, helper])), "the workers to end")
    project.open_gate()
    project.drain()

    assert project.starts(category="default") == [interrupted, interrupted, behind]
    assert project.wait_for(interrupted, "Complete").number_of_trials == 2
    assert [(t.trial, t.error_type) for t in queue.history(interrupted)] == [(1, "Interrupted")]
    task = queue.get(only_once)
    assert (task.status, task.error_type, task.run_at) == ("Error", "Interrupted", None)
    assert project.starts(category="other") == [only_once]


def test_kill_9_in_a_batch_loses_nothing_and_never_undercounts(project, queue):
    ids = queue.add_many([*quick(200), *quick(1, block=True), *quick(200)])
    processor = project.start()
    project.wait_for_start(ids[200])

    processor.kill()
    successor = project.start()
    project.wait_for_start(ids[200], trial=2)
    project.open_gate()
    project.wait_for(ids[-1], "Complete")
    assert successor.stop() == 0

    starts = project.starts()
    before, after = starts[:201], starts[201:]
    assert before == ids[:201]
    assert after == ids[ids.index(after[0]) :]
    for task_id, status, trials in project.sql("SELECT id, status, number_of_trials FROM queue"):
        assert status == "Complete"
        assert trials >= starts.count(task_id)


@pytest.mark.any_database
def test_batch_size_1_commits_each_task_before_the_next_starts(project, queue):
    project.configure(processor={"batch_size": 1})
    ids = queue.add_many([*quick(50), *quick(1, block=True), *quick(50)])
    project.start()
    project.wait_for_start(ids[50])

    assert project.sql("SELECT status, number_of_trials FROM queue ORDER BY id") == [
        *[("Complete", 1)] * 50,
        ("Processing", 1),
        *[("Pending", 0)] * 50,
    ]


def test_a_worker_that_dies_in_a_batch_costs_its_neighbours_nothing(project, queue):
    project.configure(processor={"workers": 1}, defaults={"backoff": 0})
    ids = queue.add_many([*quick(200), *quick(1, exit=True), *quick(200)])

    project.drain()

    assert project.starts() == [*ids[:201], *ids[200:]]
    assert project.sql(
        "SELECT id, status, number_of_trials FROM queue "
        "WHERE status <> 'Complete' OR number_of_trials <> 1"
    ) == [(ids[200], "Complete", 2)]


@pytest.mark.any_database
def test_workers_end_even_if_the_guard_is_killed_with_the_processor(project, queue):
    ids = [queue.add("quick", {"block": True}, run_category=name) for name in "ab"]
    processor = project.start()
    workers = [project.wait_for_start(task_id)["pid"] for task_id in ids]
    (guard,) = (child for child in processor.descendants() if "guard.py" in child.cmdline()[-1])

    processor.signal(signal.SIGSTOP)
    guard.kill()
    processor.kill()

    wait_until(lambda: not any(map(is_alive, workers)), "the workers to end")
