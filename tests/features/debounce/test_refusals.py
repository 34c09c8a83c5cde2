"""A takeover that the database refuses stops no other task."""

from tests.support.triggers import MESSAGE, refuse


def test_a_trigger_that_refuses_the_cancel_fails_only_the_newer_task(project, queue):
    options = {"unique_key": "k", "debounce": 0, "max_executions": 2}
    older = queue.add("fail", **options)
    daemon = project.start()
    project.wait_for(older, "Error")
    refuse(project, "UPDATE", "NEW.status = 'Cancelled'")

    newer = queue.add("fail", **options)

    assert MESSAGE in project.wait_for(newer, "Error").error
    project.wait_for(queue.add("echo"), "Complete")
    daemon.close()
