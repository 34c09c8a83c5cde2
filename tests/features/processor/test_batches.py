"""Failures and transactional tasks share their cycles, and keep their order and their promises."""

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.every_database

SERVICES = """
    from probes import note, pass_gate
    from queued import Fail, current_task, service
    from sqlalchemy import text

    def work(payload):
        note("start")
        if payload.get("block"):
            pass_gate()
        if kind := {"final": Fail, "passing": KeyError}.get(payload.get("fails")):
            raise kind(f"task {current_task().id}")

    service("plain")(work)

    @service("book", transactional=True)
    def book(payload):
        task = current_task()
        task.connection.execute(text("INSERT INTO ledger VALUES (:id)"), {"id": task.id})
        work(payload)
"""


@pytest.fixture(autouse=True)
def services(project):
    project.add_services(SERVICES)
    project.configure(defaults={"backoff": "1h"})
    project.sql("CREATE TABLE ledger (task_id bigint)")


def tasks(model, count, category="default", **payload):
    return [{"model": model, "payload": payload, "run_category": category}] * count


def cycles(project):
    return project.sql("SELECT count(DISTINCT claim) FROM queue")[0][0]


def booked(project):
    return [task_id for (task_id,) in project.sql("SELECT task_id FROM ledger ORDER BY 1")]


@pytest.mark.parametrize(("category", "fails"), [("mail", "passing"), ("order:7", "final")])
def test_failures_that_block_nothing_share_a_claim_and_keep_their_own_errors(
    project, queue, category, fails
):
    ids = queue.add_many(tasks("plain", 200, category, fails=fails))

    project.drain()

    assert project.starts() == ids
    assert cycles(project) < 150
    for task in queue.list(limit=200):
        assert (task.status, task.number_of_trials) == ("Error", 1)
        assert (task.run_at is None) == (fails == "final")
        assert f"task {task.id}" in task.error
        assert [trial.error for trial in queue.history(task.id)] == [task.error]


@pytest.mark.parametrize("model", ["plain", "book"])
def test_a_failure_with_a_retry_to_come_stops_its_claim_under_wait(project, queue, model):
    around = tasks(model, 60, "order:7")
    ids = queue.add_many([*around, *tasks(model, 1, "order:7", fails="passing"), *around])

    project.drain()

    assert project.starts() == ids[:61]
    assert project.sql("SELECT sum(number_of_trials) FROM queue") == [(61,)]


def test_transactional_tasks_land_once_and_in_order_across_kill_9(project, queue):
    around = tasks("book", 60)
    failing, blocking = tasks("book", 1, fails="final"), tasks("book", 1, block=True)
    ids = queue.add_many([*around, *failing, *around, *blocking, *around])
    processor = project.start()
    project.wait_for_start(ids[121])

    processor.kill()
    project.open_gate()
    wait_until(lambda: not processor.descendants())
    project.drain()

    assert booked(project) == ids[:60] + ids[61:]
    assert [each for each in project.starts() if each != ids[60]] == [
        *ids[:60],
        *ids[61:122],
        *ids[121:],
    ]
    assert queue.count(status="Complete") == len(ids) - 1
