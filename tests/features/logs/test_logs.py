"""Each trial's log is kept with its task."""

import json

import pytest

from queued import InvalidInput, TaskNotFound, testing
from queued.domain.task_log import LEFT_OUT
from tests.support.dashboard import Visitor, open_app
from tests.support.triggers import refuse
from tests.support.waiting import wait_until


def texts(project, task_id, count=0):
    """The task's lines, once there are so many."""
    wait_until(lambda: len(project.queue.logs(task_id)) >= count, f"{count} lines")
    return [line.text for line in project.queue.logs(task_id)]


@pytest.mark.every_database
def test_records_and_output_are_kept_once_for_each_trial(running):
    queue = running.queue
    task_id = queue.add("talk", {"fails": 1})

    assert texts(running, task_id, 8)[4:] == [
        "record of trial 2",
        "own sku='A1'",
        "printed",
        "bytes \\xff\x00\x1b[2J",
    ]
    lines = queue.logs(task_id)
    assert [line.trial for line in lines] == [1] * 4 + [2] * 4
    assert [line.level for line in lines[:4]] == ["info", "warning", "stdout", "stderr"]
    assert queue.logs(task_id, lines[5].id) == lines[6:]
    page = Visitor(open_app(queue)).open(f"/tasks/{task_id}").text("#log")
    printed = running.invoke("logs", task_id, "--trial", 2).stdout
    for shown in page, printed, running.invoke("show", task_id).stdout:
        assert "stderr" in shown and "bytes \\xff\\x00\\x1b[2J" in shown
    assert "trial 1" not in printed
    assert running.report("logs", task_id)[0]["text"] == "record of trial 1"


@pytest.mark.parametrize(
    ("model", "how"),
    [
        ("hang", ""),
        ("hang", "c"),
        ("hang", "wakes"),
        ("hang.async", ""),
        ("hang.shared", ""),
        ("hang.loop", ""),
    ],
)
def test_a_timeout_has_the_stack_and_the_log(running, model, how):
    task_id = running.queue.add(model, {"how": how}, timeout=2, max_executions=1)

    error = running.wait_for(task_id, "Error", error_type="Timeout").error

    assert error.startswith("stopped after its timeout of 2 s\n")
    assert error.index("in hang") < error.index("in wait_for_partner")
    assert {"calling the partner", "no end of line"} < set(texts(running, task_id, 3))


def test_it_is_visible_while_the_task_runs_and_says_where_a_cancel_met_it(running):
    task_id = running.queue.add("hang")
    assert texts(running, task_id, 2) == ["calling the partner", "no end of line"]
    assert running.queue.get(task_id).status == "Processing"

    running.queue.cancel(task_id)

    assert "in wait_for_partner" in texts(running, task_id, 3)[2]


@pytest.mark.every_database
def test_it_survives_a_crash_and_a_rollback(running):
    crashed = running.queue.add("hang", {"how": "crash"}, max_executions=1)
    rolled_back = running.queue.add("rolled_back")

    assert texts(running, crashed, 2) == ["calling the partner", "no end of line"]
    assert texts(running, rolled_back, 1) == ["about to fail"]


@pytest.mark.every_database
def test_a_flood_keeps_its_beginning_and_its_end(running):
    task_id = running.queue.add("flood", {"lines": 20_000})
    wait_until(lambda: any("0019999" in text for text in texts(running, task_id)[-1:]))

    found = texts(running, task_id)

    gap = found.index(LEFT_OUT)
    numbers = [int(text.split()[1]) for text in found if text != LEFT_OUT]
    assert numbers == [*range(gap), *range(20_000 - len(numbers) + gap, 20_000)]
    assert 256 <= gap <= 260 and 768 <= len(numbers) - gap <= 900


def test_in_a_shared_worker_each_line_goes_to_its_own_task(running):
    ids = running.queue.add_many(
        {"model": model, "payload": {"n": n}, "run_category": f"{model}:{n}"}
        for n in range(20)
        for model in ("own.async", "own.thread")
    )
    assert [texts(running, each, 3) for each in ids] == [[str(n // 2)] * 3 for n in range(40)]


def test_a_commands_streams_and_a_chunks_lines_are_kept(running):
    command = running.queue.add("command")
    first, second = running.queue.add_many([{"model": "bulk"}] * 2)

    assert sorted(texts(running, command, 2)) == ["err", "out"]
    assert texts(running, first, 1) == ["2"]
    assert texts(running, second, 1) == [f"It ran in a chunk, whose log is that of task {first}."]


def test_follow_prints_lines_as_they_come_and_ends_with_the_task(running):
    task_id = running.queue.add("gated")
    follower = running.spawn("logs", task_id, "--follow", "--json")
    wait_until(lambda: "before" in follower.stdout)

    running.open_gate()

    assert follower.wait() == 0
    assert [json.loads(line)["text"] for line in follower.stdout.splitlines()] == [
        "before",
        "after",
    ]


def test_wrong_arguments_are_refused(running):
    with pytest.raises(TaskNotFound):
        running.queue.logs(10**9)
    with pytest.raises(InvalidInput, match="id of a line"):
        running.queue.logs(1, "last")


@pytest.mark.parametrize(("keep", "trials"), [("failed", {1}), ("none", set())])
def test_keep_logs(project, keep, trials):
    project.configure(defaults={"keep_logs": keep})
    task_id = project.queue.add("talk", {"fails": 1})

    processor = project.drain("--quiet")

    assert {line.trial for line in project.queue.logs(task_id)} == trials
    assert processor.stdout.count("printed") == 2


def test_an_applications_own_task_id_stays_in_the_processors_log(project):
    project.queue.add("talk")
    assert project.drain().logs("record of trial 1", task_id="crm-7")


def test_an_applications_own_handlers_neither_lose_nor_repeat_a_line(project):
    config = 'import logging; logging.basicConfig(format="app %(task_id)s %(message)s", level=20)'
    project.add_services(config, module="logging_set_up")
    task_id, other = project.queue.add("talk"), project.queue.add("rolled_back")

    processor = project.drain()

    assert "app crm-7 record of trial 1" in processor.stderr
    assert f"app {other} about to fail" in processor.stderr
    assert len(texts(project, task_id)) == 4


@pytest.mark.every_database
def test_a_log_that_is_refused_fails_no_task(project):
    task_id = project.queue.add("talk")
    refuse(project, "INSERT", "NEW.trial > 0", table="queue_logs")

    processor = project.drain()

    assert (project.queue.get(task_id).status, texts(project, task_id)) == ("Complete", [])
    assert processor.logs("task logs dropped")


@pytest.mark.postgresql_only
def test_a_locked_table_delays_only_the_log(project):
    project.start()
    with project.engine.begin() as connection:
        connection.exec_driver_sql("LOCK TABLE queue_logs")
        task_id = project.queue.add("talk")
        project.wait_for(task_id, "Complete")
    assert len(texts(project, task_id, 4)) == 4


@pytest.mark.every_database
def test_in_process_logs_of_endless_trials_are_bounded_and_deleted_with_their_task(project, queue):
    task_id = queue.add("talk", {"fails": 90}, max_executions=0)
    with project._forgetting_imports():
        for _ in range(2):
            queue.retry(task_id, from_start=True)
            project.sql("UPDATE queue SET number_of_trials = 30 WHERE number_of_trials > 0")
            testing.drain(queue, raise_errors=False)

    own = [line for line in queue.logs(task_id) if line.text.startswith("own")]
    assert (len(own), own[0].trial, own[-1].trial) == (100, 1, 91)
    assert queue.cleanup("0s") == 1
    assert project.sql("SELECT count(*) FROM queue_logs") == [(0,)]


def test_only_a_final_error_is_logged_as_an_error_and_with_its_traceback(project):
    project.queue.add("fail", max_executions=2)

    retried, final = project.drain().logs("task failed")

    assert (retried["level"], final["level"]) == ("warning", "error")
    assert "Traceback" in final["exception"] and "exception" not in retried
