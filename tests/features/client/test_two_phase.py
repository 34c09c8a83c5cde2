"""`connection=` in a transaction that is prepared first, and committed afterwards."""

import psycopg
import pytest
from sqlalchemy.orm import Session

from tests.conftest import QUICK
from tests.support.postgres import Postgres

pytestmark = [pytest.mark.servers_only, pytest.mark.also_on_mysql]


@pytest.fixture(scope="module")
def postgres(postgres):
    """A server that allows prepared transactions, which the shared one does not."""
    with Postgres(**QUICK, max_prepared_transactions=5) as server:
        yield server


def write_in_every_way(queue, connection):
    queue.add_many([{"model": "echo"}] * 2, connection=connection)
    queue.add("echo", unique_key="once", connection=connection)
    late = queue.add("echo", unique_key="late", debounce="1h", connection=connection)
    queue.edit(lambda _: {"edited": True}, late, connection=connection)
    queue.cancel(late, connection=connection)
    queue.retry(late, connection=connection)
    queue.signal("paid", connection=connection)
    queue.publish("order.placed", {}, connection=connection)
    queue.schedule("yearly", "0 0 1 1 *", "echo", connection=connection)
    queue.add("echo", connection=connection)


@pytest.mark.parametrize("kind", ["connection", "session"])
def test_sqlalchemy_commits_in_two_phases(project, queue, kind):
    with (
        Session(project.engine, twophase=True)
        if kind == "session"
        else project.engine.connect() as mine
    ):
        transaction = mine if kind == "session" else mine.begin_twophase()
        write_in_every_way(queue, mine)
        transaction.prepare()
        assert queue.count() == 0
        transaction.commit()

    assert queue.count() == 5


@pytest.mark.postgresql_only
def test_psycopg_commits_in_two_phases(project, queue):
    with psycopg.connect(project.database_url) as mine:
        mine.tpc_begin("order 7")
        write_in_every_way(queue, mine)
        mine.tpc_prepare()
        mine.tpc_commit()

    assert queue.count() == 5


@pytest.mark.postgresql_only
def test_a_task_in_a_transaction_prepared_by_hand_runs(project, queue):
    project.start()
    with psycopg.connect(project.database_url, autocommit=True) as mine:
        mine.execute("BEGIN")
        task_id = queue.add("echo", {"order": 7}, connection=mine)
        mine.execute("PREPARE TRANSACTION 'order 7'")
        mine.execute("COMMIT PREPARED 'order 7'")

    assert queue.wait(task_id, 30) == {"order": 7}
