"""A processor that cannot start or store work says so everywhere, and recovers by itself."""

import os
import signal

import pytest

from tests.support.dashboard import open_app
from tests.support.triggers import MESSAGE, allow, refuse
from tests.support.waiting import wait_until


def unhealthy(project):
    def report():
        done = project.invoke("health", exit_code=None)
        return done.exit_code == 1 and done.stdout

    return wait_until(report, "queue health to fail", interval=0.2)


def wait_until_healthy(project):
    wait_until(lambda: project.invoke("health", exit_code=None).exit_code == 0, interval=0.2)


def reason(project, task_id):
    return project.report("show", task_id)["waiting_for"]


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("source", "cause"),
    [("def broken(:", "SyntaxError"), ("import time\ntime.sleep(3600)", "shop.py:2")],
    ids=["syntax error", "stuck import"],
)
def test_workers_that_cannot_start_are_reported(project, source, cause):
    project.add_services("", module="shop")
    project.configure(processor={"workers": 1, "import_timeout": "5s"})
    processor, queue = project.start(), project.queue
    worker = project.wait_for_start(queue.add("block"))["pid"]
    project.write("shop.py", source)
    os.kill(worker, signal.SIGKILL)
    task_id = queue.add("echo", run_category="other")

    assert cause in unhealthy(project)
    assert cause in processor.wait_for_log("work stalled", kind="worker")["reason"]
    assert reason(project, task_id)["reason"] == "no_worker"
    assert cause in reason(project, task_id)["message"]
    assert "cannot start a worker" in project.invoke("status").stdout
    client = open_app(queue).test_client()
    assert cause in client.get("/").text
    assert 'queued_problems{kind="worker"} 1.0' in client.get("/metrics").text

    project.write("shop.py", "")

    project.wait_for(task_id, "Complete", number_of_trials=1)
    wait_until_healthy(project)


@pytest.mark.any_database
def test_an_import_that_is_stuck_at_the_start_exits_78_and_says_where(project):
    project.add_services("import threading\nthreading.Event().wait()", module="shop")
    project.configure(processor={"import_timeout": "2s"})

    assert "shop.py:2" in project.run("processor", exit_code=78).stderr


def test_a_refusal_that_is_about_no_task_is_reported_and_fails_none(project, queue):
    task_id = queue.add("echo")
    refuse(project, "INSERT", "NEW.seat = 0", table="queue_lanes")
    project.start()

    assert MESSAGE in unhealthy(project)
    assert reason(project, task_id)["reason"] == "stalled"

    allow(project)

    project.wait_for(task_id, "Complete", number_of_trials=1)
    wait_until_healthy(project)


@pytest.mark.servers_only
def test_an_outcome_that_a_lock_keeps_out_is_reported(project, queue):
    task_id = queue.add("block")
    project.start()
    project.wait_for_start(task_id)

    with project.engine.begin() as operator:
        operator.exec_driver_sql(f"SELECT id FROM queue WHERE id = {task_id} FOR UPDATE")
        project.open_gate()
        assert f"keeps task {task_id} locked" in unhealthy(project)

    project.wait_for(task_id, "Complete")
    wait_until_healthy(project)


def test_show_says_how_many_categories_take_turns(project, queue):
    project.start("--workers", "1")
    project.wait_for_start(queue.add("block"))
    task_id = queue.add("echo", run_category="mail")
    assert reason(project, task_id)["reason"] == "worker"

    queue.add_many({"model": "echo", "run_category": f"hook:{n}"} for n in range(2000))

    assert reason(project, task_id)["reason"] == "turn"
    assert "2,000 others" in reason(project, task_id)["message"]
