import os
import signal

import pytest

from tests.support.processes import is_alive
from tests.support.waiting import wait_until

VERSION = """
    from queued import service

    @service("version")
    def version(payload):
        return {!r}
"""


def complaints(processor):
    return processor.logs(level="error") + processor.logs(level="warning")


@pytest.mark.any_database
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_stop_signal_lets_the_running_task_finish_and_starts_no_other(project, queue, number):
    running, behind = queue.add("block"), queue.add("echo")
    processor = project.start()
    worker = project.wait_for_start(running)["pid"]

    os.killpg(processor.pid, number)  # to the whole group, as a terminal sends it
    project.open_gate()

    assert processor.wait() == 0
    tasks = [queue.get(running), queue.get(behind)]
    assert [(t.status, t.number_of_trials) for t in tasks] == [("Complete", 1), ("Pending", 0)]
    assert not is_alive(worker)


def test_tasks_that_outlast_shutdown_timeout_are_interrupted(project, queue):
    project.configure(processor={"shutdown_timeout": "100ms"})
    again = queue.add("block", run_category="a")
    last_trial = queue.add("block", run_category="b", max_executions=1)
    processor = project.start()
    workers = [project.wait_for_start(task_id)["pid"] for task_id in (again, last_trial)]

    assert processor.stop() == 0

    tasks = [queue.get(again), queue.get(last_trial)]
    assert [(t.status, t.number_of_trials, t.run_at) for t in tasks] == [
        ("Pending", 1, None),
        ("Error", 1, None),
    ]
    assert [queue.history(t.id)[0].error_type for t in tasks] == ["Interrupted"] * 2
    assert processor.logs("task interrupted", id=again)
    assert not any(map(is_alive, workers))


@pytest.mark.any_database
def test_a_second_signal_interrupts_at_once(project, queue):
    project.configure(processor={"shutdown_timeout": "1h"})
    task_id = queue.add("block")
    processor = project.start()
    project.wait_for_start(task_id)

    processor.signal(signal.SIGTERM)
    processor.signal(signal.SIGINT)  # two of a kind could merge into one

    assert processor.wait() == 0
    assert queue.get(task_id).status == "Pending"


@pytest.mark.any_database
def test_sighup_brings_new_code_and_settings_without_interrupting_a_task(project, queue):
    project.add_services(VERSION.format("old"))
    running = queue.add("block", run_category="slow")
    processor = project.start()
    old_worker = project.wait_for_start(running)["pid"]

    project.add_services(VERSION.format("brand new"))
    project.configure(defaults={"max_executions": 1})
    processor.signal(signal.SIGHUP)

    wait_until(lambda: project.wait_for(queue.add("version"), "Complete").result == "brand new")
    wait_until(lambda: project.wait_for(queue.add("fail"), "Error").run_at is None)
    project.open_gate()
    assert project.wait_for(running, "Complete").number_of_trials == 1
    wait_until(lambda: not is_alive(old_worker), "the old worker to be replaced")


@pytest.mark.any_database
def test_sighup_keeps_the_old_when_the_configuration_or_the_code_is_broken(project, queue):
    project.add_services(VERSION.format("old"))
    processor = project.start()
    project.wait_for(queue.add("version"), "Complete")

    project.configure(processor={"wrokers": 2})
    processor.signal(signal.SIGHUP)
    wait_until(lambda: "wrokers" in str(complaints(processor)), "a complaint about the key")
    assert project.wait_for(queue.add("version"), "Complete").result == "old"

    project.configure(processor={"wrokers": None})
    project.add_services("raise RuntimeError('half deployed')")
    processor.signal(signal.SIGHUP)
    wait_until(lambda: "half deployed" in str(complaints(processor)), "a complaint about the code")
    assert project.wait_for(queue.add("version"), "Complete").result == "old"
    assert processor.stop() == 0
