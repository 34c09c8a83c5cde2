"""Checkpoints and signals need upgraded tables, and say so."""

import pytest

from queued import QueuedError, testing
from tests.checkpoints.conftest import set_up
from tests.checkpoints.support import add, calls


@pytest.mark.any_database
def test_they_name_the_upgrade_and_work_after_it(release, project):
    queue = set_up(project).queue
    task_id = add(project, "deployed", max_executions=1)
    project.write("steps", "call a\nwait go")
    with pytest.raises(QueuedError, match="queue db upgrade"):
        queue.signal("go")
    with project._forgetting_imports():
        with pytest.raises(QueuedError, match="queue db upgrade"):
            testing.drain(queue)
        assert (calls(project, task_id), queue.details(task_id).checkpoints) == ([], [])
        assert queue.retry(task_id, from_start=True).ids == [task_id]
        assert queue.cleanup("1d") == 0

        project.invoke("db", "upgrade")

        assert queue.signal("go", 1)
        assert testing.drain(queue)[0].result == [["a", 2], 1]
