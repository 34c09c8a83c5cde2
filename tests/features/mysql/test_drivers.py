"""URLs, drivers, and each kind of connection that an application can pass."""

import contextlib
import os
import socket
import sys
from importlib import import_module

import pytest
import sqlalchemy

from queued import ConfigError, DatabaseError, InvalidInput, Queue
from queued.store.backends.mysql.connection import supported_version
from queued.store.database import Database
from tests.support.assertions import assert_clear_message
from tests.support.mysql import ADMINISTRATOR, USER

pytestmark = [pytest.mark.mariadb_only, pytest.mark.also_on_mysql]

DJANGO_PROGRAM = """
    import sys

    import django
    from django.conf import settings
    from django.db import connection, transaction
    from sqlalchemy import make_url

    from queued import Queue

    url = make_url(sys.argv[1])
    database = {"ENGINE": "django.db.backends.mysql", "NAME": url.database, "HOST": url.host}
    database |= {"PORT": url.port, "USER": url.username, "PASSWORD": url.password}
    settings.configure(DATABASES={"default": database})
    django.setup()
    queue = Queue(url)

    queue.add("in autocommit", unique_key="a", connection=connection)
    with transaction.atomic():
        queue.add("committed", unique_key="b", connection=connection)
        with transaction.atomic():
            queue.add("rolled back", unique_key="c", connection=connection)
            transaction.set_rollback(True)
"""


def with_scheme(project, scheme):
    return project.database_url.replace("mysql", scheme, 1)


@pytest.mark.parametrize(
    ("scheme", "package"),
    [
        ("mysql", "pymysql"),
        ("mariadb", "pymysql"),
        ("mariadb+mariadbconnector", "pymysql"),
        ("mysql+asyncmy", "pymysql"),
        ("mysql+mysqldb", "MySQLdb"),
        ("mariadb+mysqlclient", "MySQLdb"),
    ],
)
def test_a_url_chooses_the_driver(project, scheme, package):
    with contextlib.closing(Database(with_scheme(project, scheme))) as store:
        assert store.backend.driver_error is import_module(package).Error
        with store.session() as session:
            assert session.now() > 0
        assert "sesame" not in str(store)


def test_a_processor_runs_on_mysqlclient(project, database_server):
    project.add_services(
        """
        from queued import current_task, service

        @service("ask", transactional=True)
        def ask(payload):
            return current_task().connection.exec_driver_sql("SELECT %s", ("é",)).scalar()
        """
    )
    project.configure(database_url=with_scheme(project, "mysql+mysqldb"))
    queue = project.queue
    project.start()

    assert queue.wait(queue.add("ask", unique_key="k"), 60) == "é"
    database_server.kill_connections(project.engine.url.database)
    assert queue.wait(queue.add("echo", {"text": "😀"}), 60) == {"text": "😀"}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("scheme", ["mysql", "mysql+mysqldb"])
def test_a_forked_child_leaves_its_parents_connection_open(project, scheme):
    def connection_id():
        with store.session() as session:
            return session.script("SELECT CONNECTION_ID()").fetchone()

    with contextlib.closing(Database(with_scheme(project, scheme))) as store:
        before = connection_id()
        if not (child := os.fork()):
            try:
                import_module("gc").collect()
                connection_id()
            finally:
                os._exit(0)
        os.waitpid(child, 0)

        assert connection_id() == before


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_mysqlclient_connection_decides_the_fate_of_its_tasks(project, queue, autocommit):
    driver = import_module("MySQLdb")
    arguments = project.engine.url.translate_connect_args(username="user")
    arguments["cursorclass"] = import_module("MySQLdb.cursors").DictCursor
    with contextlib.closing(driver.connect(**arguments, autocommit=autocommit)) as mine:
        kept = queue.add("echo", {"text": "100%"}, unique_key="k", connection=mine)
        assert queue.count() == autocommit
        mine.commit()
        mine.begin()
        queue.add_many([{"model": "echo"}] * 2, connection=mine)
        mine.rollback()

    assert [task.id for task in queue.list()] == [kept]


def test_djangos_connection_decides_the_fate_of_its_tasks(project, queue):
    program = project.write("add.py", DJANGO_PROGRAM)

    process = project.spawn(program, project.database_url, program=sys.executable)

    assert process.wait() == 0, process.stderr
    assert sorted(task.model for task in queue.list()) == ["committed", "in autocommit"]


@pytest.mark.parametrize("driver", ["pymysql", "mysqldb"])
def test_an_engine_lends_its_way_to_connect(project, driver):
    url = project.engine.url.set(drivername=f"mysql+{driver}", password="stale")
    arguments = {"password": project.engine.url.password, "charset": "latin1"}
    engine = sqlalchemy.create_engine(url, connect_args=arguments)
    if driver == "mysqldb":
        sqlalchemy.event.listen(engine, "do_connect", lambda *call: call[3].pop("passwd") and None)

    with Queue(engine) as queue, engine.begin() as mine:
        assert queue.get(queue.add("echo", run_category="😀")).run_category == "😀"
        queue.add("echo", connection=mine)
    engine.dispose()

    assert project.queue.count() == 2


def test_a_connection_to_another_database_is_refused(project, queue):
    with project.engine.connect() as mine:
        mine.exec_driver_sql("USE information_schema")
        with pytest.raises(InvalidInput, match="must be one database"):
            queue.add("echo", connection=mine)
        mine.invalidate()


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        (":sesame@", ":hunter2@", 1, "user and password"),
        ("/queued_", "/queued_missing_", 1, "create it"),
        ("/queued_", "/foreign_", 1, "grant"),
        ("/queued_", "/queued?colour=", 78, "colour"),
        ("/queued_", "/?x=", 78, "must name a database"),
    ],
)
def test_a_wrong_url_says_what_to_correct(project, old, new, code, words):
    done = project.invoke(
        "--database-url", project.database_url.replace(old, new), "status", exit_code=code
    )

    assert_clear_message(done, words)
    assert "sesame" not in done.stderr
    assert "hunter2" not in done.stderr


def test_a_server_that_never_greets_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"mysql://queue@127.0.0.1:{silent.getsockname()[1]}/shop?connect_timeout=1"
        with pytest.raises(DatabaseError, match="cannot reach"):
            Queue(url).count()


@pytest.mark.parametrize(
    ("scheme", "module", "remedy"),
    [("mysql", "pymysql", r"queued\[mysql\]"), ("mysql+mysqldb", "MySQLdb", "install mysqlclient")],
)
def test_a_missing_driver_is_named(monkeypatch, scheme, module, remedy):
    monkeypatch.setitem(sys.modules, module, None)

    with pytest.raises(ConfigError, match=remedy):
        Queue(f"{scheme}://127.0.0.1:1/shop")


@pytest.mark.parametrize(
    ("announced", "expected"),
    [
        ("8.0.33-0ubuntu0.22.04.2", ("MySQL", "8.0.33")),
        ("9.1.0", ("MySQL", "9.1.0")),
        ("10.11.6-MariaDB-0+deb12u1-log", ("MariaDB", "10.11.6")),
        ("11.4.2-MariaDB", ("MariaDB", "11.4.2")),
    ],
)
def test_a_supported_version_is_recognised(announced, expected):
    assert supported_version(announced) == expected


@pytest.mark.parametrize("announced", ["5.7.44-log", "8.0.11", "10.6.18-MariaDB"])
def test_an_old_version_is_refused_with_the_one_that_is_needed(announced):
    with pytest.raises(ConfigError, match=r"too old; queued needs (8\.0\.17|10\.11) "):
        supported_version(announced)


def test_doctor_names_an_old_transaction_to_a_user_who_may_see_it(project, producer, monkeypatch):
    monkeypatch.setattr("queued.cli.checks.OLD_TRANSACTION_SECONDS", 0)
    number = producer.exec_driver_sql("SELECT CONNECTION_ID()").scalar()
    privileged = project.database_url.replace(f"//{USER}:", f"//{ADMINISTRATOR}:")

    assert "PROCESS" in project.invoke("doctor").stdout
    assert f"KILL {number}" in str(project.report("--database-url", privileged, "doctor"))
