"""Work that must not grow with a task's siblings, as counted by the database itself."""

import contextlib

import pytest

from queued.domain.execution import WAITING, Outcome, OutcomeKind
from queued.domain.rules import Rules
from queued.store import schema
from queued.store.database import Database
from queued.store.queries import task_requests
from queued.store.tasks import adding, lifecycle
from queued.store.transaction import Transaction
from tests.support.mysql import rows_read

pytestmark = pytest.mark.every_database


ROWS_READ = (
    "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class"
    " WHERE starts_with(relname, 'queue')"
)


@pytest.fixture
def store(database_url):
    with contextlib.closing(Database(database_url)) as database:
        schema.ensure_tables(database)
        yield database


def middle_child(store, siblings):
    """The parent, and the first of its children that is not Complete. Half of them are."""
    with store.transaction() as session:
        root = {"model": "parent", "status": "Processing", "executed": True, "step": WAITING}
        parent = adding.add(session, root)
        child = {"model": "child", "parent_id": parent, "root_id": parent, "depth": 1}
        statuses = ["Complete"] * (siblings // 2) + ["Pending"] * (siblings // 2)
        ids = adding.add_all(session, (child | {"status": s} for s in statuses))
        session.script("ANALYZE TABLE queue" if store.engine.name == "mysql" else "ANALYZE queue")
    return parent, ids[siblings // 2]


def work_of(store, action, *arguments):
    """Rows read on a server; steps of the virtual machine on SQLite."""
    with store.transaction() as session:
        if store.engine.dialect.name == "postgresql":
            (before,) = session.script(ROWS_READ).fetchone()
            action(store, session, *arguments)
            return session.script(ROWS_READ).fetchone()[0] - before
        if store.engine.dialect.name == "mysql":
            before = rows_read(session)
            action(store, session, *arguments)
            return rows_read(session) - before
        steps, connection = [], session.script("SELECT 1").connection
        connection.set_progress_handler(lambda: steps.append(1), 1)
        action(store, session, *arguments)
        connection.set_progress_handler(None, 1)
        return len(steps)


def finish_child(store, session, parent, child):
    transaction = Transaction(session, store.backend, Rules(), session.now())
    (task,) = lifecycle.load(transaction, [child])
    lifecycle.end_starts(transaction, [lifecycle.Ending(task, Outcome(OutcomeKind.RETURNED))])


def read_a_page_of_children(store, session, parent, child):
    assert task_requests.children(session, parent, None, after=child)[0]["id"] == child + 1


@pytest.mark.parametrize("action", [finish_child, read_a_page_of_children])
def test_it_costs_the_same_among_ten_times_the_siblings(store, action):
    among_few = work_of(store, action, *middle_child(store, 500))
    among_many = work_of(store, action, *middle_child(store, 5000))

    assert 0 < among_many <= among_few * 1.2


def deepest_of_chain(store, depth, width):
    """A task under `depth` ancestors that break on a failure, with `width` siblings."""
    with store.transaction() as session:
        waiting = {"status": "Processing", "executed": True, "step": WAITING}
        parent = {"model": "parent", "break_on_child_fail": True, **waiting}
        root = last = adding.add(session, parent)
        for level in range(1, depth):
            last = adding.add(
                session, parent | {"parent_id": last, "root_id": root, "depth": level}
            )
        child = {"model": "child", "parent_id": last, "root_id": root, "depth": depth}
        return adding.add_all(session, [child] * width)[0]


def fail(store, session, task_id):
    transaction = Transaction(session, store.backend, Rules(), session.now())
    outcome = Outcome(OutcomeKind.FAILED_PERMANENTLY, error_type="Fail", error="no")
    lifecycle.finalize(transaction, lifecycle.load(transaction, [task_id]), "Error", outcome)
    assert not session.script("SELECT id FROM queue WHERE finished IS NULL").fetchall()
    session.script("DELETE FROM queue")


def test_a_failure_reads_a_wide_tree_once_however_many_ancestors_it_fails(store):
    shallow = work_of(store, fail, deepest_of_chain(store, 2, 2000))
    deep = work_of(store, fail, deepest_of_chain(store, 40, 2000))

    assert 0 < deep <= shallow * 2
