"""Connections that are old, frozen, or made as other roles."""

import contextlib
from types import SimpleNamespace

import pytest
import sqlalchemy

from queued import Processor
from queued.domain.rules import Rules
from queued.errors import DatabaseError
from queued.processor.lease.heartbeat import transaction_options
from queued.store.backends.base import TransactionOptions
from queued.store.backends.postgres.pipeline import MAX_STATEMENTS
from queued.store.database import Database, DedicatedConnection
from queued.store.processors import leases, snapshot
from tests.faults.hosts import start
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgresql_only

CUT_OTHERS = (
    "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity"
    " WHERE datname = current_database() AND pid <> pg_backend_pid()"
)


@contextlib.contextmanager
def dedicated(url):
    with (
        contextlib.closing(Database(url)) as database,
        contextlib.closing(DedicatedConnection(database)) as connection,
    ):
        yield connection


@pytest.fixture
def log_in(project, queue):
    """Makes a role that may use the queue, and returns its URL."""
    queue.count()
    url = sqlalchemy.make_url(project.database_url)
    owner = f"{url.database}_owner"
    project.sql(f"CREATE ROLE {owner}")
    project.sql(f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {owner}")

    def make(name, *, set_role=False):
        role = f"{url.database}_{name}"
        project.sql(f"CREATE ROLE {role} LOGIN IN ROLE {owner}")
        if set_role:
            project.sql(f"ALTER ROLE {role} SET role = {owner}")
        return url.set(username=role).render_as_string()

    return make


def test_the_prepared_statements_are_bounded(database_url):
    with dedicated(database_url) as connection:
        for number in range(MAX_STATEMENTS * 3):
            with connection.transaction(TransactionOptions()) as session:
                assert session.script(f"SELECT {number}").fetchall() == [(number,)]
        with connection.session() as session:
            ((count,),) = session.script("SELECT count(*) FROM pg_prepared_statements").fetchall()

    assert 0 < count <= MAX_STATEMENTS + 1


def test_an_idle_in_process_processor_reconnects(project, queue):
    with project._forgetting_imports(), contextlib.chdir(project.path), Processor(queue) as inline:
        assert inline.get_task() is None
        project.sql(CUT_OTHERS)
        task_id = queue.add("echo")
        task = inline.get_task()
        project.sql(CUT_OTHERS)

        assert (task.id, inline.execute(task).status) == (task_id, "Complete")


def test_a_transaction_is_ended_after_set_role(log_in):
    url = log_in("app", set_role=True)
    with dedicated(url) as frozen, dedicated(url) as successor:
        with frozen.session() as session:
            frozen.database.backend.begin(session, TransactionOptions(token="frozen"))
            session.script("SELECT 1")
        with successor.session() as other:
            successor.database.backend.end_transactions(other, ["frozen"])

        with pytest.raises(DatabaseError), frozen.database.errors():
            wait_until(lambda: not session.script("SELECT 1"), "its end", timeout=10)


def test_a_processor_of_another_role_that_froze_in_a_pipeline_is_taken_over(project, queue, log_in):
    info = leases.ProcessorInfo("token", "frozen", "elsewhere", 1, 1, [])
    with dedicated(log_in("one")) as frozen:
        with frozen.transaction(TransactionOptions()) as session:
            number = leases.register(session, info, Rules(), 1)
        frozen.database.backend.begin(session, transaction_options("token", 1, 1))
        leases.open_cycle(session, number, 1, snapshot.no_horizons())
        session.post_scripts(["UPDATE queue_turns SET number = 2"])

        successor = start(project, "b", through=SimpleNamespace(url=log_in("two")))

        successor.wait_for_log("took over", processor="frozen")
