"""What queued does to Django's transaction, and what a task may do to queued's."""

import pytest

from tests.support.triggers import refuse

SERVICES = """

@service("ending", transactional=True, max_executions=2)
def ending(payload: dict):
    Order.objects.create(item=f"{current_task().id} {current_task().number_of_trials}")
    if payload["through"] == "Django":
        connection.cursor().execute(payload["sql"])
    else:
        current_task().connection.exec_driver_sql(payload["sql"])


@service("impatient", transactional=True, max_executions=1)
def impatient():
    queue.wait(queue.add("count"))


@service("until.paid")
def until_paid():
    current_task().wait_for("paid")


@service("afterwards", transactional=True)
def afterwards():
    transaction.on_commit(lambda: connection.cursor().execute("DROP TABLE scratch"))
"""


@pytest.mark.also_on_mysql
def test_a_transactional_service_cannot_end_its_transaction(site, database):
    with (site.project.path / "shop/services.py").open("a") as services:
        services.write(SERVICES)
    site.manage("migrate")
    site.project.sql("CREATE TABLE scratch (n int)")
    statements = ["COMMIT", "ROLLBACK", "SELECT 1; COMMIT"]
    if database in ("mariadb", "mysql8"):
        statements += ["TRUNCATE scratch", "CREATE TABLE other (n int)", "DO 1; TRUNCATE scratch"]
    ids = [
        site.queue.add("ending", {"sql": sql, "through": through})
        for sql in statements
        for through in ("Django", "SQLAlchemy")
    ]
    site.queue.add("afterwards")

    site.manage("queue", "processor", "--stop-when-empty", "--workers=1")

    assert site.project.sql("SELECT item FROM shop_order") == []
    for task in map(site.queue.get, ids):
        assert (task.status, task.error_type) == ("Error", "QueuedError")
        assert "commit" in task.error
    site.project.sql("CREATE TABLE scratch (n int)")  # The callback has dropped it.


def run_script(site, script):
    site.project.write("script.py", script)
    site.manage("shell", "-v0", "-c", "import script")


@pytest.mark.also_on_mysql
def test_a_wait_that_its_own_transaction_would_prolong_for_ever_is_refused(site, database):
    with (site.project.path / "shop/services.py").open("a") as services:
        services.write(SERVICES)
    site.manage("migrate")
    site.start("--workers=1")

    run_script(
        site,
        f"""
        import contextlib, time
        import pytest
        from asgiref.sync import async_to_sync
        from django.db import transaction
        from queued import QueuedError, TaskFailed
        from queued.django import async_queue, queue

        @contextlib.contextmanager
        def refused():
            with pytest.raises(QueuedError, match="transaction is open"), transaction.atomic():
                yield

        done, late = queue.add("count"), queue.add("count", delay="1h")
        assert queue.wait(done, 60) == 0
        with refused():
            queue.wait(queue.add("count"), 0)
        with refused():
            async_to_sync(async_queue.wait)(queue.add("count"), 0)
        with refused():
            queue.retry(done, from_start=True)
            queue.wait(done, 0)
        with refused():
            queue.edit(lambda _: dict(edited=True), late)
            queue.wait(late, 0)
        paid = queue.add("until.paid")
        while not queue.get(paid).run_at:
            time.sleep(0.01)
        with refused():
            queue.signal("paid")
            queue.wait(paid, 0)
        with refused():
            queue.reload(wait=True, timeout=1)
        with pytest.raises(TaskFailed, match="transaction is open"):
            queue.wait(queue.add("impatient"), 60)

        soon = queue.add("count", delay=0.3)
        with transaction.atomic():
            assert queue.wait(done) == 0
            assert {database == "sqlite"} or queue.wait(soon, 60) == 0
        """,
    )


@pytest.mark.mariadb_only
@pytest.mark.also_on_mysql
def test_an_option_file_names_the_database_and_the_session_has_its_own_settings(site, database):
    url = site.project.engine.url
    file = site.project.write("my.cnf", f"[client]\ndatabase = {url.database}\n")
    mode = "ORACLE,EMPTY_STRING_IS_NULL" if database == "mariadb" else "ANSI"
    settings = f"SET sql_mode = '{mode}', sql_select_limit = 1, auto_increment_increment = 2"
    options = {"read_default_file": str(file), "charset": "utf8mb3"}
    site.override(default_database={"NAME": "", "OPTIONS": options})
    site.manage("migrate")

    run_script(
        site,
        f"""
        from django.db import connection
        from queued.django import queue

        queue.add("count")
        connection.cursor().execute({settings!r})
        ids = queue.add_many([dict(model="count", run_category="😀")] * 3)
        stored = [(task.id, task.run_category) for task in queue.list(ids=ids)]
        assert stored == [(each, "😀") for each in ids]
        """,
    )
    site.manage("queue", "processor", "--stop-when-empty", "--workers=1")

    assert site.queue.count(status="Complete") == 4


def test_a_database_error_is_djangos_too(site):
    site.manage("migrate")
    refuse(site.project, "INSERT", "NEW.model = 'refused'")

    run_script(
        site,
        """
        import asyncio, pickle
        import pytest
        from django import db
        from queued import DatabaseError, Queue
        from queued.django import async_queue, queue

        with pytest.raises(db.Error) as expected:
            db.connection.cursor().execute("INSERT INTO queue (model) VALUES ('refused')")
        for add in (queue.add, lambda model: queue.add_many([{"model": model}])):
            with pytest.raises(expected.type) as raised, db.transaction.atomic():
                add("refused")
            error = raised.value
            assert isinstance(error, DatabaseError) and "the database" in str(error)
            assert type(error.__cause__) is type(expected.value.__cause__)
            assert error.args == error.__cause__.args
            assert str(pickle.loads(pickle.dumps(error))) == str(error)
        with pytest.raises(expected.type):
            Queue(queue.config.url).add("refused", connection=db.connection)
        with pytest.raises(expected.type):
            asyncio.run(async_queue.add("refused"))
        """,
    )
