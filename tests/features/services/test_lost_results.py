"""A task whose result cannot be stored is Complete, and whoever asks for the result is told."""

import asyncio

import pytest

from queued import AsyncQueue, TaskFailed, testing
from queued.web import create_app

SERVICES = """
    from queued import current_task, service

    @service("report")
    def report(payload):
        return object() if current_task().number_of_trials == 1 else payload.get("then")

    service("report.transactional", transactional=True)(report)
    service("report.shared", shared=True)(report)

    @service("tree")
    class Tree:
        def run(self, task):
            task.add_child("echo")
            return object() if task.payload["lost"] == "run" else 1

        def child_tasks_completed(self, task):
            return object() if task.payload["lost"] == "hook" else task.payload.get("then")

        def cleanup(self, task):
            return object()
"""
LOST = "is Complete, but has no result: UnstorableResult: .* type object has no JSON form"


@pytest.fixture
def queue(project):
    project.add_services(SERVICES)
    project.configure(services={"flood": {"command": ["head", "-c", "9000000", "/dev/zero"]}})
    return project.queue


@pytest.mark.every_database
def test_wait_raises_for_each_kind_of_service(project, queue):
    ids = [queue.add(model) for model in ("report", "report.transactional", "report.shared")]
    ids += [queue.add("tree", {"lost": step}) for step in ("run", "hook")]
    kept = [queue.add("tree", {"lost": "run", "then": 2}), queue.add("tree", {"lost": None})]
    flood = queue.add("flood")

    processor = project.drain()

    for task_id in ids:
        with pytest.raises(TaskFailed, match=LOST) as caught:
            queue.wait(task_id)
        assert (caught.value.task.number_of_trials, caught.value.task.result) == (1, None)
        assert processor.logs(id=task_id, level="warning", error_type="UnstorableResult")
    assert [queue.wait(task_id) for task_id in kept] == [2, 1]
    with pytest.raises(TaskFailed, match="UnstorableResult: stdout is larger"):
        queue.wait(flood)


@pytest.mark.also_on_mysql
@pytest.mark.parametrize("then", [7, None])
def test_a_replay_with_a_result_is_an_ordinary_success(project, queue, then):
    models = ["report", "report.transactional"] * 2
    ids = [queue.add(model, {"then": then}) for model in models]
    testing.drain(queue)

    queue.retry(ids[:2], from_start=True)
    project.sql("UPDATE queue SET status = 'Pending', executed = false, finished = NULL")
    tasks = testing.drain(queue)

    assert [queue.wait(task_id) for task_id in ids] == [then] * 4
    assert {(task.error_type, task.error) for task in tasks} == {(None, None)}


@pytest.mark.any_database
def test_every_client_says_so(project, queue):
    async def wait():
        async with AsyncQueue.from_config(project.config_file) as client:
            await client.wait(1)

    project.start()

    assert "UnstorableResult" in project.invoke("add", "report", "--wait", exit_code=1).stderr
    with pytest.raises(TaskFailed, match=LOST):
        asyncio.run(wait())
    for command in ["show", 1], ["list"]:
        assert "UnstorableResult" in project.invoke(*command, env={"COLUMNS": "200"}).stdout
    browser = create_app(queue, authorize=lambda *_: True).test_client()
    for page in "/tasks/1", "/tasks?status=Complete":
        assert "has no JSON form" in browser.get(page).text


def test_a_test_is_told_when_it_reads_the_result():
    done = testing.run(lambda: object())

    with pytest.raises(TaskFailed, match=LOST):
        assert done.result
