"""Tests `queue reload`, `unknown_service_wait` and the runbook's repair, with real processors."""

import pytest

from queued import Processor
from tests.support import manual

SERVICE = """
    from queued import service

    @service("new")
    def new(payload):
        return "version {}"

    @service("billing.invoice", max_executions=1)
    def invoice(payload):
        return payload["order"]
"""


def test_reload_waits_for_new_code_and_reports_a_refusal(project):
    project.add_services(SERVICE.format(1))
    queue = project.queue
    assert "no processor is running" in project.invoke("reload", exit_code=1).stderr
    project.start("--name", "one")
    assert 'named "on"' in project.invoke("reload", "--name", "on", exit_code=1).stderr
    project.write("services.py", "raise RuntimeError('half a deployment')")
    assert "half a deployment" in project.invoke("reload", "--wait", exit_code=1).stderr
    assert queue.wait(queue.add("new"), 60) == "version 1"
    project.write("services.py", SERVICE.format(22))
    assert [each["state"] for each in project.report("reload", "--wait")] == ["reloaded"]
    assert queue.wait(queue.add("new"), 60) == "version 22"


@pytest.mark.any_database
def test_a_processor_in_an_application_is_skipped(project):
    with project._forgetting_imports(), Processor(project.queue):
        assert [each.state for each in project.queue.reload(wait=True)] == ["skipped"]


def test_an_unknown_service_waits_in_its_place_for_a_processor_that_knows_it(project):
    project.configure(processor={"unknown_service_wait": "1h"})
    queue = project.queue
    before, unknown, behind = (queue.add(model) for model in ("echo", "new", "echo"))
    project.sql("UPDATE queue SET created = '2020-01-01 00:00:00'")
    project.start("--name", "old")
    project.wait_for(before, "Complete")
    project.wait_for(queue.add("echo", run_category="other"), "Complete")
    assert queue.count(status="Pending") == 2
    assert queue.details(unknown).waiting_for.reason == "unknown_service"
    project.add_services(SERVICE.format(1))
    project.start("--name", "new")
    last = project.wait_for(behind, "Complete")
    task = queue.get(unknown)
    assert (task.result, task.number_of_trials) == ("version 1", 1)
    assert task.finished <= last.finished


def test_the_wait_ends_and_then_the_task_fails(project):
    waiting = {"unknown_service_wait": "3s", "poll_interval": "1h"}
    project.configure(processor=waiting, defaults={"backoff": 0})
    task_id = project.queue.add("new")
    with project._forgetting_imports(), Processor(project.queue) as processor:
        assert processor.get_task() is None
    project.start()
    task = project.wait_for(task_id, "Error", number_of_trials=10)
    assert task.error_type == "UnknownService"
    assert (task.first_processed - task.created).total_seconds() >= 2.99


@pytest.mark.any_database
def test_a_bad_deployment_is_repaired_by_the_commands_in_the_runbook(project):
    project.add_services(SERVICE.format(1))
    queue, orders = project.queue, range(18421, 18425)
    queue.pause("invoice:18424")
    ids = [
        queue.add("billing.invoice", {"order_id": n}, run_category=f"invoice:{n}") for n in orders
    ]
    project.start()
    for task_id in ids[:3]:
        project.wait_for(task_id, "Error")
    for block in manual.blocks("runbook.md", "Repair a bad deployment"):
        manual.run_console(project, block)
    assert [project.wait_for(task_id, "Complete").result for task_id in ids] == list(orders)
