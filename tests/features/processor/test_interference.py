"""What an operator can put in a processor's way: edits, locks, reloads and odd surroundings."""

import contextlib
import os
import signal

import pytest
import sqlalchemy

from tests.support.project import QUEUE
from tests.support.waiting import wait_until


@pytest.mark.any_database
def test_a_short_run_finds_the_tasks_behind_a_holder_that_was_deleted(project):
    project.configure(categories={"order": {"on_error": "hold"}})
    holder = project.queue.add("fail", run_category="order", max_executions=1)
    behind = project.queue.add("echo", run_category="order")
    project.drain()
    assert project.sql("SELECT id FROM queue WHERE parked") == [(behind,)]
    project.sql("DELETE FROM queue WHERE id = :id", id=holder)

    project.drain()

    assert project.starts() == [holder, behind]


@pytest.mark.servers_only
def test_an_open_transaction_on_many_rows_keeps_no_other_task_from_a_drain(project, queue):
    queue.add_many({"model": "echo", "run_category": f"locked:{n}"} for n in range(600))
    overdue = {"model": "echo", "run_category": "overdue", "delay": 60}
    queue.add_many([overdue] * 600)
    project.sql("UPDATE queue SET deadline = '2020-01-01' WHERE run_category = 'overdue'")
    # At REPEATABLE READ, MariaDB would keep producers waiting too.
    with project.engine.execution_options(isolation_level="READ COMMITTED").begin() as operator:
        operator.execute(sqlalchemy.text("UPDATE queue SET priority = 1"))
        free = queue.add_many([{"model": "echo", "run_category": "unlocked"}] * 3)

        project.drain("--workers", 1)

    assert project.starts() == free


@pytest.mark.any_database
def test_a_reload_that_raises_a_rate_frees_a_long_line_at_once(project):
    project.configure(defaults={"limit": "api"}, limits={"api": {"rate": "1/h"}})
    tasks = [{"model": "echo", "run_category": f"order:{n:03}"} for n in range(150)]
    ids = project.queue.add_many(tasks)
    processor = project.start()
    project.wait_for(ids[0], "Complete")
    assert project.starts() == ids[:1]

    project.configure(limits={"api": {"rate": "1000/s"}})
    processor.signal(signal.SIGHUP)

    for task_id in ids:
        project.wait_for(task_id, "Complete", number_of_trials=1)


@pytest.mark.any_database
def test_it_runs_with_its_standard_streams_closed(project, queue):
    task_id = queue.add("echo")
    script = 'exec "$0" processor --stop-when-empty <&- >&- 2>&-'

    assert project.spawn("-c", script, QUEUE, program="sh").wait() == 0
    assert queue.get(task_id).status == "Complete"


@pytest.mark.any_database
def test_a_processor_stuck_on_its_log_is_taken_over(project):
    project.configure(processor={"lease": "2s"})
    healthy = project.start("--name", "healthy")
    unread, log = os.pipe()
    os.set_blocking(log, False)
    with contextlib.suppress(BlockingIOError):
        while os.write(log, b"." * 512):
            pass
    os.set_blocking(log, True)
    try:
        project.spawn("processor", "--name", "stuck", stderr=log)
        healthy.wait_for_log("took over", processor="stuck")
    finally:
        os.close(unread)
        os.close(log)


@pytest.mark.sqlite_only
def test_a_processor_whose_database_file_is_deleted_exits_and_says_so(project, tmp_path):
    processor = project.start()
    for file in tmp_path.glob("queue.db*"):
        file.unlink()

    assert processor.wait() == 1
    assert "was deleted or replaced" in processor.stderr
    assert "Traceback" not in processor.stderr


@pytest.mark.servers_only
def test_a_task_behind_one_that_an_open_transaction_has_locked_is_told_so(project, queue):
    first, second = queue.add_many([{"model": "echo"}] * 2)

    with project.engine.begin() as operator:
        operator.exec_driver_sql(f"SELECT id FROM queue WHERE id = {first} FOR UPDATE")
        project.start()
        wait_until(lambda: queue.details(first).waiting_for.reason == "locked")
        waiting = project.report("show", second)["waiting_for"]
        assert (waiting["reason"], waiting["task_id"]) == ("locked", first)
        assert f"keeps task {first} locked" in project.invoke("status").stdout.replace("\n", " ")

    project.wait_for(second, "Complete")


@pytest.mark.every_database
def test_a_task_holds_nothing_once_its_category_has_moved_on(project):
    project.configure(categories={"order": {"on_error": "hold"}})
    queue = project.queue
    failed = queue.add("fail", run_category="order", max_executions=1)
    passing = queue.add("echo", run_category="order")
    project.drain()
    project.configure(categories={"order": None})
    project.drain()
    project.configure(categories={"order": {"on_error": "hold"}})
    later = queue.add("echo", run_category="order")

    project.drain()

    assert project.starts() == [failed, passing, later]
    project.sql(f"UPDATE queue SET finished = '2020-01-01' WHERE id = {failed}")
    assert queue.cleanup("1d") == 1
