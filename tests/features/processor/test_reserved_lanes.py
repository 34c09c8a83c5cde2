"""A processor keeps the idle lanes of busy categories, but keeps no task from another processor."""

from tests.support.waiting import wait_until


def reserve(project):
    """Run tasks in the category "busy" until its lane outlasts one."""

    def is_kept():
        project.wait_for(project.queue.add("echo", run_category="busy"), "Complete")
        return project.sql("SELECT run_category FROM queue_lanes") == [("busy",)]

    wait_until(is_kept)


def test_a_reserved_lane_does_not_count_as_running_and_is_released_in_the_end(project):
    project.start()
    reserve(project)
    assert [each.lanes for each in project.queue.status().processors] == [0]
    wait_until(lambda: not project.sql("SELECT run_category FROM queue_lanes"))


def test_a_processor_without_a_free_worker_leaves_its_reserved_lanes_to_another(project):
    project.start("--name=first", "--workers=1")
    project.start("--name=second", "--category=busy")
    reserve(project)
    project.wait_for_start(project.queue.add("block", run_category="slow"))
    task = project.wait_for(project.queue.add("echo", run_category="busy"), "Complete")
    assert task.processor_id == "second"
