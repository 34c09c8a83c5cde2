"""Shared services work together with the other features, and outside a daemon."""

import os
import signal
import sys

import pytest

from tests.support.processes import is_alive
from tests.support.waiting import wait_until


def test_a_transactional_service_gets_an_ordinary_worker(project, queue):
    shared, booking = queue.add("sync"), queue.add("booking")

    project.drain()

    assert queue.get(booking).result == 7
    assert project.wait_for_start(booking)["pid"] != project.wait_for_start(shared)["pid"]


def test_concurrency_is_filled_with_slots_and_never_exceeded(project, queue):
    project.configure(processor={"workers": 1}, categories={"default": {"concurrency": 30}})
    ids = queue.add_many([{"model": "async", "payload": {"gate": "gate"}}] * 90)
    project.start()

    wait_until(lambda: len(project.starts()) >= 30)
    project.wait_for(queue.add("async", run_category="other"), "Complete")
    assert sorted(project.starts(category="default")) == ids[:30]

    project.open_gate()
    wait_until(lambda: queue.count(category="default", status="Complete") == 90)


def test_a_snooze_uses_no_trial_and_holds_the_category(project, queue):
    project.configure(categories={"default": {"on_error": "hold"}})
    snoozer, behind = queue.add("snoozer"), queue.add("async")
    project.start()

    project.wait_for(behind, "Complete")

    assert project.starts() == [snoozer, snoozer, behind]


@pytest.mark.any_database
@pytest.mark.parametrize("model", ["forker", "forker.async"])
def test_forked_children_exit_cleanly_and_report_nothing(project, queue, model):
    task_id = queue.add(model)

    project.drain()

    assert queue.get(task_id).result == [0, 0]


def test_a_peer_takes_over_shared_tasks_which_stay_shared(project, queue):
    project.configure(processor={"lease": 2})
    ids = [queue.add(model, {"gate": "gate"}, run_category=model) for model in ("async", "sync")]
    first = project.start("--name", "first")
    [pid] = {project.wait_for_start(task_id)["pid"] for task_id in ids}
    project.start("--name", "second")

    first.kill()

    assert len({project.wait_for_start(task_id, trial=2)["pid"] for task_id in ids}) == 1
    assert not is_alive(pid)
    project.open_gate()
    for task_id in ids:
        project.wait_for(task_id, "Complete", processor_id="second")


@pytest.mark.any_database
def test_ctrl_c_lets_tasks_finish_and_a_second_interrupts_them(project, queue):
    quick, slow = (queue.add("async", {"gate": gate}, run_category=gate) for gate in "ab")
    processor = project.start()
    wait_until(lambda: len(project.starts()) == 2)

    os.killpg(processor.pid, signal.SIGINT)
    processor.wait_for_log("processor stopping", running=2)
    project.open_gate("a")
    project.wait_for(quick, "Complete")
    os.killpg(processor.pid, signal.SIGINT)

    assert processor.wait() == 0
    assert (queue.get(slow).status, queue.details(slow).shared) == ("Pending", True)


STUCK_IN_LATER_WORKERS = """
    from probes import FOLDER, pass_gate

    if (FOLDER / "loaded").exists():
        pass_gate("import")
    (FOLDER / "loaded").touch()
"""


@pytest.fixture
def stuck_import(project):
    project.add_services(STUCK_IN_LATER_WORKERS, "stuck")
    project.configure(processor={"workers": 1, "import_timeout": "4s"})


@pytest.mark.any_database
def test_a_shared_worker_that_cannot_load_is_reported_and_recovers(project, queue, stuck_import):
    task_id = queue.add("async")
    project.start()

    wait_until(lambda: queue.details(task_id).waiting_for.reason == "no_worker")
    assert "stuck.py:5" in project.invoke("health", exit_code=1).output

    project.open_gate("import")
    project.wait_for(task_id, "Complete", number_of_trials=1)
    wait_until(lambda: not queue.processors()[0].problems)


@pytest.mark.any_database
def test_stop_when_empty_gives_up_if_no_shared_worker_can_load(project, queue, stuck_import):
    shared, ordinary = queue.add("async"), queue.add("echo", run_category="other")

    done = project.run("processor", "--stop-when-empty", exit_code=None)

    assert done.returncode != 0
    assert "import_timeout" in done.stderr
    assert [queue.get(shared).status, queue.get(ordinary).status] == ["Pending", "Complete"]


IN_PROCESS = """
from queued import Processor, Queue, testing
import services

queue = Queue.from_config()
queue.add_many({"model": model} for model in ("async", "sync"))
with Processor(queue) as processor:
    while task := processor.get_task():
        processor.execute(task)
queue.add("tree")
testing.drain(queue)
assert testing.run(services.wait_async, {"n": 1}).result["payload"] == {"n": 1}
"""


def test_the_in_process_processor_and_the_test_helpers_run_shared_services(project, queue):
    program = project.spawn("-c", IN_PROCESS, program=sys.executable)

    assert program.wait() == 0, program.stderr
    assert [task.status for task in queue.list()] == ["Complete"] * 6
    assert {entry["pid"] for entry in project.journal("start")} == {program.pid}
