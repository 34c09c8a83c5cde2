"""Nothing that a transactional task does to its connection reaches another, or queued itself."""

from importlib import import_module

import pytest
import sqlalchemy

from queued import Queue, testing
from tests.support.sessions import add_tasks, assert_isolated, session_of

pytestmark = pytest.mark.also_on_mysql

SERVICES = """
    from queued import current_task, service

    @service("sql", transactional=True)
    def run(payload):
        results = map(current_task().connection.exec_driver_sql, payload["sql"])
        values = [result.scalar() for result in results if result.returns_rows]
        if payload.get("fail"):
            raise ValueError
        return [*values, "é😀\\\\"]

    @service("options", transactional=True)
    def options(payload):
        connection = current_task().connection
        driver = connection.connection.driver_connection
        seen = [*connection.get_execution_options(), "tenant" in connection.info]
        seen.append(str(getattr(driver, "row_factory", None)))
        connection.execution_options(schema_translate_map={None: "acme"})
        connection.engine.update_execution_options(tenant="acme")
        connection.info["tenant"] = "acme"
        if hasattr(driver, "row_factory"):
            driver.row_factory = lambda *_: None
        with connection.engine.connect() as other:
            other.exec_driver_sql("CREATE TEMPORARY TABLE queue (id bigint)")
        return seen
"""


@pytest.fixture
def session(project):
    project.add_services(SERVICES)
    project.configure(processor={"workers": 1})
    return session_of(project)


@pytest.mark.parametrize("in_process", [False, True])
def test_a_task_starts_with_a_session_as_new(project, session, in_process):
    looks = add_tasks(project.queue, session, "sql")

    testing.drain(project.queue, raise_errors=False) if in_process else project.drain()

    assert_isolated(project.queue, looks)
    assert project.sql("SELECT count(*) FROM ledger") == [(3,)]


def test_options_and_further_connections_end_with_the_task(project, session):
    ids = [project.queue.add("options", max_executions=1) for _ in range(3)]

    project.drain()

    first, *later = map(project.queue.wait, ids)
    assert later == [first, first]


def test_a_task_that_only_reads_and_writes_costs_no_new_connection(project, session, database):
    statements = [session.identity, "INSERT INTO ledger VALUES (length('a@b; SET'))"]
    if database == "postgresql":
        statements += session.changes
    ids = [project.queue.add("sql", {"sql": statements}) for _ in range(3)]

    project.drain()

    _, second, third = (project.queue.wait(each)[0] for each in ids)
    assert second == third != 0


@pytest.mark.postgresql_only
def test_tenants_may_have_tables_of_one_name_and_other_types(project, session):
    project.sql("ALTER TABLE acme.ledger ALTER task_id TYPE text")
    for path in "acme", "public":
        statements = [f"SET search_path TO {path}", *["SELECT * FROM ledger"] * 3]
        project.queue.add("sql", {"sql": statements}, max_executions=1)

    project.drain()

    assert project.queue.count(status="Complete") == 2


@pytest.mark.postgresql_only
def test_what_an_applications_engine_sets_up_stays(project, session, monkeypatch):
    engine = sqlalchemy.create_engine(project.engine.url)

    @sqlalchemy.event.listens_for(engine, "connect")
    def set_up(connection, _):
        connection.execute("SET app.tenant = 'shop'")
        connection.commit()

    monkeypatch.syspath_prepend(project.path)
    import_module("services")
    with Queue(engine) as queue:
        looks = add_tasks(queue, session, "sql")
        testing.drain(queue, raise_errors=False)

        assert_isolated(queue, looks)
        assert queue.wait(looks[-1])[0] == "shop"
