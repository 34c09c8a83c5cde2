"""Horizons make cycles cheap under an old snapshot, and hide no task from them."""

import pytest
import sqlalchemy

from queued import Processor
from queued.processor.dispatch import survey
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


@pytest.mark.parametrize("count", [1, 150])
def test_tasks_that_have_been_ready_for_long_keep_their_order(project, processor, count):
    project.queue.pause("paused:*")
    ids = project.queue.add_many([{"model": "echo", "run_category": "paused:1"}] * count)
    move_horizons_past(project, processor, ids[-1])
    ids.append(project.queue.add("echo", run_category="paused:1"))
    project.queue.resume("paused:*")
    assert run_all(processor) == ids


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


def test_cycles_do_not_visit_the_rows_that_an_old_snapshot_keeps(project, processor):
    def visits():
        # A connection reports its counts when it is next idle, at most once a second.
        with processor.executor()._connection.session() as session:
            session.script("SELECT pg_stat_force_next_flush()")
        query = "SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = 'queue'"
        return project.sql(query)[0][0]

    with project.engine.connect().execution_options(isolation_level="REPEATABLE READ") as backup:
        backup.execute(sqlalchemy.text("SELECT count(*) FROM queue"))
        ids = project.queue.add_many([{"model": "echo", "run_at": "2000-01-01T00:00Z"}] * 3000)
        project.sql("UPDATE queue SET run_at = NULL")
        project.queue.cancel(all=True)
        move_horizons_past(project, processor, ids[-1])
        before = visits()
        task_id = project.queue.add("echo", delay=0)
        assert wait_until(lambda: run_all(processor)) == [task_id]
        assert visits() - before < 500
