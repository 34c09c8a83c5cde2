"""The flags of `queue processor`."""

import pytest

from tests.support.assertions import assert_clear_message


@pytest.mark.every_database
def test_category_filters_take_exact_names_and_prefixes_only(project, queue):
    wanted = ["mail", "order_:1", "order_:é"]
    others = ["Mail", "mail2", "order_", "orderX:1", "ORDER_:1", "order_;", "zoo"]
    queue.add_many({"model": "echo", "run_category": name} for name in others + wanted)

    project.drain("--category", "mail", "--category", "order_:*", "--workers", 1)

    assert sorted(entry["category"] for entry in project.journal("start")) == wanted


def test_stop_when_empty_exits_0_without_waiting_for_a_backoff_or_a_delay(project, queue):
    project.configure(defaults={"backoff": "1h"})
    ids = [queue.add("fail"), queue.add("echo", delay=3600), queue.add("echo")]

    processor = project.drain("--action=runQueues", "--quiet")

    assert [queue.get(task_id).status for task_id in ids] == ["Error", "Pending", "Complete"]
    assert [line["event"] for line in processor.logs()] == ["task failed"]
    assert (processor.stdout, processor.stderr.count("\n")) == ("", 1)


@pytest.mark.any_database
def test_max_tasks_starts_exactly_that_many(project, queue):
    queue.add_many({"model": "echo", "run_category": f"c{n % 3}"} for n in range(300))

    project.run("processor", "--max-tasks", 137, "--workers", 2)

    assert len(project.starts()) == 137
    assert project.sql(
        "SELECT status, number_of_trials, count(*) FROM queue GROUP BY 1, 2 ORDER BY 1"
    ) == [("Complete", 1, 137), ("Pending", 0, 163)]


@pytest.mark.any_database
def test_max_time_ends_an_idle_processor(project):
    assert project.spawn("processor", "--max-time", "1s").wait() == 0


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["--action=run-everything"], "run-queues"),
        (["--workers", "0"], "--workers"),
        (["--max-time", "soon"], "soon"),
        (["--wrokers", "2"], "--wrokers"),
    ],
)
def test_wrong_usage_exits_2(project, args, named):
    assert_clear_message(project.invoke("processor", *args, exit_code=2), named)
