"""The upgrade itself: its result, its script, and what happens beside it or cuts it short."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy

from queued import Processor, Queue
from queued.model.errors import Conflict, SchemaError
from queued.store import schema
from queued.store.database import Database
from queued.store.migrations import additions
from queued.store.migrations.steps import Step
from tests.support.assertions import assert_clear_message
from tests.support.old_tables import create_flat_table
from tests.support.programs import require_program
from tests.support.project import Project
from tests.support.released import released
from tests.support.waiting import wait_until
from tests.upgrade.contents import definitions, table_names

pytestmark = pytest.mark.without_mariadb  # The release does not run on it.

# Dies without a word once the upgrade has sent a statement that starts with the given words.
INTERRUPTED_UPGRADE = """
    import os, signal, sys

    from queued.store import schema
    from queued.store.database import Database
    from queued.store.session import Session

    send = Session.script

    def send_and_die(session, sql):
        result = send(session, sql)
        if sql.startswith(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    Session.script = send_and_die
    schema.ensure_tables(Database(sys.argv[1]), create=True, upgrade=True)
"""


@pytest.fixture
def fresh(project, database, request, tmp_path):
    """Gives the definitions of tables that this code creates in another, empty database."""

    def create():
        url = None
        if database == "postgresql":
            server = request.getfixturevalue("postgres")
            url = server.create_database()
            request.addfinalizer(lambda: server.drop_database(url))
        with Project(tmp_path / "fresh", url) as other:
            other.configure(schema=project.settings.get("schema"))
            other.queue.count()
            return definitions(other)

    return create


@pytest.fixture
def store(project):
    database = Database(project.database_url)
    yield database
    database.close()


@pytest.fixture
def steps_that_alter_queue(monkeypatch):
    """Extends the migration with a step that needs a lock on `queue`."""
    own_steps = additions.steps

    def steps(target):
        column = Step("0002", "test column", ["ALTER TABLE queue ADD COLUMN extra TEXT"])
        return [*own_steps(target), column]

    monkeypatch.setattr(additions, "steps", steps)


def upgrade(store):
    return schema.ensure_tables(store, create=True, upgrade=True)


def run_script(project, script):
    if project.database_url.startswith("postgresql"):
        # As an administrator would: psql sends each statement by itself.
        command = [require_program("psql"), "-X", "-v", "ON_ERROR_STOP=1", project.database_url]
        subprocess.run(command, input=script, text=True, check=True, capture_output=True)
        return
    with project.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        driver = connection.connection.driver_connection
        getattr(driver, "executescript", driver.execute)(script)


def test_upgraded_tables_equal_fresh_ones(project, release, fresh):
    assert project.report("db", "upgrade") == {"from": "0001", "to": "0002"}

    assert definitions(project) == fresh()
    assert project.sql("SELECT * FROM queue_version") == [("0001",)]
    assert project.report("db", "upgrade") == {"from": "0002", "to": "0002"}


@pytest.mark.parametrize("start", [None, "0001"])
def test_the_script_gives_the_same_tables(project, database, fresh, start):
    project.configure(schema="jobs" if database == "postgresql" else None)
    if start:
        assert project.spawn("db", "upgrade", program=released().queue).wait() == 0

    printed = project.report("db", "upgrade", "--sql")
    run_script(project, printed["sql"])

    assert printed["from"] == start
    assert definitions(project) == fresh()
    assert project.report("db", "upgrade", "--sql")["sql"] == ""


@pytest.mark.sqlite_only
def test_tables_created_in_a_callers_transaction_equal_fresh_ones(project, queue, fresh):
    with project.engine.begin() as connection:
        queue.add("echo", connection=connection)

    assert definitions(project) == fresh()


def test_a_killed_upgrade_can_be_run_again(project, release, fresh):
    project.write("interrupted.py", INTERRUPTED_UPGRADE)

    for last_statement in "CREATE TABLE", "INSERT INTO queue_migrations", "COMMIT":
        arguments = "interrupted.py", project.database_url, last_statement
        assert project.spawn(*arguments, program=sys.executable).wait() == -9
        project.queue.add("echo")
    project.invoke("db", "upgrade")

    assert definitions(project) == fresh()
    assert release.run("add", "echo", "--no-check") == "4\n"


def test_racing_upgrades_all_succeed(project, release, store, fresh, steps_that_alter_queue):
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(upgrade, [store] * 4))

    assert "0001" in found
    assert definitions(project) == fresh()


@pytest.mark.postgresql_only
def test_producers_pass_an_upgrade_that_waits_for_an_open_transaction(
    project, release, queue, store, fresh, steps_that_alter_queue
):
    file_of_queue = "SELECT pg_relation_filenode('queue')"
    before = project.sql(file_of_queue)
    waiting = "SELECT 1 FROM pg_locks WHERE relation = 'queue'::regclass AND NOT granted"

    with ThreadPoolExecutor() as threads:
        with project.engine.begin() as connection:
            queue.add("echo", connection=connection)
            upgrading = threads.submit(upgrade, store)
            wait_until(lambda: project.sql(waiting), "the upgrade to wait for its lock")

            assert threads.submit(queue.add, "echo").result(timeout=30) == 2
            assert not upgrading.done()
        assert upgrading.result() == "0001"

    assert queue.count() == 2
    assert definitions(project) == fresh()
    assert project.sql(file_of_queue) == before, "the table was rewritten"


@pytest.mark.sqlite_only
def test_an_upgrade_waits_for_a_producers_write_lock(project, release, queue, store, fresh):
    with ThreadPoolExecutor() as threads:
        with project.engine.begin() as connection:
            queue.add("echo", connection=connection)
            upgrading = threads.submit(upgrade, store)
            wait_until(store.engine.pool.checkedout, "the upgrade to connect")
            queue.add("echo", connection=connection)
        assert upgrading.result() == "0001"

    assert queue.count() == 2
    assert definitions(project) == fresh()


@pytest.mark.postgresql_only
def test_an_upgrade_that_gives_up_goes_on_later(
    project, release, queue, store, fresh, steps_that_alter_queue, monkeypatch
):
    monkeypatch.setattr(schema, "_RETRY_FOR", 0)
    with project.engine.begin() as connection:
        queue.add("echo", connection=connection)
        with pytest.raises(Conflict, match="run `queue db upgrade` again"):
            upgrade(store)
    left = project.report("db", "upgrade", "--sql")
    assert left["from"] == "0001"
    assert "ADD COLUMN extra" in left["sql"] and "CREATE TABLE" not in left["sql"]

    upgrade(store)

    assert definitions(project) == fresh()


def test_a_new_feature_is_refused_until_someone_upgrades(project, release, store):
    with store.session() as session:
        assert not schema.is_upgraded(store, session)
        with pytest.raises(SchemaError, match=r"debounce needs .* run `queue db upgrade`"):
            schema.require_upgraded(store, session, "debounce")

        project.invoke("db", "upgrade")

        schema.require_upgraded(store, session, "debounce")
        assert schema.is_upgraded(store, session)


@pytest.mark.any_database
def test_allowances_ask_a_processor_in_an_application_for_the_upgrade(project, release):
    project.configure(imports=[], limits={"api": {"running": 2}})

    with pytest.raises(SchemaError, match=r"`running` or `per` .* run `queue db upgrade`"):
        Processor(project.queue).get_task()


def test_a_later_releases_tables_are_refused_only_if_it_says_so(project):
    project.invoke("db", "upgrade")
    project.sql("INSERT INTO queue_migrations VALUES ('0003', 'something new')")
    assert project.report("db", "upgrade") == {"from": "0002", "to": "0002"}

    project.sql("UPDATE queue_version SET version_num = '0002'")

    for command in ["status"], ["db", "upgrade"]:
        assert_clear_message(project.invoke(*command, exit_code=78), "upgrade queued")


@pytest.mark.any_database
def test_an_import_asks_for_the_upgrade(project, release):
    create_flat_table(project, [{}])

    assert_clear_message(project.invoke("db", "import", "tasks", exit_code=78), "queue db upgrade")


def test_a_daemon_upgrades_only_if_auto_migrate_allows(project, release, queue):
    task_id = queue.add("echo")
    project.configure(auto_migrate=False)
    assert_clear_message(project.run("processor", exit_code=78), "queue db upgrade")
    assert "queue_migrations" not in table_names(project)

    project.configure(auto_migrate=None)
    project.drain()

    assert queue.get(task_id).status == "Complete"
    assert project.report("db", "upgrade")["from"] == "0002"


def test_doctor_says_what_older_tables_lack(project, release):
    def levels(exit_code):
        found = json.loads(project.invoke("doctor", "--json", exit_code=exit_code).stdout)
        assert "tasks" in [each["check"] for each in found]
        remarks = [each for each in found if each["check"] == "schema"]
        assert all("queue db upgrade" in each["message"] for each in remarks[1:])
        return [each["level"] for each in remarks]

    assert levels(0) == ["ok", "warning"]
    project.configure(auto_migrate=False)
    assert levels(1) == ["ok", "problem"]
    project.invoke("db", "upgrade")
    assert levels(0) == ["ok"]


@pytest.mark.postgresql_only
def test_a_producer_needs_no_new_grant(project, release, postgres):
    name = sqlalchemy.make_url(project.database_url).database
    role = f"producer_{name}"
    postgres.sql(f'CREATE ROLE "{role}" LOGIN')
    project.sql(f'GRANT SELECT, INSERT ON queue TO "{role}"')
    project.sql(f'GRANT SELECT ON queue_version, queue_keys TO "{role}"')

    project.invoke("db", "upgrade")

    with Queue(postgres.url(name, role)) as producer:
        first, twin = (producer.add("echo", unique_key="once") for _ in range(2))
        assert producer.get(twin).id == first
    store = Database(postgres.url(name, role))
    with store.session() as session:
        assert schema.is_upgraded(store, session)
    store.close()
