"""A service's `on_failure` applies whoever ends its task, also one who lacks the service."""

import pytest

SERVICES = """
    from queued import service

    @service("import", on_failure="echo")
    class Import:
        def run(self, task):
            task.add_child("fail", run_category="elsewhere", max_executions=1)
"""


@pytest.fixture
def parent(project):
    """A task that waits for its child. The processor that ran it is the only one to know it."""
    project.add_services(SERVICES)
    task_id = project.queue.add("import", break_on_child_fail=True)
    project.drain("--category", "default")
    project.configure(imports=["probes"])
    return task_id


@pytest.mark.parametrize("ending", ["child", "deadline", "cancel"])
def test_the_failure_task_is_added_once(project, parent, ending):
    if ending == "deadline":
        project.sql(f"UPDATE queue SET deadline = created WHERE id = {parent}")

    project.drain("--category", "elsewhere" if ending == "child" else "nothing")
    if ending == "cancel":
        project.queue.cancel(parent=parent)

    assert project.queue.get(parent).status == "Error"
    assert [task.payload["id"] for task in project.queue.list(category="on_failure")] == [parent]
