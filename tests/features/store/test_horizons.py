"""Horizons make cycles cheap under an old snapshot, and hide no task from them."""

import pytest
import sqlalchemy

from queued import Processor
from queued.parsing.patterns import END
from queued.processor.dispatch import survey
from queued.store.backends.base import NamePage, TransactionOptions
from queued.store.processors import leases
from queued.store.statements import assign
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgresql_only


@pytest.fixture
def processor(project, monkeypatch):
    """A processor that surveys in every cycle."""
    monkeypatch.setattr(survey, "_INTERVAL", 0)
    monkeypatch.setattr(survey, "_SHARE", 1e9)
    with Processor(project.queue) as processor:
        yield processor


def run_all(processor):
    started = []
    while task := processor.get_task():
        processor.executor().execute(task)
        started.append(task.id)
    return started


def move_horizons_past(project, processor, task_id):
    """Run other tasks until the horizon is later than a task's last write."""
    ((writer,),) = project.sql("SELECT writer FROM queue WHERE id = :id", id=task_id)

    def has_passed():
        project.queue.add("echo", run_category="other")
        run_all(processor)
        return processor.executor()._dispatcher._horizons.ready.usual > writer

    wait_until(has_passed)


@pytest.mark.parametrize(
    ("before", "change"),
    [
        ("status = 'Cancelled'", "status = 'Pending'"),
        ("run_at = '2999-01-01Z'", "run_at = NULL"),
        ("run_at = '2999-01-01Z'", "run_at = '2000-01-01Z'"),
        ("run_category = 'paused:1'", "run_category = 'other'"),
    ],
)
def test_a_task_that_sql_makes_ready_is_found(project, processor, before, change):
    project.queue.pause("paused:*")
    task_id = project.queue.add("echo")
    project.sql(f"UPDATE queue SET {before}")
    move_horizons_past(project, processor, task_id)
    project.sql(f"UPDATE queue SET {change} WHERE id = :id", id=task_id)
    assert run_all(processor) == [task_id]


@pytest.mark.parametrize("count", [1, 150, 600])
@pytest.mark.parametrize("pattern", ["paused:*", "paused:1"])
def test_tasks_that_have_been_ready_for_long_keep_their_order(project, processor, count, pattern):
    project.queue.pause(pattern)
    ids = project.queue.add_many([{"model": "echo", "run_category": "paused:1"}] * count)
    move_horizons_past(project, processor, ids[-1])
    ids.append(project.queue.add("echo", run_category="paused:1"))
    project.queue.resume(pattern)
    assert run_all(processor) == ids


def test_many_paused_categories_do_not_hold_the_horizons_back(project, processor):
    project.queue.pause("paused:*")
    tasks = [{"model": "echo", "run_category": f"paused:{n}"} for n in range(600)]
    ids = project.queue.add_many(tasks)
    move_horizons_past(project, processor, ids[-1])
    project.queue.resume("paused:*")
    assert sorted(run_all(processor)) == ids


def test_a_category_that_opens_as_its_task_ends_keeps_its_order(project, processor):
    first, second = project.queue.add_many([{"model": "echo", "run_category": "paused:1"}] * 2)
    running = processor.get_task()
    project.queue.pause("paused:*")
    dispatcher = processor.executor()._dispatcher
    ((writer,),) = project.sql("SELECT writer FROM queue WHERE id = :id", id=second)
    wait_until(lambda: not processor.get_task() and dispatcher._horizons.ready.usual > writer)
    third = project.queue.add("echo", run_category="paused:1")
    project.queue.resume("paused:*")
    processor.executor().execute(running)
    assert [running.id, *run_all(processor)] == [first, second, third]


def test_a_task_is_found_after_a_rollback_has_undone_its_end(project, processor, monkeypatch):
    monkeypatch.setattr(survey, "_INTERVAL", 1000)
    move_horizons_past(project, processor, project.queue.add("echo"))
    task_id = project.queue.add("echo")
    dispatcher = processor.executor()._dispatcher
    project.sql("SELECT pg_current_xact_id()")
    with dispatcher._connection.session() as session:
        session.backend.begin(session, TransactionOptions())
        leases.open_cycle(session, dispatcher._lease.id, 0, dispatcher._horizons)
        dispatcher._survey.begin(session)
        assign(session, [task_id], status="Cancelled")
        assert dispatcher._survey.categories(session, NamePage("", END, 10)) == []
        session.script("ROLLBACK")
    assert run_all(processor) == [task_id]


@pytest.mark.parametrize("options", [{}, {"run_at": "2000-01-01T00:00Z"}])
def test_a_task_that_is_committed_late_is_found(project, processor, options):
    with project.engine.begin() as connection:
        task_id = project.queue.add("echo", connection=connection, **options)
        for _ in range(5):
            project.queue.add("echo", run_at="2001-01-01T00:00Z")
            run_all(processor)
    assert run_all(processor) == [task_id]


def test_a_copied_row_does_not_keep_its_old_writer(project, processor):
    move_horizons_past(project, processor, project.queue.add("echo"))
    ((task_id,),) = project.sql("INSERT INTO queue (model, writer) VALUES ('echo', 1) RETURNING id")
    assert run_all(processor) == [task_id]


def count_reads(project, processor, query):
    # A connection reports its counts when it is next idle, at most once a second.
    with processor.executor()._connection.session() as session:
        session.script("SELECT pg_stat_force_next_flush()")
    project.sql("SELECT pg_stat_force_next_flush()")
    return project.sql(query)[0][0]


@pytest.fixture
def backup(project, processor):
    with project.engine.connect().execution_options(isolation_level="REPEATABLE READ") as backup:
        backup.execute(sqlalchemy.text("SELECT count(*) FROM queue"))
        yield


ROWS_READ = "SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = 'queue'"
PAGES_READ = (
    "SELECT sum(idx_blks_hit + idx_blks_read) FROM pg_statio_user_indexes"
    " WHERE indexrelname ~ '^queue_(ready|timers)'"
)


@pytest.mark.parametrize(
    ("query", "most"), [(ROWS_READ, 500), (PAGES_READ, 150)], ids=["rows", "pages"]
)
def test_cycles_do_not_read_what_an_old_snapshot_keeps(project, processor, backup, query, most):
    project.sql(
        "INSERT INTO queue (model, run_category, run_at)"
        " SELECT 'echo', repeat('x', 200) || n, '2000-01-01Z' FROM generate_series(1, 20000) AS n"
    )
    project.sql("UPDATE queue SET run_at = NULL")
    project.sql("UPDATE queue SET status = 'Cancelled', finished = now()")
    move_horizons_past(project, processor, 1)
    before = count_reads(project, processor, query)
    task_id = project.queue.add("echo", delay=0)
    assert wait_until(lambda: run_all(processor)) == [task_id]
    assert count_reads(project, processor, query) - before < most


def test_rows_restored_from_another_server_run_and_are_not_read_by_every_cycle(project, processor):
    # A restore creates the triggers after it has loaded the rows.
    project.sql("ALTER TABLE queue DISABLE TRIGGER queue_set_writer")
    project.sql(
        "INSERT INTO queue (model, run_at, writer) SELECT 'echo', to_timestamp(n * 4e4 + 4e9), 1e12"
        " FROM generate_series(1, 20000) AS n"
    )
    ids = project.sql(
        "INSERT INTO queue (model, run_at, writer)"
        " VALUES ('echo', NULL, 1e12), ('echo', '2000-01-01Z', 1e12) RETURNING id"
    )
    project.sql("ALTER TABLE queue ENABLE ALWAYS TRIGGER queue_set_writer")
    assert run_all(processor) == [task_id for (task_id,) in ids]
    query = (
        "SELECT idx_blks_hit + idx_blks_read FROM pg_statio_user_indexes"
        " WHERE indexrelname = 'queue_timers_by_writer'"
    )
    before = count_reads(project, processor, query)
    assert run_all(processor) == []
    assert count_reads(project, processor, query) - before < 20


def test_a_cycle_goes_straight_to_the_latest_version_of_its_fence(project, processor, backup):
    query = "SELECT idx_scan + seq_scan FROM pg_stat_user_tables WHERE relname = 'queue_turns'"
    run_all(processor)
    before = count_reads(project, processor, query)
    project.queue.add_many([{"model": "echo"}] * 20)
    assert len(run_all(processor)) == 20
    assert count_reads(project, processor, query) - before < 5
