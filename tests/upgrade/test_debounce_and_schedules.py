"""Debouncing and stored schedules, on the released tables and beside the released code."""

import pytest

from queued import Processor, Queue
from queued.model.errors import SchemaError
from tests.support.waiting import wait_until

pytestmark = pytest.mark.without_mariadb

DEBOUNCED = {"model": "echo", "unique_key": "k", "debounce": 0}


def test_they_need_the_upgrade_which_a_running_processor_notices(project, release):
    with Queue(project.database_url) as queue, Processor(queue, categories=["other"]) as processor:
        for call in (
            lambda: queue.add(**DEBOUNCED),
            lambda: queue.add_many([{"model": "echo"}, DEBOUNCED]),
            lambda: queue.add_stream([{"model": "echo"}, DEBOUNCED]),
            lambda: queue.schedule("a", "* * * * * *", "echo"),
            lambda: queue.unschedule("a"),
        ):
            with pytest.raises(SchemaError, match="queue db upgrade"):
                call()
        assert (queue.count(), queue.schedules(), processor.get_task()) == (0, [], None)

        project.invoke("db", "upgrade")
        queue.schedule("a", "* * * * * *", "echo")

        wait_until(lambda: processor.get_task() or queue.count(), interval=0.1)


def test_the_release_runs_a_debounced_task_and_leaves_stored_schedules_alone(project, release):
    project.invoke("db", "upgrade")
    queue = project.queue
    queue.schedule("a", "0 3 1 1 *", "echo")
    before = queue.schedules()
    task_id = queue.add(payload={"n": 1}, **DEBOUNCED)
    queue.add(payload={"n": 2}, **DEBOUNCED)

    assert release.report("add", "echo", "--unique", "k") == {"id": task_id}
    release.drain()

    assert (queue.get(task_id).result, queue.schedules()) == ({"n": 2}, before)
