from datetime import UTC, datetime

import pytest

from tests.support.assertions import assert_clear_message

pytestmark = pytest.mark.sqlite_only


@pytest.fixture(autouse=True)
def no_services(project):
    project.configure(imports=None)


def added(project, *args):
    return project.queue.get(int(project.invoke("add", *args).stdout))


def test_add_prints_the_id_of_a_task_with_every_option(project):
    task = added(
        project,
        *("shop.label", '{"order": 7}', "--category=order:7", "--priority=-2"),
        *("--at=2100-01-02T03:00:00+01:00", "--deadline=2101-01-01T00:00:00Z"),
        *("--max-executions=5", "--timeout=2m", "--unique=label-7", "--break-on-child-fail"),
        '--meta={"tenant": "a"}',
    )

    assert (task.model, task.payload, task.meta_data) == (
        "shop.label",
        {"order": 7},
        {"tenant": "a"},
    )
    assert (task.run_category, task.priority, task.unique_key) == ("order:7", -2, "label-7")
    assert (task.max_executions, task.timeout, task.break_on_child_fail) == (5, 120, True)
    assert task.run_at == datetime(2100, 1, 2, 2, tzinfo=UTC)
    assert task.deadline == datetime(2101, 1, 1, tzinfo=UTC)


def test_the_payload_is_optional_and_a_delay_is_a_duration(project):
    task = added(project, "shop.label", "--delay", "10m")

    assert task.payload == {}
    assert (task.run_at - task.created).total_seconds() == pytest.approx(600, abs=30)


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["{order: 7}"], "JSON"),
        (["[1]"], "object"),
        (['{"n": NaN}'], "NaN"),
        (["--meta", "{"], "JSON"),
        (["--delay", "soon"], "soon"),
        (["--at", "the day after"], "--at"),
        (["--priority", "high"], "--priority"),
        (["--category", "c" * 256], "255"),
        (["--prority", "1"], "--priority"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_2_and_adds_nothing(project, args, named):
    assert_clear_message(project.invoke("add", "echo", *args, exit_code=2), named)

    assert project.report("list") == []


def test_an_unknown_model_is_refused_with_the_near_match_unless_unchecked(project):
    project.configure(imports=["probes"])

    assert_clear_message(project.run("add", "ecko", exit_code=2), "ecko", "echo")
    project.run("add", "echo")
    project.invoke("add", "ecko", "--no-check")

    assert project.sql("SELECT model FROM queue ORDER BY id") == [("echo",), ("ecko",)]
