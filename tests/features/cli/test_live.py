"""Commands that need a processor at work."""

import json
import re

import pytest

from tests.features.cli.references import DOCS
from tests.support.waiting import wait_until

SERVICES = """
    from probes import pass_gate
    from queued import service

    @service("import")
    class Import:
        def run(self, task):
            for _ in range(30):
                task.add_child("import.file", run_category="files")

    @service("import.file")
    class ImportFile:
        def run(self, task):
            task.progress(1500, 6000)
            pass_gate("never")
"""


@pytest.fixture(scope="module")
def project(module_project):
    module_project.add_services(SERVICES)
    module_project.configure(schedules={"yearly": {"cron": "0 0 1 1 *", "model": "echo"}})
    module_project.start("--name", "main")
    return module_project


def test_wait_prints_the_result(project):
    done = project.invoke("add", "echo", '{"a": 1}', "--wait", "--no-check")

    assert json.loads(done.stdout) == {"a": 1}


def test_wait_reports_a_failure_and_exits_1(project):
    args = ("add", "fail", "--max-executions=1", "--wait", "--no-check")

    plain, as_json = (
        project.invoke(*args, exit_code=1),
        project.invoke(*args, "--json", exit_code=1),
    )

    assert plain.stdout == ""
    assert "ValueError: out of paper" in plain.stderr
    assert json.loads(as_json.stdout)["error_type"] == "ValueError"


def test_show_draws_a_tree_with_progress_and_cancel_stops_it(project):
    parent = project.queue.add("import", run_category="import")
    wait_until(lambda: "25%" in project.invoke("show", parent).stdout)
    first, second = (task.id for task in project.queue.list(parent=parent, limit=2))

    shown = project.invoke("show", parent).stdout

    assert "waiting for children" in shown
    assert "30 children: 29 Pending, 1 Processing" in shown
    assert f"{first} import.file Processing in files  1,500 of 6,000 (25%)" in shown
    assert f"10 more: queue list --parent {parent}" in shown
    assert len(project.report("list", "--parent", parent)) == 30
    waiting = project.report("show", second)["waiting_for"]
    assert (waiting["reason"], waiting["task_id"]) == ("behind", first)
    assert project.invoke("cancel", parent).stdout.splitlines() == [
        f"Cancelled 1 task and 30 descendants: {parent}.",
        f"Stopping what runs now: {first}.",
    ]
    project.wait_for(first, "Cancelled")


def test_health_can_ask_for_one_processor(project):
    project.invoke("health", "--name", "main", "--category", "mail", exit_code=0)
    project.invoke("health", "--name", "other", exit_code=1)


def test_doctor_notices_settings_that_the_processor_has_not_read(project):
    project.configure(categories={"mail": {"concurrency": 2}})

    shown = project.invoke("doctor").stdout

    assert "1 alive: main" in shown
    assert "[categories.mail]; send them SIGHUP" in shown


def test_the_manual_names_every_key_of_each_report(project):
    project.wait_for(project.queue.add("fail", max_executions=1), "Error")
    page = (DOCS / "cli.md").read_text()
    commands = "status,errors,retry --all --dry-run,pause a,resume a,cleanup --older-than 1d,"
    commands += "services,schedules,db upgrade,doctor,health"

    for command in map(str.split, commands.split(",")):
        report = project.report(*command)

        name = "db upgrade" if command[0] == "db" else command[0]
        [row] = re.findall(rf"^\| `{name}`.*", page, re.MULTILINE)
        keys = report[0] if isinstance(report, list) else report
        assert [key for key in keys if f"`{key}`" not in row] == [], command
