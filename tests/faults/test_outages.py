"""The database server goes away and comes back, within the lease."""

import pytest

from tests.conftest import start_or_skip
from tests.faults.hosts import assert_quiet, start
from tests.support.mysql import MariaDB, MySQL
from tests.support.postgres import Postgres
from tests.support.waiting import wait_until

pytestmark = pytest.mark.servers_only

_WRITABLE = "SET GLOBAL read_only = OFF"
# What PostgreSQL answers when a table's file cannot grow. If its log cannot, it crashes.
_FILL_DISK = """
    CREATE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device';
    END $$;
    CREATE TRIGGER no_space BEFORE UPDATE ON queue FOR EACH ROW EXECUTE FUNCTION no_space()
"""


@pytest.fixture(scope="module")
def postgres(postgres):
    """In place of the shared server, which no test may stop."""
    with Postgres(**postgres.settings) as server:
        yield server


@pytest.fixture(scope="module")
def mariadb():
    with start_or_skip(MariaDB) as server:
        yield server


@pytest.fixture(scope="module")
def mysql8():
    with start_or_skip(MySQL) as server:
        yield server


@pytest.fixture
def outage(project, database_server):
    """Runs a task across a fault, and checks that nothing but time was lost."""

    def ride_out(harm, repair, cause=""):
        # Only a wake-up can announce the last task.
        project.configure(processor={"poll_interval": "1h"})
        queue = project.queue
        running, behind = queue.add("gated"), queue.add("echo")
        processor = start(project, "steady")
        project.wait_for_start(running)

        harm()
        project.open_gate("trial-1")
        wait_until(lambda: project.journal("end", id=running))
        if repair:
            processor.wait_for_log("database unavailable")
            wait_until(lambda: cause in str(processor.logs("database unavailable")), cause)
            assert project.starts() == [running]
            repair()
            processor.wait_for_log("database is back")

        processor.wait_for_log("task complete", id=behind)
        assert project.wait_for(running, "Complete").result == 1
        last = project.wait_for(queue.add("echo"), "Complete").id
        assert project.starts() == [running, behind, last]
        assert_quiet(processor)

    yield ride_out
    database_server.start()
    is_postgres = isinstance(database_server, Postgres)
    promote = "SELECT pg_promote() WHERE pg_is_in_recovery()" if is_postgres else _WRITABLE
    database_server.sql(promote)


def test_a_restart(outage, database_server):
    outage(database_server.stop, database_server.start)


def test_a_crash(outage, database_server):
    outage(database_server.crash, database_server.start)


def test_killed_connections(outage, database_server):
    outage(database_server.kill_connections, None)


@pytest.mark.mariadb_only
def test_a_server_that_is_read_only_for_a_while(outage, database_server):
    outage(
        lambda: database_server.sql("SET GLOBAL read_only = ON"),
        lambda: database_server.sql(_WRITABLE),
        cause="standby",
    )


@pytest.mark.postgresql_only
def test_a_read_only_standby_that_is_promoted(outage, postgres):
    def demote():
        postgres.stop()
        (postgres.data / "standby.signal").touch()
        postgres.start()

    outage(demote, lambda: postgres.sql("SELECT pg_promote()"), cause="standby")


@pytest.mark.postgresql_only
def test_a_full_disk(outage, project):
    outage(
        lambda: project.sql(_FILL_DISK),
        lambda: project.sql("DROP TRIGGER no_space ON queue"),
        cause="free some disk space",
    )
