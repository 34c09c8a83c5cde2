"""Failed children, cancels, deadlines and retries in a tree, and the cleanup that follows."""

from dataclasses import replace

import pytest

from tests.features.trees.forest import hooked, plain


def cleanups(forest):
    """The status that each cleanup saw."""
    return [(entry["name"], entry["status"]) for entry in forest.journal("cleanup")]


def test_a_failed_child_marks_its_parent_alone_and_the_tree_goes_on(forest):
    tasks = forest.grow(hooked("root", hooked("middle", plain("bad", run="fail"), plain("good"))))

    assert [name for name, task in tasks.items() if task.status != "Complete"] == ["bad"]
    assert [name for name, task in tasks.items() if task.child_failed] == ["middle"]
    assert [seen["child_failed"] for seen in forest.journal("child_tasks_completed")] == [
        True,
        False,
    ]


def test_a_child_that_succeeds_on_a_retry_breaks_nothing(forest):
    root = forest.grow(plain("root", plain("child", run="raise"), break_on_child_fail=True))["root"]

    assert (root.status, root.child_failed) == ("Complete", False)


@pytest.mark.every_database
def test_a_break_climbs_as_far_as_the_flag_and_cancels_what_is_unfinished(forest):
    inner = hooked("inner", plain("bad", run="fail"), hooked("unstarted"), break_on_child_fail=True)
    outer = hooked("outer", plain("done"), inner, plain("uncle"), break_on_child_fail=True)

    tasks = forest.grow(hooked("root", outer, plain("spared")))

    assert forest.statuses() == {
        **dict.fromkeys(["root", "done", "spared"], "Complete"),
        **dict.fromkeys(["outer", "inner", "bad"], "Error"),
        **dict.fromkeys(["unstarted", "uncle"], "Cancelled"),
    }
    assert (tasks["inner"].error_type, tasks["inner"].run_at) == ("ChildFailed", None)
    assert f"task {tasks['bad'].id} " in tasks["inner"].error
    assert tasks["root"].child_failed
    assert forest.steps()[5:] == [
        *("inner cleanup", "outer cleanup", "spared", "root completed", "root cleanup")
    ]


def test_a_break_stops_a_descendant_that_is_running(forest):
    stuck = hooked("stuck", run="gate never", run_category="stuck")
    forest.plant(
        plain("root", stuck, plain("bad", run="gate break, fail"), break_on_child_fail=True)
    )
    forest.wait_for_step("stuck")

    forest.project.open_gate("break")
    forest.settle()

    assert forest.statuses() == {"root": "Error", "stuck": "Cancelled", "bad": "Error"}
    assert cleanups(forest) == [("stuck", "Cancelled")]


@pytest.mark.parametrize(("breaks", "status"), [(False, "Complete"), (True, "Error")])
def test_a_cancelled_child_counts_as_failed(forest, breaks, status):
    forest.plant(hooked("root", plain("child", delay="1h"), break_on_child_fail=breaks))

    forest.queue.cancel(forest.wait_for("child", "Pending").id)

    root = forest.settle()["root"]
    assert (root.status, root.child_failed) == (status, True)


@pytest.mark.every_database
def test_cancelling_a_root_cancels_its_descendants_and_cleans_up_from_below(forest):
    middle = hooked("middle", hooked("stuck", run="gate never"), hooked("unstarted"))
    root = forest.plant(hooked("root", plain("done"), middle))
    forest.wait_for_step("stuck")

    forest.queue.cancel(root)
    forest.settle()

    assert [name for name, status in forest.statuses().items() if status != "Cancelled"] == ["done"]
    assert cleanups(forest) == [(name, "Cancelled") for name in ("stuck", "middle", "root")]


def test_a_deadline_fails_a_waiting_parent_and_its_cleanup_still_runs(forest):
    root = forest.plant(hooked("root", plain("child", delay="1h"), cleanup="gate overdue"))
    forest.wait_for("child", "Pending")

    forest.project.sql("UPDATE queue SET deadline = created WHERE id = :id", id=root)
    forest.wait_for_step("root cleanup")
    forest.project.open_gate("overdue")

    assert forest.settle()["root"].error_type == "DeadlineExceeded"
    assert forest.statuses() == {"root": "Error", "child": "Cancelled"}
    assert (cleanups(forest), forest.history("root")) == ([("root", "Error")], [])


def test_a_child_past_its_deadline_fails_without_a_start(forest):
    tasks = forest.grow(plain("root", hooked("late", deadline="2020-01-01T00:00Z")))

    assert (tasks["late"].error_type, tasks["root"].child_failed) == ("DeadlineExceeded", True)
    assert forest.steps() == ["root"]


@pytest.mark.parametrize(("last", "error_type"), [("raise", "ValueError"), ("exit", "WorkerDied")])
def test_cleanup_runs_once_after_the_last_trial_however_it_ended(forest, last, error_type):
    task = forest.grow(hooked("task", run=["raise", last], max_executions=2))["task"]

    assert forest.steps() == ["task", "task", "task cleanup"]
    assert (cleanups(forest), task.error_type) == ([("task", "Error")], error_type)


@pytest.mark.parametrize(
    ("script", "error_type"),
    [("raise", "ValueError"), ("snooze 0", "Snooze"), ("adopt", "InvalidInput")],
)
def test_a_cleanup_that_fails_is_recorded_and_changes_nothing(forest, script, error_type):
    tasks = forest.grow(plain("root", hooked("task", run="return kept", cleanup=script)))

    task = tasks["task"]
    assert (task.status, task.result, task.error_type) == ("Complete", "kept", None)
    assert (len(tasks), tasks["root"].child_failed) == (2, False)
    assert cleanups(forest) == [("task", "Complete")]
    assert forest.history("task") == [(1, "cleanup", error_type)]
    forest.project.processes[0].wait_for_log(id=task.id, error_type=error_type)


def test_both_hooks_obey_the_timeout_and_cleanup_follows_one(forest):
    stuck = {"completed": "gate never", "cleanup": "gate never", "max_executions": 1}
    root = forest.plant(hooked("root", plain("child", run="gate timed"), **stuck))
    forest.wait_for_step("child")

    # Only now, so that a busy machine cannot make `run` time out.
    forest.project.sql("UPDATE queue SET timeout = 0.2 WHERE id = :id", id=root)
    forest.project.open_gate("timed")

    assert forest.settle()["root"].error_type == "Timeout"
    assert forest.history("root") == [
        (1, "child_tasks_completed", "Timeout"),
        (1, "cleanup", "Timeout"),
    ]


def test_a_cleanup_that_kills_its_worker_starts_three_times_at_most(forest):
    task = forest.grow(hooked("task", cleanup=["exit"] * 9))["task"]

    assert (task.status, task.number_of_trials) == ("Complete", 1)
    assert cleanups(forest) == [("task", "Complete")] * 3


@pytest.mark.every_database
def test_retry_of_a_parent_replays_what_failed_and_then_its_hook_but_not_its_run(forest):
    middle = hooked("middle", plain("bad", run="fail"), plain("next"), break_on_child_fail=True)
    forest.grow(hooked("root", plain("done"), middle, plain("last"), break_on_child_fail=True))
    before = len(forest.steps())

    forest.queue.retry(forest["root"].id)
    tasks = forest.settle()

    assert forest.steps()[before:] == [
        *("bad", "next", "middle completed", "middle cleanup"),
        *("last", "root completed", "root cleanup"),
    ]
    assert {(task.status, task.child_failed) for task in tasks.values()} == {("Complete", False)}


def test_a_child_replayed_alone_never_reopens_a_final_ancestor(forest):
    before = forest.grow(hooked("root", plain("bad", run="fail"), break_on_child_fail=True))

    forest.queue.retry(before["bad"].id)
    after = forest.settle()

    assert after["bad"].status == "Complete"
    assert after["root"] == replace(before["root"], child_failed=False)
    assert forest.steps() == ["root", "bad", "root cleanup", "bad"]


@pytest.mark.every_database
def test_a_tree_replayed_with_sql_runs_its_children_before_the_hook(forest):
    bad = plain("bad", run="fail", run_category="replayed elsewhere")
    root = forest.grow(hooked("root", bad, break_on_child_fail=True))["root"]

    forest.project.sql(
        "UPDATE queue SET status = 'Pending'"
        " WHERE status = 'Error' AND run_at IS NULL AND :id IN (id, parent_id)",
        id=root.id,
    )
    forest.settle()

    assert forest.steps()[3:] == ["bad", "root completed", "root cleanup"]
    assert forest.statuses() == {"root": "Complete", "bad": "Complete"}


def test_a_child_that_waits_to_retry_is_overtaken_and_keeps_its_parent_waiting(forest):
    root = hooked("root", plain("flaky", run="raise"), plain("next"), run_category="patient:1")
    forest.plant(root)

    forest.wait_for("next", "Complete")

    assert forest.statuses() == {"root": "Processing", "flaky": "Error", "next": "Complete"}
    assert not forest["root"].child_failed


def test_retry_of_a_broken_tree_moves_the_category_that_it_holds(forest):
    children = plain("bad", run="fail"), plain("next")
    root = forest.plant(plain("root", *children, break_on_child_fail=True, run_category="held:1"))
    forest.plant(plain("behind", run_category="held:1"))
    forest.wait_for("root", "Error")

    forest.queue.retry(root)
    forest.settle()

    assert forest.steps() == ["root", "bad", "bad", "next", "behind"]


def test_cancelling_a_broken_tree_moves_the_category_that_it_holds(forest):
    bad = plain("bad", run="fail")
    root = forest.plant(hooked("root", bad, break_on_child_fail=True, run_category="held:2"))
    forest.plant(plain("behind", run_category="held:2"))
    forest.wait_for("root", "Error")

    forest.queue.cancel(root)
    forest.settle()

    assert forest.steps() == ["root", "bad", "root cleanup", "behind"]


@pytest.mark.parametrize("parent", [plain, hooked])
@pytest.mark.parametrize("category", ["same", "another"])
def test_a_broken_parent_that_sql_replays_fails_again_for_its_cancelled_child(
    forest, parent, category
):
    where = {} if category == "same" else {"run_category": f"{forest.category}-children"}
    children = plain("bad", run="fail", **where), plain("unstarted", **where)
    root = forest.grow(parent("root", *children, break_on_child_fail=True))["root"]

    forest.project.sql(
        "UPDATE queue SET status = 'Pending' WHERE status = 'Error' AND run_at IS NULL"
        f" AND coalesce(root_id, id) = {root.id}"
    )

    tasks = forest.settle()
    assert forest.statuses() == {"root": "Error", "bad": "Complete", "unstarted": "Cancelled"}
    assert tasks["root"].error.startswith(f"child task {tasks['unstarted'].id} did not succeed")
    assert "root completed" not in forest.steps()

    forest.queue.retry(root.id)

    assert {task.status for task in forest.settle().values()} == {"Complete"}


def test_a_failure_says_that_the_children_of_its_step_were_discarded(forest):
    tasks = forest.grow(hooked("root", later=[plain("refund")], completed="fail"))

    assert list(tasks) == ["root"]
    assert tasks["root"].error.startswith("no such file")
    assert "added 1 child, which it has discarded" in tasks["root"].error
    assert "undo" in tasks["root"].error
