"""A transactional service's writes commit together with its success, or not at all."""

import signal

import pytest

from queued import Queue
from tests.faults.hosts import SHORT_LEASE, failed_starts, start
from tests.support.mysql import is_mysql
from tests.support.waiting import wait_until

SERVICES = '''
    import contextlib, os, time

    from probes import note, pass_gate
    from queued import Snooze, current_task, service
    from sqlalchemy import text
    from sqlalchemy.orm import Session

    def book(amount=1):
        task = current_task()
        entry = {"task": task.id, "trial": task.number_of_trials, "amount": amount}
        task.connection.execute(text("INSERT INTO ledger VALUES (:task, :trial, :amount)"), entry)

    @service("book", transactional=True, backoff=0)
    class Book:
        """Books an entry. On its first start, it then runs the payload's code."""

        def run(self, task):
            book()
            note("start")
            if not os.path.exists(marker := f"started-{task.id}"):
                open(marker, "w").close()
                exec(task.payload.get("then", ""), globals(), {"task": task, "c": task.connection})
            return task.number_of_trials
'''
# The table refuses this amount.
BAD_STATEMENT = "book(None)"


def prepare(project):
    project.add_services(SERVICES)
    project.sql("CREATE TABLE ledger (task_id bigint, trial int, amount int NOT NULL)")


def entries(project, task_id):
    statement = "SELECT trial, amount FROM ledger WHERE task_id = :id ORDER BY 1, 2"
    return project.sql(statement, id=task_id)


@pytest.fixture(scope="module")
def shop(module_project):
    prepare(module_project)
    module_project.start()
    return module_project


def run(shop, code, **options):
    return shop.wait_for(shop.queue.add("book", {"then": code}, **options), "Complete")


@pytest.mark.also_on_mysql
def test_the_writes_the_result_and_the_children_commit_together(shop):
    task = run(shop, "task.add_child('book'); task.update_meta('seen', task.child_counts)")

    (child,) = shop.queue.list(parent=task.id)
    assert entries(shop, task.id) == entries(shop, child.id) == [(1, 1)]
    assert (task.result, list(task.meta_data)) == (1, ["seen"])


@pytest.mark.parametrize(
    ("code", "error_type"),
    [
        ("task.update_meta('kept', 1); task.add_child('book'); 1 / 0", "ZeroDivisionError"),
        (BAD_STATEMENT, "IntegrityError"),
        ("os._exit(1)", "WorkerDied"),
    ],
)
def test_a_failed_trial_leaves_no_write(shop, code, error_type):
    task = run(shop, code)

    assert entries(shop, task.id) == [(2, 1)]
    assert failed_starts(shop, task.id) == [(1, error_type)]
    assert not shop.queue.list(parent=task.id)
    assert ("kept" in task.meta_data) == ("kept" in code)


def test_a_snooze_leaves_no_write(shop):
    task = run(shop, "raise Snooze(0)")

    assert shop.starts(id=task.id) == [task.id] * 2
    assert entries(shop, task.id) == [(1, 1)]


def test_a_cancel_leaves_no_write_or_loses_to_the_success(shop):
    task_id = shop.queue.add("book", {"then": "time.sleep(0.3)"})
    shop.wait_for_start(task_id)

    shop.queue.cancel([task_id])

    wait_until(lambda: shop.queue.get(task_id).finished)
    ending = shop.queue.get(task_id).status, entries(shop, task_id)
    assert ending in [("Cancelled", []), ("Complete", [(1, 1)])]


@pytest.mark.parametrize(
    "ending",
    [
        "c.commit()",
        "c.rollback()",
        "c.close()",
        "c.get_transaction().commit()",
        "c.get_transaction().rollback()",
        "c.execute(text('commit'))",
        "c.execute(text('rollback'))",
        "s = Session(c); s.connection(); s.rollback()",
    ],
)
@pytest.mark.also_on_mysql
def test_a_service_cannot_end_the_transaction_and_write_on(shop, ending):
    task = run(shop, f"{ending}; book(2)")

    assert entries(shop, task.id) == [(2, 1)]
    assert len(failed_starts(shop, task.id)) == 1


def test_a_refused_commit_says_what_to_do_and_cannot_be_ignored(shop):
    task = run(shop, "with contextlib.suppress(Exception): c.get_transaction().commit()")

    assert entries(shop, task.id) == [(2, 1)]
    assert "return to commit" in shop.queue.history(task.id)[0].error


@pytest.mark.parametrize(
    "code",
    [
        f"with contextlib.suppress(Exception), c.begin_nested(): book(3); {BAD_STATEMENT}\nbook(2)",
        "with Session(c) as s: s.connection(); book(2); s.commit()",
    ],
)
def test_savepoints_and_orm_sessions_join_the_transaction(shop, code):
    assert entries(shop, run(shop, code).id) == [(1, 1), (1, 2)]


def test_a_task_added_on_the_connection_exists_only_if_the_trial_succeeds(shop):
    add = "from queued import Queue; Queue.from_config().add('echo', connection=c, run_category="
    run(shop, f"{add}'kept')")
    run(shop, f"{add}'dropped'); 1 / 0")

    assert [len(shop.queue.list(category=name)) for name in ("kept", "dropped")] == [1, 0]


@pytest.mark.postgresql_only
def test_ignoring_a_failed_statement_fails_the_trial_with_the_remedy(shop):
    task = run(shop, f"with contextlib.suppress(Exception): {BAD_STATEMENT}")

    assert entries(shop, task.id) == [(2, 1)]
    assert "begin_nested" in shop.queue.history(task.id)[0].error


@pytest.mark.servers_only
@pytest.mark.parametrize("then", ["book(2)", "pass", "1 / 0"])
@pytest.mark.also_on_mysql
def test_a_lost_connection_fails_the_trial_and_spares_the_worker(shop, then):
    kill = "c.execute(text('SELECT pg_terminate_backend(pg_backend_pid())'))"
    if is_mysql(shop.database_url):
        kill = "c.execute(text('KILL CONNECTION_ID()'))"
    task = run(shop, f"with contextlib.suppress(Exception): {kill}\n{then}")

    assert entries(shop, task.id) == [(2, 1)]
    assert shop.queue.history(task.id)[0].error_type != "WorkerDied"


@pytest.mark.servers_only
@pytest.mark.also_on_mysql
def test_a_timeout_also_ends_the_statement_and_frees_its_locks(shop):
    code = "c.execute(text('LOCK ledger')); c.execute(text('SELECT pg_sleep(600)'))"
    if is_mysql(shop.database_url):
        code = "c.execute(text('SELECT sleep(600)'))"
    task = run(shop, code, timeout=1, max_executions=0)

    assert entries(shop, task.id) == [(task.number_of_trials, 1)]
    assert {error_type for _, error_type in failed_starts(shop, task.id)} == {"Timeout"}


@pytest.mark.mariadb_only
@pytest.mark.parametrize(
    "statement",
    ["CREATE TABLE other (n int)", "/* first */ truncate ledger", "BEGIN", "SET autocommit = 1"],
)
@pytest.mark.also_on_mysql
def test_a_statement_that_would_commit_silently_is_refused(shop, statement):
    task = run(shop, f"c.exec_driver_sql({statement!r})")

    assert entries(shop, task.id) == [(2, 1)]
    assert "would commit" in shop.queue.history(task.id)[0].error


@pytest.mark.mariadb_only
@pytest.mark.also_on_mysql
def test_a_service_has_the_servers_time_zone_and_may_make_temporary_tables(shop):
    zone = "c.exec_driver_sql('SELECT @@time_zone').scalar()"
    temporary = "c.exec_driver_sql('CREATE TEMPORARY TABLE notes (n int)')"
    task = run(shop, f"{temporary}; assert {zone} == '+05:30'")

    assert entries(shop, task.id) == [(1, 1)]


@pytest.mark.mariadb_only
@pytest.mark.also_on_mysql
def test_nothing_commits_after_a_deadlock_that_the_service_caught(shop):
    shop.sql("CREATE TABLE locks (id int PRIMARY KEY)")
    shop.sql("INSERT INTO locks VALUES (1), (2)")
    lock = "SELECT id FROM locks WHERE id = {} FOR UPDATE".format
    code = f"c.exec_driver_sql({lock(1)!r}); note('locked'); pass_gate('deadlock')\n"
    code += f"with contextlib.suppress(Exception): c.exec_driver_sql({lock(2)!r})\nbook(2)"
    task_id = shop.queue.add("book", {"then": code})
    wait_until(lambda: shop.journal("locked", id=task_id))

    with shop.engine.begin() as rival:
        # The transaction that has written less is the one that is undone.
        rival.exec_driver_sql("INSERT INTO locks VALUES (%s)", [(n,) for n in range(3, 100)])
        rival.exec_driver_sql(lock(2))
        shop.open_gate("deadlock")
        rival.exec_driver_sql(lock(1))

    shop.wait_for(task_id, "Complete")
    assert entries(shop, task_id) == [(2, 1)]
    assert "deadlock" in shop.queue.history(task_id)[0].error


def test_a_processor_killed_in_the_transaction_leaves_no_write(project, queue):
    prepare(project)
    task_id = queue.add("book", {"then": "pass_gate()"})
    processor = project.start()
    project.wait_for_start(task_id)

    processor.kill()
    project.drain()

    assert queue.get(task_id).result == 2
    assert entries(project, task_id) == [(2, 1)]


@pytest.mark.servers_only
def test_a_commit_whose_reply_is_lost_is_not_repeated(project, queue, proxy):
    prepare(project)
    start(project, "steady", through=proxy)

    lost = proxy.lose_commit_reply(after=b"INSERT INTO ledger")
    task_id, behind = queue.add("book"), queue.add("echo")

    project.wait_for(behind, "Complete")
    assert lost.is_set()
    project.wait_for(task_id, "Complete", number_of_trials=1, error_type=None)
    assert entries(project, task_id) == [(1, 1)]


@pytest.mark.servers_only
def test_a_connection_lost_as_the_transaction_begins_spares_the_worker(project, queue, proxy):
    prepare(project)
    start(project, "steady", through=proxy)

    # Of all transactions, only a service's asks for its isolation level.
    begin = b"BEGIN; SELECT current_setting('transaction_isolation')"
    proxy.when(b"SAVEPOINT" if is_mysql(project.database_url) else begin, proxy.cut)
    task = project.wait_for(queue.add("book"), "Complete")

    assert failed_starts(project, task.id) == [(1, "DatabaseError")]
    assert entries(project, task.id) == [(2, 1)]


@pytest.mark.servers_only
def test_a_connection_lost_in_the_last_rollback_is_replaced_without_an_error(proxy):
    with Queue(proxy.url) as queue:
        with queue._database.shared_transaction():
            lost = proxy.when(b"ROLLBACK", proxy.cut)

        assert lost.wait(30)
        assert queue.get(queue.add("echo")).status == "Pending"


@pytest.mark.servers_only
def test_a_host_thawed_after_its_lease_cannot_commit(project, queue):
    prepare(project)
    task_id = queue.add("book", {"then": "pass_gate()"})
    old = start(project, "old", lease=SHORT_LEASE)
    worker = project.wait_for_start(task_id)["pid"]
    start(project, "new")

    # The worker alone stays awake, as it may be the first to wake when a whole machine thaws.
    old.signal(signal.SIGSTOP)
    for process in old.descendants():
        if process.pid != worker:
            process.suspend()
    project.wait_for(task_id, "Complete", processor_id="new")
    project.open_gate()
    open_transactions = (
        "SELECT 1 FROM pg_locks WHERE relation = 'ledger'::regclass"
        " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )
    ask = project.sql
    if is_mysql(project.database_url):
        # This sees the rows that are not committed yet.
        dirty = project.engine.execution_options(isolation_level="READ UNCOMMITTED")
        open_transactions = "SELECT 1 FROM ledger WHERE trial = 1"

        def ask(query):
            with dirty.connect() as connection:
                return connection.exec_driver_sql(query).all()

    wait_until(lambda: not ask(open_transactions), "the late transaction to end")

    assert entries(project, task_id) == [(2, 1)]
    assert queue.get(task_id).result == 2


def test_getting_ready_for_a_transaction_uses_none_of_the_timeout(project, queue):
    prepare(project)
    # Loading the store takes longer than the timeout, as it does on a slow machine.
    project.add_services(
        """
        import sys, time

        class Slow:
            def find_spec(self, name, *_):
                if name == "queued.store.database":
                    time.sleep(2.5)

        sys.meta_path.insert(0, Slow())
        """,
        module="slow",
    )
    task_id = queue.add("book", timeout="2s")

    project.start()

    assert project.wait_for(task_id, "Complete").number_of_trials == 1
