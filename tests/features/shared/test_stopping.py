"""What timeouts, cancels, a blocked loop and crashes do in a shared worker."""

import sys
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.processes import is_alive
from tests.support.waiting import wait_until


def add(queue, model, gate="never", **options):
    return queue.add(model, {"gate": gate}, run_category=f"{model}:{gate}", **options)


@pytest.fixture
def neighbour(project, queue):
    """Start a processor with one waiting shared task, and return its id and its worker's pid."""

    def start(model="async"):
        task_id = add(queue, model, "neighbour")
        project.start()
        return task_id, project.wait_for_start(task_id)["pid"]

    return start


@pytest.mark.parametrize("model", ["async", "wrapped"])
def test_an_async_task_is_cancelled_and_its_worker_lives_on(project, queue, neighbour, model):
    _, pid = neighbour()
    timed = add(queue, model, "timed", timeout=1, max_executions=1)
    late = add(queue, model, "late", deadline=datetime.now(UTC) + timedelta(seconds=2))
    cancelled = add(queue, model)
    project.wait_for_start(cancelled)

    queue.cancel([cancelled])

    project.wait_for(cancelled, "Cancelled")
    project.wait_for(timed, "Error", error_type="Timeout")
    project.wait_for(late, "Error", error_type="DeadlineExceeded")
    assert {timed, cancelled} <= {entry["id"] for entry in project.journal("cancelled")}
    assert project.wait_for_start(queue.add("async"))["pid"] == pid


@pytest.mark.any_database
def test_a_command_is_killed_with_what_it_started(project, queue, neighbour):
    script = "import subprocess as s; p = s.Popen(['sleep', '600'], start_new_session=True)\n"
    script += "print(p.pid, file=open('child.pid', 'w'), flush=True); p.wait()"
    command = {"command": [sys.executable, "-Sc", script], "shared": True}
    project.configure(services={"command": command})
    _, pid = neighbour()
    task_id = queue.add("command")
    file = project.path / "child.pid"
    child = int(wait_until(lambda: file.exists() and file.read_text()))

    queue.cancel([task_id])

    project.wait_for(task_id, "Cancelled")
    wait_until(lambda: not is_alive(child))
    assert project.wait_for_start(queue.add("async"))["pid"] == pid


@pytest.mark.parametrize("model", ["sync", "stubborn"])
def test_a_task_that_cannot_be_stopped_retires_its_worker(project, queue, neighbour, model):
    other, pid = neighbour()
    stuck = add(queue, model, timeout=0.2, max_executions=1)
    behind = queue.add("echo", run_category=f"{model}:never")

    wait_until(lambda: project.wait_for_start(queue.add("async"))["pid"] != pid, interval=0.3)
    assert [queue.get(stuck).status, queue.get(behind).status] == ["Processing", "Pending"]

    assert project.processes[0].logs("shared worker retired", id=stuck, model=model, pid=pid)

    project.open_gate("neighbour")
    project.wait_for(other, "Complete", number_of_trials=1)
    project.wait_for(stuck, "Error", error_type="Timeout")
    assert not is_alive(pid)
    project.wait_for(behind, "Complete")


@pytest.mark.any_database
def test_a_thread_that_ends_late_frees_its_category_and_has_timed_out(project, queue, neighbour):
    other, pid = neighbour()
    late = add(queue, "sync", "late", timeout=0.2, max_executions=1)
    wait_until(lambda: project.wait_for_start(queue.add("async"))["pid"] != pid, interval=0.3)

    project.open_gate("late")

    project.wait_for(late, "Error", error_type="Timeout")
    assert queue.get(other).status == "Processing"
    assert is_alive(pid)


@pytest.mark.any_database
def test_a_retired_worker_is_killed_after_shutdown_timeout(project, queue, neighbour):
    project.configure(processor={"shutdown_timeout": "500ms"})
    other, pid = neighbour()

    stuck = add(queue, "sync", timeout=0.2, max_executions=1)

    project.wait_for(stuck, "Error", error_type="Timeout")
    assert project.wait_for_start(other, trial=2)["pid"] != pid


@pytest.mark.any_database
def test_a_blocked_loop_is_named_and_timeouts_still_apply(project, queue, neighbour):
    other, pid = neighbour("sync")
    blocker = add(queue, "blocker", timeout=1, max_executions=1)

    warning = project.processes[0].wait_for_log("event loop blocked", id=blocker, model="blocker")
    assert any("in call_api" in line for line in warning["at"])

    project.open_gate("neighbour")
    project.wait_for(other, "Complete", number_of_trials=1)
    project.wait_for(blocker, "Error", error_type="Timeout")
    assert not is_alive(pid)


def test_only_the_task_that_crashes_its_worker_uses_up_its_trials(project, queue):
    project.configure(defaults={"backoff": "1h"})
    innocent = [add(queue, model, "gate", max_executions=2) for model in ("async", "sync")]
    behind = queue.add("async", run_category="async:gate")
    culprit = add(queue, "crash", max_executions=2)
    project.start()
    wait_until(lambda: len(project.starts()) == 3)

    project.open_gate("crash")

    project.wait_for(culprit, "Error", error_type="WorkerDied", number_of_trials=2)
    assert len({project.wait_for_start(each, trial=2)["pid"] for each in innocent}) == 2
    assert behind not in project.starts()
    project.open_gate()
    for task_id in innocent:
        project.wait_for(task_id, "Complete", number_of_trials=2)
    project.wait_for(behind, "Complete", number_of_trials=1)


def test_tasks_run_again_after_the_processor_is_killed(project, queue):
    ids = [add(queue, model, "gate") for model in ("async", "sync")]
    processor = project.start()
    [pid] = {project.wait_for_start(task_id)["pid"] for task_id in ids}

    processor.kill()
    wait_until(lambda: not is_alive(pid))
    project.open_gate()
    project.drain()

    assert [queue.get(each).number_of_trials for each in ids] == [2, 2]
    assert queue.count(status="Complete") == 2
