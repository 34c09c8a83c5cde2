"""For each database, SQL with which a task changes its session, and queries that would show it."""

from typing import NamedTuple

from tests.support.mysql import is_mysql


class Session(NamedTuple):
    set_up: list[str]
    changes: list[str]
    # These leave the writes of a task possible, but not queued's own.
    last_changes: list[str]
    queries: list[str]
    identity: str


POSTGRES = Session(
    ["CREATE SCHEMA acme", "CREATE TABLE acme.ledger (task_id bigint)", "CREATE SEQUENCE numbers"],
    [
        "SET app.tenant = 'acme'",
        "SET TIME ZONE 'Asia/Tokyo'",
        "SELECT pg_advisory_lock(7)",
        "LISTEN orders",
        "PREPARE price AS SELECT 1",
        "DECLARE report CURSOR WITH HOLD FOR SELECT 1",
        "CREATE TEMPORARY TABLE queue (id bigint)",
    ],
    ["SET search_path TO acme", "SET ROLE pg_monitor"],
    [
        "SELECT coalesce(current_setting('app.tenant', true), '')",
        "SELECT current_setting('TimeZone') || current_setting('search_path') || current_user",
        "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 7",
        # Behind a pooler, the processor's probe for notifications may leave its own channel.
        "SELECT count(*) FROM pg_listening_channels() AS name WHERE name = 'orders'",
        "SELECT count(*) FROM pg_prepared_statements WHERE from_sql",
        "SELECT count(*) FROM pg_cursors WHERE name = 'report'",
        "SELECT count(*) FROM pg_class WHERE relpersistence = 't'",
    ],
    "SELECT pg_backend_pid()",
)
MYSQL = Session(
    [],
    [
        "SELECT @tenant := 'acme'",
        "SET time_zone = '+09:00', sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES', timestamp = 1",
        "SELECT GET_LOCK(DATABASE(), 0)",
        "PREPARE price FROM 'SELECT 1'",
        "CREATE TEMPORARY TABLE queue (id bigint)",
    ],
    ["SET sql_select_limit = 0", "SET NAMES latin1", "USE information_schema"],
    [
        "SELECT @tenant IS NULL",
        "SELECT concat(@@time_zone, @@sql_mode, @@character_set_client, DATABASE())",
        "SELECT IS_FREE_LOCK(DATABASE())",
        "SELECT count(*) > 0 AND year(now()) > 1970 FROM queue",
    ],
    "SELECT CONNECTION_ID()",
)
SQLITE = Session(
    [],
    ["ATTACH ':memory:' AS acme", "PRAGMA cache_size = 7", "CREATE TEMP TABLE queue (id bigint)"],
    ["PRAGMA query_only = ON"],
    [
        "SELECT count(*) FROM pragma_database_list WHERE name = 'acme'",
        "PRAGMA cache_size",
        "SELECT count(*) FROM sqlite_temp_master",
    ],
    "SELECT total_changes() > 0",
)


def session_of(project):
    """Create the table `ledger` and what else the SQL needs, and return that SQL."""
    url = project.database_url
    session = SQLITE if url.startswith("sqlite") else MYSQL if is_mysql(url) else POSTGRES
    for statement in ["CREATE TABLE ledger (task_id bigint)", *session.set_up]:
        project.sql(statement)
    return session


def add_tasks(queue, session, model):
    """Add tasks for a service that runs `sql`, returns the first values, and may `fail`.

    Those that change the session lie between those that look at it, whose ids it returns.
    """
    write = "INSERT INTO ledger VALUES (1)"
    changes = [*session.changes, write, *session.last_changes]
    looks = [queue.add(model, {"sql": session.queries})]
    for fail in False, True:
        queue.add(model, {"sql": changes, "fail": fail}, max_executions=1)
        looks.append(queue.add(model, {"sql": [*session.queries, write]}))
    return looks


def assert_isolated(queue, looks):
    first, *later = (queue.wait(each, 60) for each in looks)
    assert later == [first, first]
    changers = [queue.get(each - 1) for each in looks[1:]]
    assert [task.error_type for task in changers] == [None, "ValueError"], changers
    assert changers[0].result[-1] == "é😀\\"
    assert changers[0].finished >= changers[0].created
