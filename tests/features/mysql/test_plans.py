"""What each operation reads does not grow with the table, whatever the statistics say."""

import pytest
from sqlalchemy import select, text, update
from sqlalchemy.exc import CompileError

from queued import Processor
from queued.store.tables import q, queue
from queued.store.tasks import trees

pytestmark = [pytest.mark.mariadb_only, pytest.mark.also_on_mysql]

BACKDROP = 4000
# Tasks that the test's own have nothing to do with, of every kind that is in an index.
KINDS = [
    "'Complete', 'k', NULL, NULL",
    "'Complete', 'k', NULL, 1",
    "'Error', 'k', NULL, NULL",
    "'Pending', 'k', '2100-01-01', NULL",
    "'Pending', 'waiting', NULL, NULL",
]
SERVICES = """
    from queued import current_task, service

    @service("parent")
    def parent(payload):
        current_task().add_child("echo")
        current_task().add_child("fail", max_executions=1, deadline="2100-01-01T00:00Z")
"""


def rows_read(server):
    """Count what the whole server has read. Nothing else uses it meanwhile."""
    return sum(int(count) for _, count in server.sql("SHOW GLOBAL STATUS LIKE 'Handler_read%'"))


@pytest.mark.parametrize("analysed", [False, True])
def test_running_tasks_reads_no_others(
    project, database_server, monkeypatch, no_services_yet, analysed
):
    monkeypatch.setattr("queued.processor.background.parent_review.IDS_PER_STEP", 100)
    project.add_services(SERVICES)
    project.configure(categories={"k": {"on_error": "hold"}})
    client = project.queue
    client.pause("waiting")
    for kind in KINDS:
        rows = ", ".join([f"('echo', {kind})"] * BACKDROP)
        project.sql(
            f"INSERT INTO queue (model, status, run_category, run_at, parent_id) VALUES {rows}"
        )
    if analysed:
        project.sql("ANALYZE TABLE queue")
    # A closed connection's reads are added to the server's.
    project.engine.dispose()
    before = rows_read(database_server)

    with project._forgetting_imports(), Processor(client) as processor:
        parent = client.add("parent", run_category="k", unique_key="once")
        client.add("echo", run_category="k", delay=0.001)
        for change in client.cancel, client.retry, client.get:
            while task := processor.get_task():
                client.details(parent + 1)
                processor.execute(task)
            change(parent)

    assert client.get(parent + 3).number_of_trials == 2
    assert client.count(parent=parent) == 2
    assert 0 < rows_read(database_server) - before < BACKDROP


@pytest.mark.parametrize("count", [3, 100])
def test_locking_most_tasks_does_not_wait_for_the_rest(project, store, count):
    locked, *others = project.queue.add_many([{"model": "echo"}] * count)
    project.sql("ANALYZE TABLE queue")
    unlocked = text("SELECT id FROM queue FOR UPDATE SKIP LOCKED")

    with project.engine.connect() as application:
        application.execute(text(f"UPDATE queue SET priority = 1 WHERE id = {locked}"))
        with store.transaction() as session:
            trees.lock_roots(session, others)
            application.rollback()
            assert application.scalars(unlocked).all() == [locked]


def test_a_write_that_mysql_would_refuse_is_refused_on_mariadb_too(store):
    statement = update(queue).where(q.id.in_(select(q.id).correlate(None))).values(priority=1)

    with pytest.raises(CompileError, match="update_selected"), store.session() as session:
        session.run(statement)
