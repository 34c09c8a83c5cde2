"""Retrying parts of a tree one after another, and children that SQL deletes or finishes."""

import pytest

from queued import Processor, service
from queued.processor.background import parent_review
from tests.features.trees.forest import hooked, plain

LATER = {"delay": 3600}


def test_child_failed_follows_a_retried_child_and_the_parent_can_then_be_retried(forest):
    tasks = forest.grow(hooked("root", hooked("middle", plain("bad", run="fail"))))
    root, middle, bad = (task.id for task in tasks.values())

    said = forest.project.invoke("retry", bad).stdout
    assert f"stays as it is. To run its hooks again: queue retry {middle}" in said
    assert not forest.settle()["middle"].child_failed

    said = forest.project.invoke("retry", root).stdout
    assert f"What had succeeded runs again: {root}." in said
    forest.settle()
    hooks = [(e["name"], e["child_failed"]) for e in forest.journal("child_tasks_completed")]
    assert hooks == [("middle", True), ("root", False), ("middle", False), ("root", False)]
    assert forest.steps().count("bad") == 2


def test_a_broken_parent_completes_after_sql_has_mended_its_child(forest):
    tasks = forest.grow(hooked("root", plain("bad", run="fail"), break_on_child_fail=True))
    forest.project.sql("UPDATE queue SET status = 'Complete' WHERE id = :id", id=tasks["bad"].id)

    forest.queue.retry(tasks["root"].id)

    root = forest.settle()["root"]
    assert (root.status, root.child_failed) == ("Complete", False)


def test_a_cancel_says_which_ancestors_it_fails(forest):
    inner = plain("inner", plain("a", **LATER), plain("b", **LATER), break_on_child_fail=True)
    outer = plain("outer", inner, plain("uncle", **LATER), break_on_child_fail=True)
    forest.plant(plain("root", outer, plain("spared", **LATER)))
    child = forest.wait_for("a", "Pending").id
    failing = [forest["outer"].id, forest["inner"].id]

    foreseen = forest.queue.cancel(child, dry_run=True)
    said = forest.project.invoke("cancel", child).stdout

    assert (foreseen.failed_ancestors, foreseen.relatives) == (failing, 2)
    assert f"fails {failing[0]}, {failing[1]} too, and cancels 2 more tasks" in said
    assert [name for name, task in forest.tasks().items() if not task.final] == ["root", "spared"]


@pytest.mark.every_database
def test_a_running_processor_moves_on_parents_whose_children_sql_has_ended(forest):
    forest.plant(
        hooked("emptied", plain("deleted", **LATER)),
        plain("finished", plain("completed", **LATER)),
        hooked("marked", plain("cancelled", **LATER)),
        hooked("broken", plain("failed", **LATER), break_on_child_fail=True),
        plain("patient", plain("gone", **LATER), plain("left", **LATER)),
    )
    forest.wait_for("left", "Pending")
    ids = {name: task.id for name, task in forest.tasks().items()}

    for name in "gone", "deleted":
        forest.project.sql("DELETE FROM queue WHERE id = :id", id=ids[name])
    for name, status in ("completed", "Complete"), ("cancelled", "Cancelled"), ("failed", "Error"):
        change = "UPDATE queue SET status = :status, run_at = NULL WHERE id = :id"
        forest.project.sql(change, status=status, id=ids[name])

    forest.wait_for("emptied", "Complete", child_failed=False)
    forest.wait_for("finished", "Complete", child_failed=False)
    forest.wait_for("marked", "Complete", child_failed=True)
    forest.wait_for("broken", "Error", error_type="ChildFailed")
    assert forest.steps().count("emptied completed") == 1
    assert forest["patient"].status == "Processing"


def test_a_retry_moves_such_a_parent_on_at_once_and_a_drain_does_not_leave_one(own_forest):
    forest, project = own_forest, own_forest.project
    forest.plant(plain("first", plain("a", **LATER)), hooked("second", plain("b", **LATER)))
    project.drain()
    assert not forest.queue.retry(1)
    project.sql("DELETE FROM queue WHERE parent_id IS NOT NULL")

    project.invoke("retry", 1)
    assert forest.statuses() == {"first": "Complete", "second": "Processing"}
    project.drain()
    assert forest.statuses() == {"first": "Complete", "second": "Complete"}


@pytest.mark.every_database
def test_the_search_reaches_every_range_of_ids_in_process(project, local_queue, monkeypatch):
    monkeypatch.setattr(parent_review, "IDS_PER_STEP", 3)
    monkeypatch.setattr(parent_review, "_LONGEST_REST", 0)
    monkeypatch.setattr(parent_review, "_REST_BETWEEN_PASSES", 0)

    @service("parent")
    class Parent:
        def run(self, task):
            task.add_child("parent", **LATER)

    local_queue.add_many([{"model": "parent"}] * 10)
    with Processor(local_queue) as processor:
        while task := processor.get_task():
            processor.execute(task)
        project.sql("DELETE FROM queue WHERE parent_id IS NOT NULL")
        for _ in range(9):
            assert processor.get_task() is None

    assert local_queue.count(status="Complete") == 10
