"""However a task ends, the next one under its limit starts."""

import os
import signal

import pytest

from queued import Processor
from tests.faults.hosts import SHORT_LEASE, freeze, start
from tests.support.waiting import wait_until


@pytest.fixture
def project(project):
    project.configure(limits={"api": {"running": 1}}, categories={"api:*": {"limit": "api"}})
    return project


def blocked_pair(project, **options):
    """Return the task that has the one permit, and a task that waits for it."""
    queue = project.queue
    running = queue.add("block", run_category="api:running", max_executions=1, **options)
    project.wait_for_start(running)
    waiting = queue.add("echo", run_category="api:waiting")
    queue.wait(queue.add("echo"), timeout=30)
    assert queue.details(waiting).waiting_for.reason == "running_limit"
    return running, waiting


def test_after_a_crash_a_cancel_a_sleep_or_a_failure(project, queue):
    project.configure(categories={"api:*": {"on_error": "continue"}})
    project.start()

    running, waiting = blocked_pair(project)
    os.kill(project.wait_for_start(running)["pid"], signal.SIGKILL)
    project.wait_for(waiting, "Complete")

    running, waiting = blocked_pair(project)
    queue.cancel([running])
    project.wait_for(waiting, "Complete")

    queue.add("sleeper", run_category="api:a")
    queue.add("fail", run_category="api:a")
    queue.add("block", run_category="api:b", timeout=0.1)
    for category in "api:a", "api:b":
        project.wait_for(queue.add("echo", run_category=category), "Complete")


@pytest.mark.every_database
def test_a_task_whose_row_is_deleted_counts_until_it_really_ends(project, queue):
    project.start()
    running, waiting = blocked_pair(project)

    project.sql("DELETE FROM queue WHERE id = :id", id=running)
    queue.wait(queue.add("echo"), timeout=30)
    assert queue.get(waiting).status == "Pending"

    project.open_gate()
    project.wait_for(waiting, "Complete")


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.every_database
def test_after_a_takeover(project, fault):
    old = start(project, "old", lease=SHORT_LEASE)
    _, waiting = blocked_pair(project)

    if fault == "kill":
        old.kill()
    else:
        freeze(project, old)
    start(project, "new")

    project.wait_for(waiting, "Complete", processor_id="new")


def test_a_parent_gives_its_permit_to_its_children(project, queue):
    project.add_services(
        """
        from queued import service

        @service("parent")
        class Parent:
            def run(self, task):
                for category in "api:tree", "api:other", "unlimited":
                    task.add_child("echo", run_category=category)

            def child_tasks_completed(self, task):
                pass
        """,
        module="trees",
    )
    parent = queue.add("parent", run_category="api:tree")

    project.drain()

    assert queue.get(parent).status == "Complete"


def test_a_processor_in_an_application_counts_and_hands_back(project, queue):
    project.configure(imports=[])
    _, second = queue.add_many({"model": "echo", "run_category": f"api:{n}"} for n in range(2))
    queue = type(queue).from_config(project.config_file)

    with queue, Processor(queue, "other", ["api:1"]) as other:
        with Processor(queue, "holder") as holder:
            assert holder.get_task()
            assert holder.get_task() is None
            assert other.get_task() is None

        assert other.get_task().id == second


@pytest.mark.any_database
def test_a_reload_counts_the_tasks_that_already_run_and_can_raise_the_limit(project, queue):
    project.configure(categories={"api:*": None})
    processor = project.start()
    project.wait_for_start(queue.add("block", run_category="api:a"))

    project.configure(categories={"api:*": {"limit": "api"}})
    processor.signal(signal.SIGHUP)
    processor.wait_for_log("processor reloaded")
    waiting = queue.add("echo", run_category="api:b")
    for _ in range(2):
        queue.wait(queue.add("echo"), timeout=30)
    assert queue.get(waiting).status == "Pending"

    project.configure(limits={"api": {"running": 2}})
    processor.signal(signal.SIGHUP)
    project.wait_for(waiting, "Complete")


@pytest.mark.postgresql_only
def test_a_processor_with_a_backlog_leaves_permits_for_categories_that_it_does_not_serve(
    project, queue
):
    project.add_services(
        "import time, queued\nqueued.service('nap')(lambda payload: time.sleep(0.05))", "naps"
    )
    queue.add_many([{"model": "nap", "run_category": "api:busy"}] * 2000)
    project.start("--category", "api:busy")
    wait_until(lambda: queue.count(status="Complete"))
    project.start("--category", "api:rare")

    project.wait_for(queue.add("echo", run_category="api:rare"), "Complete")

    assert queue.count(category="api:busy", status="Pending")
