"""The settings of a server, or of an application's connection, do not change what queued does."""

import contextlib
from importlib import import_module
from urllib.parse import quote

import pytest

from queued import Queue
from tests.support.mysql import PASSWORD, USER

pytestmark = [pytest.mark.mariadb_only, pytest.mark.also_on_mysql]

MODES = "ANSI,ONLY_FULL_GROUP_BY,HIGH_NOT_PRECEDENCE,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH"
UNUSUAL = {
    "sql_select_limit": "1",
    "max_join_size": "1",
    "sql_safe_updates": "1",
    "sql_auto_is_null": "1",
    "completion_type": "'CHAIN'",
    "auto_increment_increment": "2",
    "div_precision_increment": "0",
    "foreign_key_checks": "0",
    "default_storage_engine": "'MyISAM'",
}
SERVICES = """
    from queued import current_task, service

    @service("parent", transactional=True)
    def parent():
        task = current_task()
        for number in range(3):
            task.add_child("echo", {"n": number}, run_category=f"😀:{number}")
        task.update_meta("note", "")
        assert list(task.children()) == []
        return task.connection.exec_driver_sql("SELECT 'a' || 'b'").scalar()

    @service("failing", max_executions=1)
    def failing():
        raise ValueError("")
"""


@pytest.fixture
def settings(database):
    own = ",ORACLE,EMPTY_STRING_IS_NULL" if database == "mariadb" else ""
    return UNUSUAL | {"sql_mode": f"'{MODES}{own}'"}


@contextlib.contextmanager
def server_with(server, settings):
    names = [*settings, "sql_big_selects"]
    (before,) = server.sql(f"SELECT @@global.{', @@global.'.join(names)}")
    server.sql(f"SET GLOBAL {', GLOBAL '.join(map(' = '.join, settings.items()))}")
    try:
        yield
    finally:
        server.sql(f"SET GLOBAL {' = %s, GLOBAL '.join(names)} = %s", before)


def test_our_connections_set_what_they_need(project, database_server, settings):
    project.add_services(SERVICES)
    with server_with(database_server, settings | {"autocommit": "0"}):
        queue = project.queue
        ids = queue.add_many([{"model": "parent"}, {"model": "failing"}, {"model": "echo"}])
        assert queue.add("echo", unique_key="k") == queue.add("echo", unique_key="k")

        project.drain()

        parent, failed, _ = map(queue.get, ids)
        assert (parent.status, parent.result) == ("Complete", "ab")  # In the server's sql_mode.
        assert [child.result["n"] for child in queue.list(parent=parent.id)] == [0, 1, 2]
        assert [group.count for group in queue.errors()] == [1]
        assert queue.retry(failed.id).ids == [failed.id]
        assert len(queue.status(fold=False).categories) == 4
        assert queue.cleanup("0s") == 6


@pytest.mark.parametrize("driver", ["pymysql", "MySQLdb", "SQLAlchemy"])
def test_an_applications_connection_keeps_its_settings(project, queue, settings, driver):
    def variables():
        cursor = raw.cursor()
        cursor.execute(f"SELECT @@character_set_results, @@{', @@'.join(settings)}")
        return cursor.fetchall()

    if driver == "SQLAlchemy":
        mine = project.engine.connect()
        raw = mine.connection
    else:
        arguments = project.engine.url.translate_connect_args(username="user")
        mine = raw = import_module(driver).connect(**arguments)
    with contextlib.closing(mine):
        raw.cursor().execute(f"SET NAMES latin1, {', '.join(map(' = '.join, settings.items()))}")
        before = variables()

        tasks = [{"model": "echo", "payload": {"n": n, "text": "😀"}} for n in range(3)]
        ids = queue.add_many(tasks, connection=mine)
        held = [queue.add("echo", unique_key="😀", connection=mine) for _ in range(2)]
        late = [queue.add("echo", unique_key="d", debounce=60, connection=mine) for _ in range(2)]
        queue.edit(lambda payload: payload | {"seen": True}, ids, connection=mine)
        assert queue.cancel(ids, connection=mine).ids == ids
        assert queue.retry(ids[:2], connection=mine).ids == ids[:2]
        queue.signal("paid", connection=mine)
        queue.publish("order.placed", {}, connection=mine)
        mine.commit()

        assert variables() == before

    assert [task.id for task in queue.list()] == [*ids, held[1], late[1]]
    assert [queue.get(id_).payload for id_ in ids] == [
        task["payload"] | {"seen": True} for task in tasks
    ]


def test_a_connection_in_autocommit_is_left_outside_a_transaction(project, queue, settings):
    arguments = project.engine.url.translate_connect_args(username="user")
    with import_module("pymysql").connect(**arguments, autocommit=True) as mine:
        mine.cursor().execute(f"SET {', '.join(map(' = '.join, settings.items()))}")

        for _ in range(2):
            queue.add("echo", connection=mine)

        assert queue.count() == 2


@pytest.mark.parametrize("scheme", ["mysql", "mysql+mysqldb"])
@pytest.mark.parametrize("password", ["sésame", "芝麻😀"])
def test_a_password_may_have_any_character(
    database_url, database_server, scheme, password, tmp_path
):
    database_server.sql("CREATE USER abroad IDENTIFIED BY %s", [password])
    database_server.sql("GRANT ALL ON *.* TO abroad")
    url = database_url.replace("mysql", scheme, 1)
    address, _, name = url.replace(f"{USER}:{PASSWORD}@", "").rpartition("/")
    login, file = tmp_path / "login.cnf", tmp_path / "my.cnf"
    file.write_text(
        f"[client]\nuser = abroad\npassword = '{password}'\n!include {login}\n", "utf-8"
    )
    login.write_text(f"[mysqldump]\ndatabase = wrong\n[client]\ndatabase = {name}\n")
    try:
        with Queue(url.replace(f"{USER}:{PASSWORD}", f"abroad:{quote(password)}")) as queue:
            queue.add("echo")
        with Queue(f"{address}/?read_default_file={file}") as queue:
            assert queue.count() == 1
    finally:
        database_server.sql("DROP USER abroad")
