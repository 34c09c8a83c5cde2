"""The pages and the metrics, after a real processor has worked and while it still does."""

import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.dashboard import Visitor
from tests.support.programs import require_program
from tests.support.project import REPOSITORY
from tests.support.waiting import wait_until

SERVICES = """
    from probes import pass_gate
    from queued import current_task, service

    @service("import")
    class Import:
        def run(self, task):
            task.add_child("echo")
            task.add_child("import.file")

    @service("import.file")
    def import_file(payload):
        current_task().progress(3, 8)
        pass_gate()
"""
DONE, FAILED, HELD_UP, PARENT = 1, 2, 3, 4


@pytest.fixture(scope="module")
def visitor(module_project, make_app):
    project = module_project
    project.add_services(SERVICES)
    project.configure(
        defaults={"backoff": 0, "max_executions": 2}, categories={"order:*": {"on_error": "hold"}}
    )
    queue = project.queue
    queue.add("echo", {"order": 7}, run_category="order:7")
    queue.add("fail", run_category="order:8")
    queue.add("echo", run_category="order:8")
    queue.add("import", run_category="import")
    project.start("--name", "app-1")
    project.wait_for(FAILED, "Error", number_of_trials=2)
    wait_until(lambda: [node for node in queue.details(PARENT).tree.children if node.progress])
    wait_until(lambda: sum(t.completed + t.failed for t in queue.totals().values()) >= 4)
    return Visitor(make_app(queue))


@pytest.mark.every_database
def test_the_overview_shows_states_processors_and_activity(visitor):
    lines = {line[0]: line[1:7] for line in visitor.open("/").rows("#categories")}

    assert lines["order:8"] == ["Held", "1", "–", "–", "1", "–"]  # noqa: RUF001
    assert lines["import"][:4] == ["Open", "–", "2", "1"]  # noqa: RUF001
    assert [line[:2] for line in visitor.rows("#processors")] == [["app-1", "Live"]]
    for period in "Last hour", "Last day":
        assert visitor.click(period).texts("figcaption")[1] == "Failures 2 failed trials"


def test_a_task_shows_its_result_or_each_trial(visitor):
    assert visitor.open(f"/tasks/{DONE}").text("#result pre") == '{ "order": 7 }'

    trials = visitor.open(f"/tasks/{FAILED}").texts("#trials details")
    assert [trial[:18] for trial in trials] == ["Trial 2 ValueError", "Trial 1 ValueError"]
    assert all("Traceback" in trial and "out of paper" in trial for trial in trials)
    assert visitor.open("/errors").rows()[0][:3] == ["ValueError in fail out of paper", "1", "1"]


def test_a_waiting_task_links_to_the_one_in_its_way(visitor):
    assert f"held by task {FAILED}" in visitor.open(f"/tasks/{HELD_UP}").text("#waiting")
    assert visitor.click("See task").address == f"/tasks/{FAILED}"
    assert "No longer held: order:8." in visitor.click("Cancel").text()


def test_a_tree_is_walked_down_and_up(visitor):
    nodes = visitor.open(f"/tasks/{PARENT}").texts("#tree li > .row")

    assert nodes == ["#4 import Processing", "#5 echo Complete", "#6 import.file Processing 3 of 8"]
    assert visitor.click("#6").text("#progress") == "Progress 3 of 8"
    assert "Descendants included: 1." in visitor.click("#4").click("Cancel").text()


def test_metrics_are_labelled_by_configured_pattern(visitor):
    page = visitor.client.get("/metrics").text
    samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}

    assert {each.labels["category"] for each in samples if "category" in each.labels} == {
        "order:*",
        "other",
    }
    assert values["queued_tasks", "order:*", "Error"] == 1
    assert values["queued_tasks", "other", "Processing"] == 2
    assert values["queued_blocked", "order:*", "held"] == 1
    assert values["queued_oldest_wait_seconds", "order:*"] > 0
    assert values["queued_outcomes_total", "order:*", "completed"] == 1
    assert values["queued_outcomes_total", "order:*", "failed"] == 2
    assert values["queued_duration_seconds_count", "order:*"] == 3
    assert values["queued_duration_seconds_sum", "order:*"] > 0
    assert (values["queued_processors",], values["queued_unsent_events",]) == (1, 0)


@pytest.mark.any_database
def test_promtool_the_manual_and_the_alerts_agree_with_the_metrics(visitor):
    page = visitor.client.get("/metrics").text
    served = set(re.findall(r"^# TYPE (\w+)", page, re.MULTILINE))

    def named_in(file):
        names = re.findall(r"queued_[a-z_]+", (REPOSITORY / file).read_text())
        return {re.sub(r"_(bucket|count)$", "", name) for name in names}

    command = [require_program("promtool"), "check", "metrics"]
    subprocess.run(command, input=page, text=True, check=True)
    assert named_in("docs/dashboard.md") == served
    assert named_in("deploy/alerts.yml") <= served
