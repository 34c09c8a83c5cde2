"""`queue health`, `queue doctor`, the dashboard and the metrics agree on what is wrong."""

from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from queued import testing
from tests.support.dashboard import Visitor, open_app
from tests.support.waiting import wait_until


def metrics(queue):
    families = text_string_to_metric_families(open_app(queue).test_client().get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


def move_back(project, table, column, **age):
    instant = (project.queue.now() - timedelta(**age)).strftime("%Y-%m-%d %H:%M:%S")
    zone = "Z" if project.database_url.startswith("postgresql") else ".000"
    project.sql(f"UPDATE {table} SET {column} = '{instant}{zone}'")


def assert_reported(project, words, kind):
    assert words in project.invoke("health", "--no-processor", exit_code=1).stdout
    doctor = project.invoke("doctor", exit_code=1).stdout.splitlines()
    assert [line.split()[0] for line in doctor if words in line] == ["problem"]
    assert words in Visitor(open_app(project.queue)).open("/").text()
    assert metrics(project.queue)["queued_problems", kind] == 1


@pytest.mark.every_database
def test_an_overdue_tick_shows_with_no_processor_alive(project, queue):
    project.configure(schedules={"import": {"cron": "0 3 * * *", "model": "echo"}})
    project.drain()
    move_back(project, "queue_stored_schedules", "next_at", minutes=4)
    project.invoke("health", "--no-processor")

    move_back(project, "queue_stored_schedules", "next_at", minutes=6)

    assert_reported(project, 'schedule "import" is overdue', "overdue")
    assert 360 <= metrics(queue)["queued_schedule_overdue_seconds", "import"] < 420
    project.invoke("health", "--no-processor", "--category", "defaul")
    for pattern in "default", "def*":
        project.invoke("health", "--no-processor", "--category", pattern, exit_code=1)
    project.drain()
    project.invoke("health", "--no-processor")


@pytest.mark.every_database
def test_a_task_without_a_timeout_is_hung_after_an_hour(project, queue):
    ids = [queue.add("block", run_category="a"), queue.add("block", timeout="5h", run_category="b")]
    project.start()
    for task_id in ids:
        project.wait_for_start(task_id)
    project.invoke("health")

    move_back(project, "queue", "last_processed", minutes=61)

    assert_reported(project, "1 (block) seems hung", "hung")


@pytest.mark.every_database
def test_final_errors_are_counted(project, queue):
    queue.add_many({"model": "fail", "max_executions": each} for each in (1, 3))
    queue.add("fail", {"times": 1})
    project.drain()

    project.invoke("health", "--no-processor", "--max-errors", 2)
    unhealthy = project.invoke("health", "--no-processor", "--max-errors", 1, exit_code=1)

    assert "2 tasks failed for good" in unhealthy.stdout
    assert metrics(queue)["queued_final_errors_total", "other"] == 2
    move_back(project, "queue", "finished", minutes=61)
    project.invoke("health", "--no-processor", "--max-errors", 0)


@pytest.mark.every_database
@pytest.mark.parametrize("then", ["cleanup", "next task"])
def test_a_schedules_last_success_outlasts_its_task(project, queue, then):
    queue.schedule("import", "0 3 * * *", "echo")
    assert metrics(queue)["queued_schedule_last_success_timestamp_seconds", "import"] == 0
    queue.run_schedule("import")
    with project._forgetting_imports():
        [task] = testing.drain(queue)

    wait_until(lambda: queue.cleanup("0s")) if then == "cleanup" else queue.run_schedule("import")

    found = metrics(queue)["queued_schedule_last_success_timestamp_seconds", "import"]
    assert found == pytest.approx(task.finished.timestamp(), abs=0.002)


def test_runnable_categories_leave_out_backlogs_and_what_cannot_start(queue):
    queue.add_many({"model": "echo", "run_category": name} for name in "aaaabbc")
    queue.add("echo", run_category="d", delay="1h")
    queue.pause("c")

    assert metrics(queue)["queued_runnable_categories", "other"] == 2
