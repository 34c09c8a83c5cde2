"""`retry`, `cancel`, `wait` and `on_failure`, beside a running processor."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from queued import InvalidInput, TaskFailed, TaskNotFound
from tests.support.processes import is_alive
from tests.support.waiting import wait_until

SETTINGS = {
    "processor": {"workers": 3},
    "categories": {
        "quick:*": {"backoff": 0},
        "alerting": {"backoff": 0, "on_failure": "echo"},
        "on_failure": {"on_failure": "fail"},
        "looping": {"on_failure": "fail", "max_executions": 1},
        "order:*": {"on_error": "hold"},
    },
}
SERVICES = """
    from probes import note, pass_gate
    from queued import service

    @service("parent")
    class Parent:
        def run(self, task):
            note("start")
            for child in task.payload["children"]:
                task.add_child(**child)

        def child_tasks_completed(self, task):
            note("completed", child_failed=task.child_failed)

    @service("tidy")
    class Tidy:
        def run(self, task):
            note("start")
            return task.number_of_trials > 1

        def cleanup(self, task):
            note("cleanup")
            pass_gate("tidy")
            note("cleaned")
"""
FLAKY = {"model": "fail", "payload": {"times": 1}, "max_executions": 1}
ECHO = {"model": "echo"}


def parent_of(*children, **options):
    return {"model": "parent", "payload": {"children": children}, **options}


def test_wait_returns_the_result_or_raises_the_error(queue):
    assert queue.wait(queue.add("echo", {"n": 7}), timeout=30) == {"n": 7}
    assert queue.wait(queue.add("fail", {"times": 1}, run_category="quick:wait"), 30) is None
    with pytest.raises(TaskFailed, match="out of paper") as failed:
        queue.wait(queue.add("fail", max_executions=1), timeout=30)
    assert failed.value.task.error_type == "ValueError"


def test_nothing_is_changed_without_a_selector_or_with_an_unknown_id(queue):
    task_id = queue.add("echo", delay="1h")

    for change in (queue.retry, queue.cancel):
        with pytest.raises(InvalidInput, match="all=True"):
            change(category=None)
        with pytest.raises(TaskNotFound, match="987654"):
            change([task_id, 987654])
        assert not change([])

    assert queue.get(task_id).status == "Pending"


def test_one_group_of_errors_is_found_and_replayed(project, queue):
    tasks = [
        FLAKY | {"payload": {"times": 1, "message": message}, "run_category": "incident"}
        for message in ["no paper", "no ink"] * 3
    ]
    *ids, fine = queue.add_many([*tasks, ECHO | {"run_category": "incident"}])
    project.wait_for(fine, "Complete")
    assert [group.count for group in queue.errors(category="incident")] == [6]

    assert queue.retry(category="incident", dry_run=True).ids == ids
    assert queue.retry(error="no ink").ids == ids[1::2]

    project.wait_for(ids[-1], "Complete")
    assert [task.id for task in queue.list(category="incident", status="Error")] == ids[::2]


def test_retry_grants_fresh_trials_and_keeps_the_count_and_history(project, queue):
    task_id = queue.add("fail", run_category="quick:trials", max_executions=2)
    project.wait_for(task_id, "Error", number_of_trials=2)

    queue.retry(task_id)

    assert project.wait_for(task_id, "Error", number_of_trials=4).final
    assert [trial.trial for trial in queue.history(task_id)] == [1, 2, 3, 4]


def test_retry_clears_a_past_deadline_and_keeps_one_to_come(project, queue):
    past, future = (datetime.now(UTC).replace(microsecond=0) + timedelta(days=n) for n in (-1, 1))
    late = queue.add("echo", deadline=past)
    early = queue.add(**FLAKY, deadline=future)
    for task_id in (late, early):
        project.wait_for(task_id, "Error")

    queue.retry([late, early])

    assert [project.wait_for(n, "Complete").deadline for n in (late, early)] == [None, future]


def test_by_id_a_cancelled_task_runs_again_and_a_complete_or_unfinished_one_is_left(project, queue):
    done, cancelled, waiting = queue.add_many([ECHO, *[ECHO | {"delay": "1h"}] * 2])
    project.wait_for(done, "Complete")
    queue.cancel(cancelled)

    changes = queue.retry([done, cancelled, waiting])

    assert (changes.ids, changes.skipped) == ([cancelled], [done])
    project.wait_for(cancelled, "Complete")
    assert (project.starts(id=done), project.starts(id=waiting)) == ([done], [])


def test_a_retry_waits_for_a_cleanup_that_is_under_way(project, queue):
    task_id = queue.add("tidy", run_category="tidy", max_executions=1)
    wait_until(lambda: project.journal("cleanup"))

    queue.retry(task_id)
    project.open_gate("tidy")

    wait_until(lambda: len(project.journal("cleaned")) == 2)
    assert [e["event"] for e in project.journal(id=task_id)] == ["start", "cleanup", "cleaned"] * 2
    assert queue.get(task_id).status == "Complete"


def test_a_unique_key_is_held_through_backoff_and_an_early_retry(project, queue):
    task_id = queue.add("fail", unique_key="k", run_category="keyed", max_executions=2)
    project.wait_for(task_id, "Error")
    assert queue.add("fail", unique_key="k") == task_id

    queue.retry(task_id)

    assert not project.wait_for(task_id, "Error", number_of_trials=2).final
    assert queue.add("fail", unique_key="k") == task_id


def test_more_tasks_than_one_transaction_takes_are_all_changed(queue):
    queue.pause("bulk")
    ids = queue.add_many([ECHO | {"run_category": "bulk"}] * 1200)

    assert queue.cancel(category="bulk").ids == ids
    assert queue.retry(category="bulk", status="Cancelled", after=ids[0]).ids == ids[1:]
    assert queue.count(category="bulk", status="Pending") == 1199


def test_cancel_kills_a_running_task_and_the_next_one_starts(project, queue):
    running, follower = (queue.add(model, run_category="killed") for model in ("block", "echo"))
    worker = project.wait_for_start(running)["pid"]

    changes = queue.cancel(running)

    assert changes.ids == changes.stopping == [running]
    project.wait_for(follower, "Complete")
    assert not is_alive(worker)
    assert project.wait_for(running, "Cancelled").number_of_trials == 1
    assert not queue.cancel([running, follower])


def test_cancel_takes_the_descendants_along(project, queue):
    tree = parent_of(ECHO, parent_of({"model": "block"}, ECHO), ECHO, run_category="felled")
    root = queue.add(**tree)
    [blocked] = wait_until(
        lambda: queue.list(category="felled", model="block", status="Processing")
    )

    rehearsed, changes = queue.cancel(root, dry_run=True), queue.cancel(root)

    assert rehearsed == changes
    assert (changes.ids, changes.descendants, changes.stopping) == ([root], 4, [blocked.id])
    project.wait_for(blocked.id, "Cancelled")
    assert queue.count(category="felled", status="Cancelled") == 5


def test_cancel_of_a_parent_releases_what_its_child_holds(project, queue):
    holder = FLAKY | {"run_category": "order:7"}
    root = queue.add(**parent_of(holder, ECHO | {"delay": "1h"}, run_category="holding"))
    wait_until(lambda: queue.count(parent=root, status="Error"))
    follower = queue.add("echo", run_category="order:7")

    assert queue.cancel(root).released == ["order:7"]

    project.wait_for(follower, "Complete")


@pytest.mark.parametrize("breaks", [True, False], ids=["failed parent", "complete parent"])
def test_retry_of_a_parent_replays_what_failed_below_it_but_not_its_run(project, queue, breaks):
    category = f"tree:{breaks}"
    branch = parent_of(FLAKY, break_on_child_fail=breaks)
    root = queue.add(
        **parent_of(ECHO, branch, ECHO, run_category=category, break_on_child_fail=breaks)
    )
    project.wait_for(root, "Error" if breaks else "Complete")
    _, first, middle, last, leaf = (task.id for task in queue.list(category=category))
    before = len(project.journal(category=category))

    rehearsed, changes = queue.retry(root, dry_run=True), queue.retry(root)

    assert rehearsed == changes
    assert (changes.ids, changes.descendants) == ([root], 3 if breaks else 2)
    project.wait_for(root, "Complete", child_failed=False)
    steps = [(e["event"], e["id"]) for e in project.journal(category=category)[before:]]
    assert [step for step in steps if step[0] != "end"] == [
        ("start", leaf),
        ("completed", middle),
        *[("start", last)] * breaks,
        ("completed", root),
    ]
    assert project.starts(id=first) == [first]


def test_a_child_replayed_alone_leaves_a_final_parent_as_it_is(project, queue):
    root = queue.add(**parent_of(FLAKY, run_category="alone", break_on_child_fail=True))
    before = project.wait_for(root, "Error")

    [child] = queue.retry(parent=root).ids

    project.wait_for(child, "Complete")
    assert queue.get(root) == replace(before, child_failed=False)


def test_a_waiting_parent_forgets_a_failure_that_was_replayed(project, queue, cause):
    root = queue.add(**parent_of(FLAKY, {"model": "block", "payload": {"gate": "open"}}))
    project.wait_for(root, "Processing", child_failed=True)
    flaky, blocked = (task.id for task in queue.list(parent=root))
    assert cause(root) == ("children", blocked)

    assert queue.retry(root).descendants == 1
    project.open_gate("open")

    project.wait_for(root, "Complete", child_failed=False)
    details = queue.details(root)
    assert [(node.id, node.status) for node in details.tree.children] == [
        (flaky, "Complete"),
        (blocked, "Complete"),
    ]
    assert (details.waiting_for, queue.details(flaky).ancestors) == (None, [root])


def test_on_failure_adds_one_task_when_the_error_is_final(project, queue):
    task_id = queue.add("fail", run_category="alerting", max_executions=2, meta_data={"tenant": 7})
    task = project.wait_for(task_id, "Error", number_of_trials=2)

    [alert] = queue.list(category="on_failure", after=task_id)

    names = ("id", "model", "run_category", "error_type", "error")
    assert queue.wait(alert.id, timeout=30) == {name: getattr(task, name) for name in names}
    assert alert.meta_data == {"tenant": 7}


def test_a_failing_on_failure_task_adds_no_other(project, queue):
    task_id = queue.add("unknown", run_category="looping")
    project.wait_for(task_id, "Error")
    [alert] = queue.list(category="on_failure", after=task_id)
    project.wait_for(alert.id, "Error")
    project.sql(f"UPDATE queue SET max_executions = 1 WHERE id = {alert.id}")
    queue.retry(alert.id)

    assert project.wait_for(alert.id, "Error", number_of_trials=2).final
    assert queue.count(after=alert.id) == 0


def test_a_serial_backlog_beside_idle_workers_is_pointed_out(project, queue, cause):
    queue.cancel(all=True)
    wait_until(lambda: not queue.count(status="Processing"))
    running, *waiting = queue.add_many([{"model": "block", "run_category": "serial"}] * 9)
    project.wait_for_start(running)

    [note] = queue.status().notes

    assert '8 tasks wait in "serial"' in note and "2 of 3 workers are idle" in note
    assert (cause(running), cause(waiting[-1])) == (None, ("behind", running))
    queue.cancel(category="serial")


@pytest.mark.parametrize(
    "asked", [["--from-start"], ["--status", "complete"]], ids=lambda asked: asked[0]
)
def test_a_complete_task_runs_again_only_when_that_is_asked_for(project, queue, asked):
    task_id = queue.add("echo", run_category="done")
    project.wait_for(task_id, "Complete")

    assert queue.retry(task_id).skipped == [task_id]
    refused = project.invoke("retry", task_id, exit_code=1)

    assert f"Skipped what is Complete: {task_id}" in refused.stderr
    assert "--from-start" in refused.stderr
    assert queue.get(task_id).status == "Complete"
    assert project.starts(id=task_id) == [task_id]

    project.invoke("retry", task_id, *asked)

    project.wait_for(task_id, "Complete", number_of_trials=2)
