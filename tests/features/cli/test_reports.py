"""`status`, `list` and `show`, as tables and as JSON."""

import re
from datetime import datetime

import pytest

from tests.support.assertions import assert_clear_message

STATUSES = ["Pending", "Processing", "Complete", "Error", "Cancelled"]
COMPLETE, FAILED, RUNNING, WAITING = 1, 2, 3, 4


@pytest.fixture(scope="module")
def project(module_project):
    project, queue = module_project, module_project.queue
    project.env["COLUMNS"] = "160"
    project.configure(processor={"workers": 1}, defaults={"backoff": 0})
    queue.add("echo", {"note": "[bold]fragile[/]"}, run_category="mail")
    queue.add("fail", run_category="mail", max_executions=2)
    project.start("--name", "main")
    project.wait_for(FAILED, "Error", number_of_trials=2)
    queue.add("block", run_category="import")
    queue.add("echo", run_category="import")
    project.wait_for_start(RUNNING)
    return project


@pytest.mark.every_database
def test_status_counts_each_category_and_names_the_processors(project):
    status = project.report("status")

    counts = {row["run_category"]: [row[name] for name in STATUSES] for row in status["categories"]}
    assert counts == {"import": [1, 1, 0, 0, 0], "mail": [0, 0, 1, 1, 0]}
    [processor] = status["processors"]
    assert "main" in processor.values()


def test_status_is_a_table_with_a_line_per_category(project):
    shown = project.invoke("status").stdout

    assert all(name.lower() in shown.lower() for name in STATUSES)
    assert re.search(r"mail\D+1\D+1|mail\D+0\D+0\D+1\D+1", shown)
    assert "import" in shown


@pytest.mark.parametrize(
    ("args", "ids"),
    [
        ([], [COMPLETE, FAILED, RUNNING, WAITING]),
        (["--status", "Error"], [FAILED]),
        (["--category", "imp*"], [RUNNING, WAITING]),
        (["--model", "echo", "--category", "mail"], [COMPLETE]),
        (["--status", "Cancelled"], []),
    ],
    ids=str,
)
def test_list_selects_tasks(project, args, ids):
    assert sorted(task["id"] for task in project.report("list", *args)) == ids


def test_list_stops_at_its_limit(project):
    assert len(project.report("list", "--limit", 3)) == 3


def test_list_is_a_table_with_a_line_per_task(project):
    lines = project.invoke("list").stdout.splitlines()

    for words in [("1", "echo", "mail", "Complete"), ("2", "fail", "mail", "Error")]:
        assert sum(set(words) <= set(line.split()) for line in lines) == 1


def test_json_has_the_columns_as_keys(project, queue):
    [listed] = project.report("list", "--status", "Complete")

    for task in (listed, project.report("show", COMPLETE)):
        assert task["payload"] == task["result"] == {"note": "[bold]fragile[/]"}
        assert (task["run_category"], task["number_of_trials"]) == ("mail", 1)
        assert datetime.fromisoformat(task["finished"]) == queue.get(COMPLETE).finished


def test_show_gives_the_history(project):
    history = project.report("show", FAILED)["history"]
    shown = project.invoke("show", FAILED).stdout

    assert [(t["trial"], t["error_type"]) for t in history] == [
        (1, "ValueError"),
        (2, "ValueError"),
    ]
    assert "out of paper" in shown


def test_show_prints_a_payload_as_it_is(project):
    assert "[bold]fragile[/]" in project.invoke("show", COMPLETE).stdout


@pytest.mark.parametrize("task_id", [999, 2**40])
def test_show_exits_1_for_a_task_that_does_not_exist(project, task_id):
    assert_clear_message(project.invoke("show", task_id, exit_code=1), str(task_id))


@pytest.mark.every_database
def test_a_row_with_broken_json_can_still_be_listed_and_shown(project):
    project.sql("UPDATE queue SET payload = '{broken' WHERE id = :id", id=WAITING)

    assert WAITING in [task["id"] for task in project.report("list")]
    assert "{broken" in project.invoke("show", WAITING).stdout
