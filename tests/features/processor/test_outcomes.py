"""What follows each way in which a trial can end."""

from datetime import UTC, datetime, timedelta

import pytest

SERVICES = """
    from probes import note, pass_gate
    from queued import Fail, Snooze, service

    @service("refuse")
    def refuse(payload):
        raise Fail("no such order")

    @service("snooze")
    def snooze(payload):
        raise Snooze(600)

    snoozed = []

    @service("snooze_once")
    def snooze_once(payload):
        if not snoozed:
            snoozed.append(True)
            raise Snooze(0.05)

    @service("twice", max_executions=2)
    def twice(payload):
        raise ValueError

    @service("hasty", timeout=0.2)
    def hasty(payload):
        pass_gate()

    @service("unstorable")
    def unstorable(payload):
        return {"object": object(), "nan": float("nan"), "huge": "x" * 9 * 2**20}[payload["kind"]]
"""


@pytest.fixture(scope="module")
def project(module_project):
    module_project.add_services(SERVICES)
    module_project.configure(
        processor={"workers": 1},
        defaults={"backoff": 0},
        categories={
            "patient:*": {"backoff": "100s", "max_backoff": "1h", "on_error": "continue"},
            "generous": {"max_executions": 4},
            "hasty": {"timeout": "200ms"},
        },
    )
    module_project.start("--name", "main")
    return module_project


@pytest.fixture
def processor(project):
    return project.processes[0]


def from_now(**span):
    return datetime.now(UTC) + timedelta(**span)


def wait_for_final_error(project, task_id):
    return project.wait_for(task_id, "Error", run_at=None)


@pytest.mark.every_database
def test_a_task_that_returns_is_complete_with_its_result(project, queue):
    task = project.wait_for(queue.add("echo", {"order": 7}), "Complete")

    assert (task.result, task.number_of_trials, task.processor_id) == ({"order": 7}, 1, "main")
    assert (task.executed, task.error_type, task.error, task.run_at) == (True, None, None, None)
    assert task.created <= task.first_processed == task.last_processed <= task.finished
    assert abs(task.finished - from_now()) < timedelta(minutes=5)
    assert list(queue.history(task.id)) == []


def test_a_running_task_is_processing_and_its_start_is_already_counted(project, queue):
    task_id = queue.add("block", {"gate": "counted"})
    project.wait_for_start(task_id)
    task = queue.get(task_id)
    project.open_gate("counted")

    assert (task.status, task.number_of_trials, task.finished) == ("Processing", 1, None)


def test_each_outcome_is_logged_once(project, queue, processor):
    task_id = queue.add("fail", {"times": 1}, run_category="logged")

    complete = processor.wait_for_log("task complete", id=task_id)
    [failed] = processor.logs("task failed", id=task_id)
    assert processor.logs("task complete", id=task_id) == [complete]
    for trial, line in enumerate([failed, complete], 1):
        assert (line["model"], line["category"], line["trial"]) == ("fail", "logged", trial)
        assert line["duration"] >= 0
    assert processor.stdout == ""


@pytest.mark.every_database
def test_a_task_that_raises_waits_for_its_retry_with_the_traceback(project, queue):
    task = project.wait_for(queue.add("fail", run_category="patient:1"), "Error")

    assert (task.number_of_trials, task.error_type, task.finished) == (1, "ValueError", None)
    assert "out of paper" in task.error
    assert "probes.py" in task.error
    assert task.run_at > from_now()


def test_backoff_doubles_with_jitter_up_to_its_maximum(project, queue):
    def waits_after(trial):
        rows = ", ".join([f"('fail', 'patient:2', 0, {trial - 1})"] * 4)
        project.sql(
            "INSERT INTO queue (model, run_category, max_executions, number_of_trials) "
            f"VALUES {rows}"
        )
        added = project.sql("SELECT id FROM queue ORDER BY id DESC LIMIT 4")
        tasks = [project.wait_for(task_id, "Error") for (task_id,) in added]
        return [(task.run_at - task.last_processed).total_seconds() for task in tasks]

    for trial, nominal in [(1, 100), (3, 400), (5, 1600), (5000, 3600)]:
        waits = waits_after(trial)
        assert all(0.5 * nominal <= wait <= 1.5 * nominal for wait in waits), (trial, waits)
        if trial == 5:
            assert max(waits) - min(waits) > 1


@pytest.mark.every_database
def test_failed_trials_stay_in_the_history_after_a_success(project, queue):
    task = project.wait_for(queue.add("fail", {"times": 2}), "Complete")

    history = queue.history(task.id)
    assert task.number_of_trials == 3
    assert task.first_processed < task.last_processed
    assert [(t.trial, t.error_type, t.processor_id) for t in history] == [
        (1, "ValueError", "main"),
        (2, "ValueError", "main"),
    ]
    assert all("out of paper" in t.error and t.started <= t.ended for t in history)


@pytest.mark.parametrize(
    ("model", "options", "trials"),
    [
        ("fail", {}, 10),
        ("fail", {"run_category": "generous"}, 4),
        ("twice", {"run_category": "generous"}, 2),
        ("twice", {"run_category": "generous", "max_executions": 1}, 1),
    ],
    ids=["defaults", "category", "service", "task"],
)
def test_the_nearest_max_executions_makes_the_error_final(project, queue, model, options, trials):
    task = wait_for_final_error(project, queue.add(model, **options))

    assert task.number_of_trials == len(queue.history(task.id)) == trials
    assert task.finished is not None


def test_max_executions_of_zero_is_no_limit(project, queue):
    task_id = queue.add("fail", {"times": 6}, max_executions=0)

    assert project.wait_for(task_id, "Complete").number_of_trials == 7


@pytest.mark.parametrize(
    ("model", "options"),
    [("block", {"timeout": 0.2}), ("hasty", {}), ("block", {"run_category": "hasty"})],
    ids=["task", "service", "category"],
)
def test_a_timeout_fails_the_trial(project, queue, model, options):
    task = wait_for_final_error(project, queue.add(model, max_executions=1, **options))

    assert (task.error_type, task.number_of_trials) == ("Timeout", 1)


def test_fail_is_final_though_trials_remain(project, queue):
    task = wait_for_final_error(project, queue.add("refuse", max_executions=5))

    assert (task.error_type, task.number_of_trials) == ("Fail", 1)
    assert "no such order" in task.error


def test_an_unknown_model_is_retried_like_any_failure(project, queue):
    task = wait_for_final_error(project, queue.add("os:getcwd"))

    assert (task.error_type, task.number_of_trials) == ("UnknownService", 10)
    assert "os:getcwd" in task.error


def test_a_snooze_is_pending_and_no_trial(project, queue, processor):
    task_id = queue.add("snooze")
    processor.wait_for_log("task snoozed", id=task_id)

    task = project.wait_for(task_id, "Pending", number_of_trials=0)
    assert from_now(seconds=500) < task.run_at < from_now(seconds=601)
    assert list(queue.history(task_id)) == []


def test_a_snoozed_task_runs_again_even_on_its_only_trial(project, queue):
    task_id = queue.add("snooze_once", max_executions=1)

    assert project.wait_for(task_id, "Complete").number_of_trials == 1


@pytest.mark.every_database
def test_a_delayed_task_starts_no_sooner_than_asked(project, queue):
    run_at = from_now(seconds=0.4)
    task = project.wait_for(queue.add("echo", run_at=run_at), "Complete")

    assert task.first_processed >= run_at - timedelta(milliseconds=1)
    assert task.run_at is None


@pytest.mark.parametrize(
    ("seconds", "options"), [(-1, {}), (0.2, {"delay": 600})], ids=["past", "while delayed"]
)
@pytest.mark.every_database
def test_a_deadline_fails_a_waiting_task_without_a_trial(project, queue, seconds, options):
    task_id = queue.add("echo", deadline=from_now(seconds=seconds), **options)

    task = wait_for_final_error(project, task_id)
    assert (task.error_type, task.number_of_trials) == ("DeadlineExceeded", 0)
    assert project.starts(id=task_id) == []


def test_a_deadline_ends_both_a_running_task_and_a_wait_for_a_retry(project, queue):
    project.wait_for(queue.add("echo"), "Complete")  # so that a worker is up
    deadline = from_now(seconds=2)
    retrying = queue.add("fail", run_category="patient:3", deadline=deadline)
    running = queue.add("block", run_category="patient:3", deadline=deadline)

    for task_id in (retrying, running):
        task = wait_for_final_error(project, task_id)
        assert (task.error_type, task.number_of_trials) == ("DeadlineExceeded", 1)


@pytest.mark.parametrize(("failures", "status"), [(1, "Complete"), (9, "Error")])
@pytest.mark.every_database
def test_a_replay_by_update_grants_one_more_trial(project, queue, failures, status):
    task_id = queue.add("fail", {"times": failures}, max_executions=1)
    wait_for_final_error(project, task_id)

    project.sql(
        "UPDATE queue SET status = 'Pending' "
        "WHERE status = 'Error' AND run_at IS NULL AND id = :id",
        id=task_id,
    )

    assert project.wait_for(task_id, status, run_at=None).number_of_trials == 2
    assert project.starts(id=task_id) == [task_id] * 2


@pytest.mark.parametrize("kind", ["object", "nan", "huge"])
@pytest.mark.every_database
def test_a_result_that_cannot_be_stored_does_not_fail_the_task(project, queue, kind):
    task = project.wait_for(queue.add("unstorable", {"kind": kind}), "Complete")

    [(stored,)] = project.sql("SELECT result FROM queue WHERE id = :id", id=task.id)
    assert (task.number_of_trials, task.error_type, stored) == (1, "UnstorableResult", None)
