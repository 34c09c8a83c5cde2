"""Limits that are set at run time, several limits on one task, and services on named processors."""

import pytest

from queued import InvalidInput
from tests.support.dashboard import Visitor, open_app
from tests.support.waiting import wait_until

SERVICES = """
from pathlib import Path
from probes import block, echo, note
from queued import Snooze, current_task, service

service("call", limit="partner")(lambda payload: echo(payload))
service("hold", limit="partner")(lambda payload: block(payload))
service("both", limit=["tenant", "partner"])(lambda payload: echo(payload))
service("print", processors="printer*")(lambda payload: echo(payload))

@service("snooze", limit=["tenant", "partner"])
def snooze(payload):
    if not Path("lifted").exists():
        raise Snooze("1h", limit=payload["limit"])
    echo(payload)
"""


@pytest.fixture
def project(project):
    project.add_services(SERVICES)
    tenant = {"rate": "2/h", "per": "category"}
    project.configure(limits={"partner": {"rate": "3/h"}, "tenant": tenant})
    return project


def add(project, model, category, count=1, payload=None):
    task = {"model": model, "run_category": category, "payload": payload}
    return project.queue.add_many([task] * count)


def wait_for_reason(project, task_id, reason):
    def has_reason():
        waiting = project.queue.details(task_id).waiting_for
        return waiting and waiting.reason == reason and waiting

    return wait_until(has_reason, f"task {task_id} to wait for {reason}")


def line(project, name, key=None):
    return next(each for each in project.queue.limits() if (each.name, each.key) == (name, key))


@pytest.mark.also_on_mysql
def test_a_task_needs_all_its_limits_and_each_can_be_raised_while_it_waits(project):
    first = add(project, "both", "a", 4)
    project.start()
    assert '"tenant"' in wait_for_reason(project, first[2], "rate_limit").message
    second = add(project, "both", "b", 2)
    assert '"partner"' in wait_for_reason(project, second[1], "rate_limit").message
    assert [line(project, "tenant", key).recent_starts for key in "ab"] == [2, 1]
    assert (line(project, "partner").waiting, line(project, "tenant", "a").waiting) == (1, 2)

    project.invoke("limit", "partner", "--rate", "100/h")
    project.wait_for(second[1], "Complete")
    with project.engine.begin() as connection:
        project.queue.set_limit("tenant", "a", rate="3/h", connection=connection)
    project.wait_for(first[2], "Complete")
    assert "3/h" in wait_for_reason(project, first[3], "rate_limit").message
    project.queue.set_limit("tenant", rate="50/h")
    assert line(project, "tenant", "a").rate == "3/h"
    assert [project.queue.reset_limit("tenant", "a") for _ in "12"] == [True, False]
    project.wait_for(first[3], "Complete")


@pytest.mark.every_database
def test_running_that_is_set_at_run_time_counts_the_tasks_that_run_already(project):
    project.queue.set_limit("partner", rate="100/s")
    (first,) = add(project, "hold", "a")
    project.start()
    project.wait_for_start(first)
    project.queue.set_limit("partner", running=1)
    (second,) = add(project, "call", "b")
    wait_for_reason(project, second, "running_limit")
    assert (line(project, "partner").rate, line(project, "partner").running_now) == ("100/s", 1)
    project.open_gate()
    project.wait_for(second, "Complete")


@pytest.mark.every_database
@pytest.mark.parametrize(("which", "closed"), [(True, 2), ("tenant", 1), ("other", 0)])
def test_a_snooze_closes_the_limits_that_it_names_until_a_reset(project, which, closed):
    project.configure(limits={"tenant": {"rate": "9/h"}})
    (task_id,) = add(project, "snooze", "a", payload={"limit": which})
    project.start()
    wait_until(lambda: project.queue.get(task_id).run_at)
    assert sum(bool(each.closed_until) for each in project.queue.limits()) == closed
    if not closed:
        assert 'cannot close the limit "other"' in project.queue.get(task_id).error
        return
    (later,) = add(project, "both", "a")
    wait_for_reason(project, later, "rate_limit")
    project.write("lifted", "")
    assert [project.queue.reset_limit(name) for name in ("tenant", "partner")] == [
        True,
        closed == 2,
    ]
    project.wait_for(later, "Complete")
    assert project.starts() == [task_id, later]


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["partnr", "--rate=5/s"], 'did you mean "partner"'),
        (["partner", "--rate=fast"], "is not a rate"),
        (["partner", "--running=0"], "whole number from 1"),
        (["partner", "a", "--rate=5/s"], "one allowance for all"),
        (["tenant", "a*", "--rate=5/s"], "an allowance for each category"),
        (["partner"], "give --rate or --running"),
        (["partner", "--reset", "--rate=5/s"], "give --rate or --running"),
    ],
)
def test_a_wrong_limit_is_refused_and_nothing_is_stored(project, arguments, words):
    project.queue.limits()
    assert words in project.invoke("limit", *arguments, exit_code=2).stderr
    assert project.sql("SELECT name FROM queue_limit_values") == []
    with pytest.raises(InvalidInput):
        project.queue.set_limit("partner", rate=5)


@pytest.mark.any_database
def test_the_dashboard_and_the_command_line_list_and_change_limits(project):
    visitor = Visitor(open_app(project.queue))
    visitor.open("/limits")
    visitor.click("Change tenant")
    visitor.confirm(key="<b>7</b>", rate="9/s")
    assert "<b>7</b>" in visitor.texts("tbody th")[-1]
    assert "9/s" in project.invoke("limits").stdout
    assert [(each["key"], each["is_set"]) for each in project.report("limits", "<b>")] == [
        (None, False),
        ("<b>7</b>", True),
    ]


@pytest.mark.every_database
def test_a_service_runs_only_on_its_processors_and_keeps_its_place(project):
    ids = [add(project, model, "order:1")[0] for model in ("echo", "print", "echo")]
    project.start("--name=office")
    assert '"printer*"' in wait_for_reason(project, ids[1], "no_processor").message
    project.wait_for(ids[0], "Complete")
    assert wait_for_reason(project, ids[2], "no_processor").task_id == ids[1]
    project.start("--name=printer-1")
    project.wait_for(ids[2], "Complete")
    assert (project.starts(), project.queue.get(ids[1]).processor_id) == (ids, "printer-1")
