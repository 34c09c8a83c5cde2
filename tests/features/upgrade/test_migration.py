"""The upgrade itself: its result, its script, and what happens beside it or cuts it short."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy

from queued import Processor, Queue
from queued.errors import Conflict, SchemaError
from queued.store import schema
from queued.store.database import Database
from queued.store.migrations import format_0003
from queued.store.migrations.steps import Step
from queued.web import create_app
from tests.features.upgrade.conftest import Release
from tests.features.upgrade.contents import definitions
from tests.support.assertions import assert_clear_message
from tests.support.old_tables import create_flat_table
from tests.support.programs import require_program
from tests.support.project import Project
from tests.support.waiting import wait_until

pytestmark = pytest.mark.also_on_mysql

PLAIN_INSERT = sqlalchemy.text("INSERT INTO queue (model) VALUES ('echo')")


@pytest.fixture
def fresh(project, database, request, tmp_path):
    """Gives the definitions of tables that this code creates in another, empty database."""

    def create():
        url = None
        if database != "sqlite":
            server = request.getfixturevalue("database_server")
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
    """Extends the migration with a last step that needs a lock on `queue`."""
    own_steps = format_0003.steps

    def steps(target):
        column = Step("0003", "test column", ["ALTER TABLE queue ADD COLUMN extra TEXT"])
        return [*own_steps(target), column]

    monkeypatch.setattr(format_0003, "steps", steps)


def upgrade(store):
    return schema.ensure_tables(store)


def run_script(project, script):
    if project.database_url.startswith("postgresql"):
        # As an administrator would: psql sends each statement by itself.
        command = [require_program("psql"), "-X", "-v", "ON_ERROR_STOP=1", project.database_url]
        subprocess.run(command, input=script, text=True, check=True, capture_output=True)
    else:
        project.run_script(script)


def test_upgraded_tables_equal_fresh_ones(project, release, fresh):
    assert project.report("db", "upgrade") == {"from": release.format, "to": "0003"}

    assert definitions(project) == fresh()
    assert project.sql("SELECT * FROM queue_version") == [("0003",)]
    assert project.report("db", "upgrade") == {"from": "0003", "to": "0003"}


def test_the_script_creates_the_same_tables(project, database, fresh):
    project.configure(schema="jobs" if database == "postgresql" else None)

    printed = project.report("db", "upgrade", "--sql")
    run_script(project, printed["sql"])

    assert printed["from"] is None
    assert definitions(project) == fresh()


def test_the_script_upgrades_to_the_same_tables(project, database, fresh, release_number):
    project.configure(schema="jobs" if database == "postgresql" else None)
    release = Release(project, release_number)
    release.run("add", "echo", "--no-check", "--unique", "once")

    printed = project.report("db", "upgrade", "--sql")
    run_script(project, printed["sql"])

    assert printed["from"] == release.format
    assert definitions(project) == fresh()
    assert project.report("db", "upgrade", "--sql")["sql"] == ""
    assert project.queue.add("echo", unique_key="once") == 1


@pytest.mark.sqlite_only
def test_a_callers_transaction_upgrades_the_tables_or_leaves_them(project, release, queue, fresh):
    with project.engine.connect() as connection:
        queue.add("echo", connection=connection)
        connection.rollback()
    assert release.report("list") == []

    with project.engine.begin() as connection:
        queue.add("echo", connection=connection)

    assert definitions(project) == fresh()


@pytest.mark.sqlite_only
def test_tables_created_in_a_callers_transaction_equal_fresh_ones(project, queue, fresh):
    with project.engine.begin() as connection:
        queue.add("echo", connection=connection)

    assert definitions(project) == fresh()


class Interruption(BaseException):
    pass


def test_an_upgrade_that_is_cut_off_after_any_statement_can_be_run_again(
    project, release, store, fresh, monkeypatch
):
    release.run("add", "echo", "--no-check", "--unique", "once")
    run, sent, cut_after = schema._run, [], set()

    def run_and_disconnect(session, statements):
        """Break off once after each statement, which its two predecessors tell from its like."""
        for sql in statements:
            run(session, [sql])
            sent.append(sql)
            if tuple(sent[-3:]) not in cut_after:
                cut_after.add(tuple(sent[-3:]))
                raise Interruption

    with monkeypatch.context() as patch:
        patch.setattr(schema, "_run", run_and_disconnect)
        while project.sql("SELECT * FROM queue_version") != [("0003",)]:
            sent.clear()
            with contextlib.suppress(Interruption):
                upgrade(store)
            project.sql(PLAIN_INSERT.text)

    assert len(cut_after) > 5
    assert definitions(project) == fresh()
    assert project.queue.add("echo", unique_key="once") == 1
    assert project.queue.count() > len(cut_after)


def test_racing_upgrades_all_succeed(project, release, store, fresh, steps_that_alter_queue):
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(upgrade, [store] * 4))

    assert release.format in found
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
            connection.execute(PLAIN_INSERT)
            upgrading = threads.submit(upgrade, store)
            wait_until(lambda: project.sql(waiting), "the upgrade to wait for its lock")

            assert threads.submit(project.sql, PLAIN_INSERT.text).result(timeout=30) == []
            assert not upgrading.done()
        assert upgrading.result() == release.format

    assert queue.count() == 2
    assert definitions(project) == fresh()
    assert project.sql(file_of_queue) == before, "the table was rewritten"


@pytest.mark.sqlite_only
def test_an_upgrade_waits_for_a_producers_write_lock(project, release, queue, store, fresh):
    with ThreadPoolExecutor() as threads:
        with project.engine.begin() as connection:
            connection.execute(PLAIN_INSERT)
            upgrading = threads.submit(upgrade, store)
            wait_until(store.engine.pool.checkedout, "the upgrade to connect")
            connection.execute(PLAIN_INSERT)
        assert upgrading.result() == release.format

    assert queue.count() == 2
    assert definitions(project) == fresh()


@pytest.mark.postgresql_only
def test_an_upgrade_that_gives_up_goes_on_later(
    project, release, queue, store, fresh, steps_that_alter_queue, monkeypatch
):
    monkeypatch.setattr(schema, "_RETRY_FOR", 0)
    with project.engine.begin() as connection:
        connection.execute(PLAIN_INSERT)
        with pytest.raises(Conflict, match="run `queue db upgrade` again"):
            upgrade(store)
    left = project.report("db", "upgrade", "--sql")
    assert left["from"] == "0002"
    assert "ADD COLUMN extra" in left["sql"] and "must_stop" not in left["sql"]

    upgrade(store)

    assert definitions(project) == fresh()


def test_the_release_refuses_upgraded_tables(project, release):
    project.invoke("db", "upgrade")

    for command in ["status"], ["db", "upgrade"], ["processor"]:
        process = project.spawn(*command, program=release.installation.queue)
        assert process.wait() == 78
        assert "0003" in process.stderr


def test_a_later_releases_tables_are_refused(project):
    project.invoke("db", "upgrade")
    project.sql("UPDATE queue_version SET version_num = '0004'")

    for command in ["status"], ["db", "upgrade"], ["db", "upgrade", "--sql"]:
        assert_clear_message(project.invoke(*command, exit_code=78), "upgrade queued")


@pytest.mark.any_database
@pytest.mark.parametrize(
    "command",
    [["status"], ["add", "echo"], ["processor", "--stop-when-empty"], ["db", "import", "tasks"]],
    ids=lambda command: command[0],
)
def test_a_command_upgrades_only_if_auto_migrate_allows(project, last_release, command):
    create_flat_table(project, [{"model": "echo"}])
    project.configure(auto_migrate=False)
    before = definitions(project)
    assert_clear_message(project.run(*command, exit_code=78), "0002", "queue db upgrade")
    assert definitions(project) == before

    project.configure(auto_migrate=None)
    project.run(*command)

    assert project.report("db", "upgrade")["from"] == "0003"


def test_a_client_upgrades_only_if_auto_migrate_allows(project, release):
    with Queue(project.database_url, auto_migrate=False) as careful:
        with pytest.raises(SchemaError, match=f"{release.format}; run `queue db upgrade`"):
            careful.add("echo")
        with project.engine.begin() as mine, pytest.raises(SchemaError, match="db upgrade"):
            careful.add("echo", connection=mine)
        with pytest.raises(SchemaError, match="db upgrade"):
            Processor(careful).get_task()
        assert create_app(careful).test_client().get("/healthz").status_code == 503

        with project.engine.begin() as mine:
            assert project.queue.add("echo", connection=mine) == 1

        assert careful.add("echo") == 2


def test_doctor_reports_older_tables_and_leaves_them(project, release):
    def findings(exit_code):
        found = json.loads(project.invoke("doctor", "--json", exit_code=exit_code).stdout)
        return [(each["level"], each["message"]) for each in found if each["check"] == "schema"]

    for auto_migrate, exit_code, level in (True, 0, "warning"), (False, 1, "problem"):
        project.configure(auto_migrate=auto_migrate)
        [(found, message)] = findings(exit_code)
        assert (found, "queue db upgrade" in message) == (level, True)

    assert project.report("db", "upgrade")["from"] == release.format
    assert findings(0) == [("ok", "version 0003")]


@pytest.mark.postgresql_only
def test_roles_keep_their_grants_and_only_the_owner_upgrades(project, release, postgres):
    name = sqlalchemy.make_url(project.database_url).database
    producer, processor = f"producer_{name}", f"processor_{name}"
    for role in producer, processor:
        postgres.sql(f'CREATE ROLE "{role}" LOGIN')
    project.sql(f'GRANT SELECT, INSERT ON queue TO "{producer}"')
    project.sql(f'GRANT SELECT ON queue_version, queue_keys TO "{producer}"')
    grant_all = (
        f'GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO "{processor}"'
    )
    project.sql(grant_all)
    for role in producer, processor:
        with Queue(postgres.url(name, role)) as client, pytest.raises(SchemaError, match="owner"):
            client.add("echo")

    project.invoke("db", "upgrade")
    if release.format == "0001":
        project.sql(grant_all)

    with Queue(postgres.url(name, producer)) as client:
        first, twin = (client.add("echo", unique_key="once") for _ in range(2))
        project.drain(env={"QUEUED_DATABASE_URL": postgres.url(name, processor)})
        assert (twin, client.get(first).status) == (first, "Complete")
