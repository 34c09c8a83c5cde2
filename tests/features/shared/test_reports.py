"""The command line and the dashboard show slots, and say what a shared task waits for."""

import pytest

from tests.support.dashboard import open_app
from tests.support.waiting import wait_until


def add(queue, model, category, gate="gate"):
    return queue.add(model, {"gate": gate}, run_category=category)


def reason(queue, task_id):
    return queue.details(task_id).waiting_for.reason


def page(queue, path):
    return open_app(queue).test_client().get(path).text


def test_slots_in_use_are_shown_and_a_task_waits_for_one(project, queue):
    project.configure(processor={"shared_workers": 2, "tasks_per_worker": 2})
    *_, last = [add(queue, "async", f"c:{number}") for number in range(5)]
    project.start()

    wait_until(lambda: queue.processors()[0].slots_in_use == 4)

    [processor] = project.report("status")["processors"]
    assert (processor["slots_in_use"], processor["slots"]) == (4, 4)
    assert "4 of 4" in project.invoke("status").stdout
    assert "4 of 4" in page(queue, "/")
    assert {"queued_slots 4.0", "queued_slots_in_use 4.0"} < {*page(queue, "/metrics").split("\n")}
    shown = project.report("show", last)
    assert (shown["waiting_for"]["reason"], shown["shared"]) == ("slot", True)
    assert "4 of 4 are in use" in shown["waiting_for"]["message"]
    assert "waiting for a slot" in page(queue, f"/tasks/{last}")

    project.open_gate()
    wait_until(lambda: queue.processors()[0].slots_in_use == 0)


@pytest.mark.parametrize(
    ("model", "other_kind", "plain_reason"),
    [("async", "block", "slot"), ("block", "async", "worker")],
)
def test_a_task_waits_for_a_higher_rank_only_if_that_wants_its_kind_of_worker(
    project, queue, model, other_kind, plain_reason
):
    project.configure(processor={"workers": 1, "tasks_per_worker": 1})
    project.configure(categories={"vip:*": {"rank": 5}})
    running = [add(queue, model, "first"), add(queue, other_kind, "second")]
    project.start()
    wait_until(lambda: sorted(project.starts()) == running and queue.processors()[0].slots)
    task_id = add(queue, model, "mail")
    add(queue, other_kind, "vip:other")
    assert reason(queue, task_id) == plain_reason

    urgent = add(queue, model, "vip:7")

    assert (reason(queue, task_id), reason(queue, urgent)) == ("rank", plain_reason)
    assert '"vip:7" (rank 5)' in project.invoke("show", task_id).stdout
    queue.pause("vip:7")
    assert reason(queue, task_id) == plain_reason


def test_a_task_is_shown_as_shared_until_a_crash_and_again_after_a_replay(project, queue):
    task_id = queue.add("crash", max_executions=2)
    project.open_gate("crash")
    project.drain()

    shown = project.report("show", task_id)
    assert (shown["shared"], shown["crashed_while_shared"]) == (False, True)
    assert "no longer, because its shared worker died" in project.invoke("show", task_id).stdout
    assert "no longer, because its shared worker died" in page(queue, f"/tasks/{task_id}")

    queue.retry([task_id])
    assert queue.details(task_id).shared
    assert not queue.details(queue.add("echo")).shared


@pytest.mark.any_database
def test_services_are_listed_as_shared_unless_they_are_transactional(project):
    settings = {each["model"]: each["settings"] for each in project.report("services")}

    assert settings["async"] == {"shared": True}
    assert settings["booking"] == {"transactional": True}
