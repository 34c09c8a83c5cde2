"""Trees through `Processor`, and what a service can ask of its `Task`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from queued import Processor, QueuedError, current_task, service
from queued.testing import drain
from tests.features.trees.forest import hooked, plain
from tests.support.waiting import wait_until


def test_any_service_can_add_children(local_queue):
    @service("countdown")
    async def countdown(payload):
        if payload["from"]:
            current_task().add_child("countdown", {"from": payload["from"] - 1})

    local_queue.add("countdown", {"from": 2})

    tasks = drain(local_queue)
    assert [(task.parent_id, task.status) for task in tasks] == [
        (parent, "Complete") for parent in (None, 1, 2)
    ]


def test_a_tree_past_the_depth_limit_fails_with_a_message_that_names_it(local_queue):
    service("endless")(lambda: current_task().add_child("endless", break_on_child_fail=True))
    local_queue.add("endless", break_on_child_fail=True)

    *ancestors, deepest = drain(local_queue, raise_errors=False)

    assert (deepest.status, deepest.number_of_trials, len(ancestors)) == ("Error", 1, 99)
    assert "limit of 100 levels" in deepest.error
    assert {task.error_type for task in ancestors} == {"ChildFailed"}


def test_children_that_are_stored_and_cancelled_at_once_end_after_their_creation(local_queue):
    @service("parent")
    def parent():
        for _ in range(100):
            current_task().add_child("parent")
        local_queue.cancel(current_task().id)

    root = local_queue.add("parent")

    drain(local_queue, raise_errors=False)

    children = local_queue.list(parent=root, limit=100)
    assert [child.status for child in children] == ["Cancelled"] * 100
    assert all(child.created <= child.finished for child in children)


@pytest.mark.every_database
def test_the_hook_can_count_and_stream_more_children_than_one_page(own_forest):
    project = own_forest.project
    project.add_services("""
        from queued import Fail, service

        @service("number")
        def number(payload):
            if payload["n"] % 100 == 7:
                raise Fail("unlucky")
            return payload["n"] if payload["n"] > 2 else "x" * 5 * 2**20

        @service("numbers")
        class Numbers:
            def run(self, task):
                for n in range(450):
                    task.add_child("number", {"n": n})
                task.progress(1, 2)

            def child_tasks_completed(self, task):
                return {
                    "counts": task.child_counts,
                    "all": [child.payload["n"] for child in task.children()],
                    "failed": [child.payload["n"] for child in task.children("error")],
                    "sizes": [len(c.result) for c in task.children() if isinstance(c.result, str)],
                }
    """)
    root = project.queue.add("numbers")

    project.drain()

    assert project.queue.get(root).result == {
        "counts": {"Pending": 0, "Processing": 0, "Complete": 445, "Error": 5, "Cancelled": 0},
        "all": list(range(450)),
        "failed": [7, 107, 207, 307, 407],
        "sizes": [5 * 2**20] * 3,
    }
    assert project.report("show", root)["progress"] == {"done": 1, "total": 2}


@pytest.fixture
def two_last_children(local_queue):
    """Starts both, each on its own processor. They return at the same moment."""
    together = threading.Barrier(2, timeout=30)
    service("child")(lambda: together.wait())

    @service("parent")
    class Parent:
        def run(self, task):
            for side in "left", "right":
                task.add_child("child", run_category=side)

        def child_tasks_completed(self, task):
            return task.child_counts["Complete"]

    def run_child(processor):
        return processor.execute(processor.get_task())

    with (
        Processor(local_queue, name="left", categories=["left"]) as left,
        Processor(local_queue, name="right", categories=["right"]) as right,
        ThreadPoolExecutor(2) as pool,
    ):
        yield lambda: pool.map(run_child, (left, right))


@pytest.mark.every_database
def test_two_last_children_that_end_together_wake_their_parent_once(local_queue, two_last_children):
    with Processor(local_queue, categories=["default"]) as processor:
        for _ in range(5):
            local_queue.add("parent")
            processor.execute(processor.get_task())

            assert [child.status for child in two_last_children()] == ["Complete"] * 2

            parent = processor.execute(processor.get_task())
            assert (parent.status, parent.result, processor.get_task()) == ("Complete", 2, None)


@pytest.mark.postgresql_only
def test_so_do_two_whose_transactions_are_open_at_once(project, local_queue, two_last_children):
    waiting = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    waiting += " AND wait_event_type = 'Lock'"
    with Processor(local_queue, categories=["default"]) as processor:
        parent = local_queue.add("parent")
        processor.execute(processor.get_task())

        with project.engine.begin() as in_the_way:
            in_the_way.exec_driver_sql(f"SELECT id FROM queue WHERE id = {parent} FOR UPDATE")
            children = two_last_children()
            wait_until(lambda: len(project.sql(waiting)) == 2, "both to wait for the parent's row")
        list(children)

        assert processor.execute(processor.get_task()).result == 2


def test_a_processor_and_a_daemon_share_a_tree_and_keep_its_order(local_queue, own_forest):
    forest, project = own_forest, own_forest.project
    service("here")(lambda: current_task().meta_data)
    here = {"model": "here", "payload": {"name": "here"}, "run_category": "script"}
    root = hooked("root", plain("first", run="gate first"), plain("second"), here)
    forest.plant(root | {"meta_data": {"shop": 7}})
    project.start("--name", "daemon", "--category", forest.category)
    forest.wait_for_step("first")

    with Processor(local_queue, name="script") as processor:
        done = processor.execute(processor.get_task())
        assert processor.get_task() is None, "the daemon is still on the task before `second`"
    project.open_gate("first")

    assert (done.result, done.processor_id) == ({"shop": 7}, "script")
    assert {task.status for task in forest.settle().values()} == {"Complete"}
    assert forest.steps() == ["root", "first", "second", "root completed", "root cleanup"]


@pytest.mark.any_database
def test_an_interrupted_cleanup_starts_again_three_times_in_all(local_queue):
    starts = []

    @service("stubborn")
    class Stubborn:
        def run(self, task):
            pass

        def cleanup(self, task):
            starts.append(task.status)
            raise KeyboardInterrupt

    task_id = local_queue.add("stubborn")

    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            drain(local_queue)

    assert (drain(local_queue), starts) == ([], ["Complete"] * 3)
    assert local_queue.get(task_id).status == "Complete"


def test_an_executed_task_can_still_be_read_but_refuses_what_would_be_lost(local_queue):
    service("brief")(lambda: None)
    local_queue.add("brief")

    with Processor(local_queue) as processor:
        task = processor.get_task()
        processor.execute(task)

        assert task.finished is not None
        with pytest.raises(QueuedError, match="has ended"):
            task.add_child("brief")
