"""A processor that cannot start its work."""

import pytest

from tests.support.assertions import assert_clear_message
from tests.support.ports import free_port
from tests.support.project import Project
from tests.support.waiting import wait_until


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("source", "cause"),
    [("import a_missing_library", "a_missing_library"), ("import os; os._exit(3)", "3")],
    ids=["raises", "exits"],
)
def test_services_that_cannot_load_exit_78_and_charge_no_task(project, queue, source, cause):
    task_id = queue.add("echo")
    project.add_services(source, module="broken")

    done = project.run("processor", exit_code=78)

    assert cause in done.stderr.rpartition("processor started")[2]
    task = queue.get(task_id)
    assert (task.status, task.number_of_trials) == ("Pending", 0)


def test_stop_when_empty_exits_1_if_it_cannot_connect(tmp_path):
    port = free_port()
    with Project(tmp_path, f"postgresql://queue:hunter2@127.0.0.1:{port}/shop") as project:
        done = project.run("processor", "--stop-when-empty", exit_code=1)

    assert_clear_message(done, str(port))
    assert "hunter2" not in done.stderr


def test_the_daemon_waits_for_a_database_that_is_not_there_yet(tmp_path, postgres):
    with Project(tmp_path, postgres.url("not_there_yet")) as project:
        processor = project.spawn("processor")
        wait_until(lambda: "not_there_yet" in processor.stderr, "a complaint")

        postgres.create_database("not_there_yet")

        processor.wait_for_log("processor started")
        assert project.wait_for(project.queue.add("echo"), "Complete").number_of_trials == 1


def test_a_missing_database_is_not_blamed_on_a_stopped_server(tmp_path, postgres):
    with Project(tmp_path, postgres.url("never_made")) as project:
        assert_clear_message(project.invoke("status", exit_code=1), "create it")
