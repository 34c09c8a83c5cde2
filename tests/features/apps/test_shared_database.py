"""docs/shared-database.md, as written."""

import uuid
from types import SimpleNamespace

import psycopg
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from queued import DatabaseError, Queue, QueuedError
from tests.support.manual import blocks, run_console, save_files

pytestmark = pytest.mark.every_database


PAGE = "shared-database.md"


def test_without_auto_migrate_only_the_printed_script_creates_the_tables(project, database):
    project.configure(auto_migrate=False, schema="queued" if database == "postgresql" else None)
    with pytest.raises(QueuedError, match="queue db upgrade"):
        project.queue.add("echo")
    refused = project.run("processor", "--stop-when-empty", exit_code=None)
    assert refused.returncode and "queue db upgrade" in refused.stderr

    run_console(project, blocks(PAGE, "Migrations")[0])
    assert sa.inspect(project.engine).get_table_names(project.settings.get("schema")) == []
    project.run_script((project.path / "upgrade.sql").read_text())

    first, duplicate = (project.queue.add("echo", unique_key="once") for _ in range(2))
    assert first == duplicate
    assert "CREATE" not in project.invoke("db", "upgrade", "--sql").stdout


def test_autogenerate_drops_only_the_applications_own_tables(project, queue):
    queue.add("echo")
    project.sql("CREATE TABLE queue_lengths (id INTEGER)")

    def dropped(connection, target_metadata, **options):
        changes = compare_metadata(
            MigrationContext.configure(connection, opts=options), target_metadata
        )
        found[:] = [change[1].name for change in changes]

    found = []
    with project.engine.connect() as connection:
        names = {"connection": connection, "target_metadata": sa.MetaData()}
        exec(
            blocks(PAGE, "Alembic")[0].text, names | {"context": SimpleNamespace(configure=dropped)}
        )

    assert found == ["queue_lengths"]


@pytest.mark.postgresql_only
class TestGrants:
    @pytest.fixture
    def role(self, project, postgres):
        """Makes a role with the documented grants, and gives its URL."""
        save_files(project, PAGE)
        project.env["DATABASE_URL"] = project.database_url
        project.sql("CREATE TABLE queue (theirs TEXT)")
        project.invoke("db", "upgrade")

        def make(kind, edit=str):
            name = f"{kind}_{uuid.uuid4().hex}"
            [grants] = [b.text for b in blocks(PAGE, "Grants") if f"TO {kind};" in b.text]
            postgres.sql(f"CREATE ROLE {name} LOGIN")
            project.run_script(edit(grants).replace(f"TO {kind}", f"TO {name}"))
            return postgres.url(sa.make_url(project.database_url).database, name)

        return make

    def test_a_producer_and_a_processor_need_nothing_more(self, project, role):
        url = role("producer")
        with Queue(url, schema="queued", auto_migrate=False) as producer:
            ids = [producer.add("echo", {"n": 0}, unique_key="once") for _ in range(2)]
            ids += producer.add_many([{"model": "echo", "payload": {"n": 1}}])
            with psycopg.connect(url) as connection:
                ids.append(producer.add("echo", {"n": 2}, connection=connection))
                connection.execute("INSERT INTO queued.queue (model) VALUES ('fail')")
            with pytest.raises(DatabaseError, match="permission denied"):
                producer.cancel(ids[0])
            project.write("queued.toml", project.config_file.read_text() + 'imports = ["probes"]')

            project.drain(env={"DATABASE_URL": role("processor")})

            assert [producer.wait(task_id, timeout=0)["n"] for task_id in ids] == [0, 0, 1, 2]
            assert producer.count(status="Error") == 1
        assert project.sql("SELECT * FROM public.queue") == []

    def test_a_producer_can_be_kept_from_reading_tasks(self, role):
        def narrow(grants):
            outbox = "GRANT INSERT ON queued.queue_outbox TO producer;"
            return grants.replace("SELECT, INSERT", "SELECT (id), INSERT") + outbox

        with Queue(role("producer", narrow), schema="queued") as producer:
            first, duplicate = (producer.add("echo", unique_key="once") for _ in range(2))
            assert [first] == [duplicate] != producer.add_many([{"model": "echo"}])
            assert producer.publish("order.placed", {})
            with pytest.raises(DatabaseError, match="permission denied"):
                producer.get(first)
