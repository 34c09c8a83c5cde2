"""PgBouncer, which in transaction mode keeps no session and passes on no notification."""

import contextlib
from types import SimpleNamespace

import psycopg
import pytest
import sqlalchemy

from queued import Queue
from tests.faults import test_connection_state
from tests.faults.hosts import assert_quiet, start
from tests.support.ports import free_port
from tests.support.postgres import unprivileged
from tests.support.programs import require_program
from tests.support.sessions import add_tasks, assert_isolated, session_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgresql_only

# Fewer server connections than clients, taken in turn, so that no client keeps its own.
SETTINGS = """
    [databases]
    * = host=127.0.0.1 port={server} user=postgres
    [pgbouncer]
    listen_addr = 127.0.0.1
    listen_port = {port}
    unix_socket_dir =
    auth_type = any
    pool_mode = {mode}
    default_pool_size = {size}
    server_round_robin = 1
"""
SERVICES = """
    from queued import service

    @service("book", transactional=True)
    class Book:
        def run(self, task):
            task.connection.exec_driver_sql("INSERT INTO ledger VALUES (%s)", (task.id,))
            task.add_child("echo")
"""


@pytest.fixture
def pooler(project, postgres, request):
    mode, size = getattr(request, "param", ("transaction", 3))
    program, port = require_program("pgbouncer"), free_port()
    # Beside the server, where the account that runs both can read.
    settings = postgres.folder / "pgbouncer.ini"
    text = SETTINGS.format(server=postgres.port, port=port, mode=mode, size=size)
    settings.write_text(text.replace("    ", ""))
    process = project.spawn(settings, program=program, cwd=postgres.folder, **unprivileged())
    url = sqlalchemy.make_url(project.database_url).set(port=port).render_as_string()

    def accepts_connections():
        assert process.running, process.stderr
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(url):
            return True

    wait_until(accepts_connections, "PgBouncer to start")
    with contextlib.closing(Queue(url)) as queue:
        yield SimpleNamespace(url=url, queue=queue)


def test_everything_works_through_the_pooler_alone(project, pooler):
    project.add_services(SERVICES)
    project.sql("CREATE TABLE ledger (task_id bigint)")
    processors = [start(project, name, through=pooler) for name in ("a", "b")]

    ids = [pooler.queue.add("book", run_category=f"c{n % 2}") for n in range(20)]
    ids += pooler.queue.add_many({"model": "echo", "run_category": "c0"} for _ in range(100))
    for task_id in ids:
        pooler.queue.wait(task_id, timeout=60)

    assert sorted(project.sql("SELECT task_id FROM ledger")) == [(i,) for i in ids[:20]]
    assert project.starts(category="c0")[-100:] == ids[20:]
    assert project.sql("SELECT DISTINCT status, number_of_trials FROM queue") == [("Complete", 1)]
    for processor in processors:
        assert_quiet(processor)
        assert not processor.logs("database unavailable")
        processor.wait_for_log("no wake-ups, so polling only")
        assert processor.stderr.count("listen_url") == 1
    assert any(processor.logs("task executed") for processor in processors)


def test_a_task_leaves_nothing_on_the_poolers_connections(project, pooler):
    project.add_services(test_connection_state.SERVICES)
    session = session_of(project)
    processor = start(project, "a", through=pooler)

    assert_isolated(pooler.queue, add_tasks(pooler.queue, session, "sql"))

    processor.stop()
    # Open transactions take a server connection each.
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(pooler.url)) for _ in range(3)]
        seen = [[each.execute(sql).fetchone() for sql in session.queries] for each in clients]
    assert seen == [[project.sql(sql)[0] for sql in session.queries]] * 3


@pytest.mark.parametrize("pooler", [("session", 20)], indirect=True)
def test_wake_ups_arrive_in_session_mode(project, pooler):
    project.configure(processor={"poll_interval": "1h"})
    processor = start(project, "a", through=pooler)

    for _ in range(5):
        processor.wait_for_log("task complete", id=pooler.queue.add("echo"))

    assert not processor.logs(level="warning")


def test_listen_url_brings_the_wake_ups_back(project, pooler):
    project.configure(listen_url=project.database_url, processor={"poll_interval": "1h"})
    processor = start(project, "a", through=pooler)

    for _ in range(5):
        processor.wait_for_log("task complete", id=pooler.queue.add("echo"))

    assert not processor.logs(level="warning")
