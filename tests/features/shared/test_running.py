"""Shared workers run many tasks at once, and keep all that ordinary workers promise."""

import itertools
import signal
import sys

import pytest

from tests.support.processes import is_alive
from tests.support.waiting import wait_until


def add_gated(queue, models, gate="gate"):
    return queue.add_many(
        {"model": model, "payload": {"gate": gate}, "run_category": f"{gate}:{number}"}
        for number, model in enumerate(models)
    )


def test_many_tasks_run_at_once_up_to_the_slots_and_each_is_its_own_current_task(project, queue):
    project.configure(processor={"shared_workers": 2, "tasks_per_worker": 15, "workers": 1})
    ids = add_gated(queue, ["async", "sync", "wrapped"] * 12)
    processor = project.start()

    wait_until(lambda: len(project.starts()) == 30)
    project.wait_for(queue.add("echo"), "Complete")
    starts = [entry for entry in project.journal("start") if entry["id"] in ids]
    assert len(starts) == 30
    assert len({entry["pid"] for entry in starts}) == 2
    assert len({(entry["pid"], entry["loop"]) for entry in starts if "loop" in entry}) == 2

    project.open_gate()
    for task_id in ids:
        task = project.wait_for(task_id, "Complete", number_of_trials=1)
        assert (task.result["id"], task.meta_data) == (task_id, {"seen": task_id})
        assert processor.logs(f"about task {task_id}", id=task_id)


@pytest.mark.every_database
def test_a_category_that_mixes_kinds_runs_one_task_at_a_time_in_order(project, queue):
    models = itertools.cycle(["async", "echo", "sync", "sync", "async", "echo", "echo"])
    ids = queue.add_many({"model": next(models), "run_category": f"c:{n % 5}"} for n in range(150))

    project.drain()

    for number in range(5):
        seen = [(entry["event"], entry["id"]) for entry in project.journal(category=f"c:{number}")]
        assert seen == [(event, each) for each in ids[number::5] for event in ("start", "end")]


def test_a_tree_runs_with_its_hooks(project, queue):
    root = queue.add("tree")

    project.drain()

    assert queue.get(root).status == "Complete"
    assert project.starts() == [root, root + 1, root + 2, root + 3]
    assert project.journal("completed")[0]["counts"]["Complete"] == 3
    assert project.journal("cleanup")[0]["children"] == ["async", "echo", "sync"]


def test_a_failed_shared_task_holds_its_category(project, queue):
    project.configure(categories={"default": {"on_error": "hold"}})
    failed, behind = queue.add("exit.sync"), queue.add("async")

    project.drain()

    assert [queue.get(failed).status, queue.get(behind).status] == ["Error", "Pending"]


@pytest.mark.any_database
def test_a_rate_limit_applies(project, queue):
    project.configure(limits={"api": {"rate": "3/h"}}, defaults={"limit": "api"})
    queue.add_many({"model": "async", "run_category": f"c:{n}"} for n in range(10))
    processor = project.start()

    wait_until(lambda: queue.count(status="Complete"))
    processor.stop()

    assert len(project.starts()) <= 3


@pytest.mark.any_database
@pytest.mark.parametrize("hook", ["sync_hook", "async_hook"])
def test_around_task_is_per_task(project, queue, hook):
    project.configure(hooks={"around_task": f"services:{hook}"})
    ids = add_gated(queue, ["async", "sync", "wrapped"] * 2)
    project.start()

    wait_until(lambda: len(project.starts()) == len(ids))
    project.open_gate()

    for task_id in ids:
        assert project.wait_for(task_id, "Complete").result["request_id"] == task_id
        assert project.journal("left", id=task_id, request_id=task_id)


@pytest.mark.any_database
def test_a_service_class_is_built_once_and_sys_exit_fails_only_its_trial(project, queue):
    exits = [("exit.sync", {}), ("exit.async", {}), ("exit.async", {"nested": True})]
    counters = queue.add_many({"model": "counter", "run_category": f"c:{n}"} for n in range(8))
    failing = [queue.add(model, payload) for model, payload in exits]
    counters.append(queue.add("counter"))

    project.drain()

    assert [queue.get(task_id).error_type for task_id in failing] == ["SystemExit"] * 3
    [(_, built)] = {tuple(queue.get(task_id).result) for task_id in counters}
    assert built == 1


@pytest.mark.any_database
def test_commands_run_side_by_side(project, queue):
    script = "import os, sys, time\nopen(os.environ['QUEUED_TASK_ID'] + '.run', 'w')\n"
    script += "while not os.path.exists('gate.open'): time.sleep(0.01)\nprint(os.getppid())"
    command = {"command": [sys.executable, "-Sc", script], "shared": True}
    project.configure(services={"command": command}, processor={"workers": 1})
    ids = add_gated(queue, ["command"] * 4)
    project.start()

    wait_until(lambda: len(list(project.path.glob("*.run"))) == 4)
    project.open_gate()

    assert len({project.wait_for(task_id, "Complete").result for task_id in ids}) == 1


@pytest.mark.any_database
def test_after_a_reload_the_old_worker_finishes_its_tasks_and_ends(project, queue):
    project.configure(hooks={"worker_stop": "services:stop_hook"})
    [old] = add_gated(queue, ["async"])
    processor = project.start()
    old_pid = project.wait_for_start(old)["pid"]

    processor.signal(signal.SIGHUP)
    processor.wait_for_log("processor reloaded")

    assert project.wait_for_start(queue.add("async"))["pid"] != old_pid
    project.open_gate()
    project.wait_for(old, "Complete", number_of_trials=1)
    wait_until(lambda: not is_alive(old_pid))
    assert (project.path / f"stopped.{old_pid}").exists()


@pytest.mark.any_database
def test_a_worker_past_max_worker_memory_finishes_its_tasks_and_is_replaced(project, queue):
    project.configure(processor={"max_worker_memory": "120MB"})
    [neighbour] = add_gated(queue, ["async"])
    project.start()
    pid = project.wait_for_start(neighbour)["pid"]

    queue.add("leak")

    assert project.wait_for_start(queue.add("sync"))["pid"] != pid
    project.open_gate()
    project.wait_for(neighbour, "Complete", number_of_trials=1)
    wait_until(lambda: not is_alive(pid))


def test_shutdown_waits_for_tasks_and_then_interrupts_the_rest(project, queue):
    project.configure(processor={"shutdown_timeout": "3s"})
    quick = add_gated(queue, ["async", "sync"], "quick")
    slow = add_gated(queue, ["async", "sync"], "slow")
    processor = project.start()
    wait_until(lambda: len(project.starts()) == 4)

    processor.signal(signal.SIGTERM)
    processor.wait_for_log("processor stopping", running=4)
    project.open_gate("quick")

    assert processor.wait() == 0
    assert [queue.get(each).status for each in quick + slow] == ["Complete"] * 2 + ["Pending"] * 2


@pytest.mark.any_database
def test_max_tasks_counts_shared_tasks(project, queue):
    queue.add_many({"model": "async", "run_category": f"c:{n}"} for n in range(20))

    project.run("processor", "--max-tasks", 7)

    assert queue.count(status="Complete") == len(project.starts()) == 7
