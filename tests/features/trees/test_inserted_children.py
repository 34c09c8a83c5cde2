"""A row that a plain INSERT gives a `parent_id` is a real child, or ends with a clear error."""

import pytest

from queued import Processor, current_task, service
from queued.testing import drain

INSERT = "INSERT INTO queue (model, run_category, parent_id) VALUES ('leaf', 'other', :parent)"


@pytest.fixture(autouse=True)
def leaf(local_queue):
    service("leaf")(lambda: current_task().meta_data)


@pytest.mark.every_database
def test_a_running_plain_task_cannot_be_given_a_child(project, local_queue):
    parent = local_queue.add("leaf", break_on_child_fail=True)
    with Processor(local_queue) as processor:
        running = processor.get_task()
        project.sql(INSERT, parent=parent)
        assert processor.get_task() is None
        ended = processor.execute(running)

    child = local_queue.get(parent + 1)
    assert (ended.status, ended.child_failed) == ("Complete", False)
    assert (child.status, child.error_type, child.final) == ("Error", "InvalidParent", True)
    assert "add_child" in child.error


@pytest.mark.parametrize("parent", [1, 999], ids=["itself", "missing"])
def test_a_task_without_a_real_parent_fails_and_the_next_one_runs(project, local_queue, parent):
    local_queue.count()  # creates the tables
    project.sql(INSERT, parent=parent)
    following = local_queue.add("leaf", run_category="other")

    assert [task.id for task in drain(local_queue)] == [following]
    assert local_queue.get(1).error_type == "InvalidParent"
    local_queue.retry(1)
    assert [task.status for task in drain(local_queue)] == ["Complete"]


@pytest.mark.every_database
def test_a_waiting_parent_waits_for_an_inserted_child_too(project, local_queue):
    service("parent")(lambda: current_task().add_child("leaf"))
    parent = local_queue.add("parent", meta_data={"tenant": 7})
    with Processor(local_queue) as processor:
        processor.execute(processor.get_task())
    project.sql(INSERT, parent=parent)

    children = drain(local_queue)

    assert [child.result for child in children] == [{"tenant": 7}] * 2
    assert local_queue.get(parent).finished >= max(child.finished for child in children)
