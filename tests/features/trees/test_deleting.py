"""Deleting finished trees: `Queue.cleanup` and `keep_finished`."""

import contextlib
import time
from datetime import UTC, datetime, timedelta

import pytest

from queued import Fail, InvalidInput, Processor, TaskNotFound, service
from queued.store.database import Database
from queued.store.session import Session
from queued.store.tasks import pruning
from queued.testing import drain
from tests.features.trees.forest import hooked, plain
from tests.support.waiting import wait_until


@pytest.fixture
def queue(local_queue):
    @service("node")
    class Node:
        def run(self, task):
            for child in task.payload.get("children", []):
                task.add_child(**child)
            if task.payload.get("fails"):
                raise Fail("no such file")

    return local_queue


def node(*children, fails=False, **options):
    return {"model": "node", "payload": {"children": children, "fails": fails}, **options}


def run(queue, *trees):
    ids = queue.add_many(trees)
    drain(queue, skip_delays=False, raise_errors=False)
    return ids


def age(project, days, where="true"):
    then = str(datetime.now(UTC).replace(microsecond=0) - timedelta(days)).removesuffix("+00:00")
    project.sql(f"UPDATE queue SET created = '{then}' WHERE {where}")
    project.sql(f"UPDATE queue SET finished = '{then}' WHERE finished IS NOT NULL AND {where}")


def stored(project):
    return [task_id for (task_id,) in project.sql("SELECT id FROM queue ORDER BY id")]


@pytest.mark.every_database
def test_old_trees_go_whole_with_their_history_and_young_ones_stay(project, queue):
    old, _ = run(queue, node(node(node(fails=True)), node()), node(fails=True))
    age(project, days=200)
    (young,) = run(queue, node(node(fails=True)))

    assert queue.cleanup("6 months ago", dry_run=True) == 5
    assert len(stored(project)) == 7
    assert queue.cleanup("6 months ago") == 5

    assert stored(project) == [young, young + 1]
    assert project.sql("SELECT task_id FROM queue_trials") == [(young + 1,)]
    with pytest.raises(TaskNotFound):
        queue.get(old)


def test_the_moment_is_an_age_a_date_or_a_datetime_and_never_the_future(project, queue):
    run(queue, node(node()))
    age(project, days=40)

    def forms(days):
        then = datetime.now(UTC) - timedelta(days)
        return [f"{days}d", f"{days} days ago", timedelta(days), then, then.date(), f"{then:%F}"]

    assert {queue.cleanup(moment, dry_run=True) for moment in forms(38)} == {2}
    assert {queue.cleanup(moment, dry_run=True) for moment in forms(42)} == {0}
    with pytest.raises(InvalidInput, match="future"):
        queue.cleanup(datetime.now(UTC) + timedelta(days=1))
    assert len(stored(project)) == 2


@pytest.mark.every_database
def test_one_member_that_is_unfinished_or_young_keeps_its_whole_tree(project, queue):
    run(queue, node(node(), node(delay="1h")))
    (replayed,) = run(queue, node(node(node(fails=True))))
    (recent,) = run(queue, node(node(node())))
    age(project, days=40, where=f"id <> {recent + 2}")
    project.sql("UPDATE queue SET status = 'Pending' WHERE id = :id", id=replayed + 2)

    assert queue.cleanup("30d") == 0


def test_a_tree_stays_until_its_cleanup_has_run(project, queue):
    service("tidy")(type("Tidy", (), dict.fromkeys(["run", "cleanup"], lambda self, task: None)))
    queue.add("tidy")
    with Processor(queue) as processor:
        processor.execute(processor.get_task())
        age(project, days=40)
        assert queue.cleanup("30d") == 0
        task = processor.get_task()
        assert queue.cleanup("30d") == 0
        processor.execute(task)

    assert queue.cleanup("30d") == 1


def test_a_tree_stays_while_it_holds_a_category(own_forest):
    forest = own_forest
    forest.project.configure(categories={"held": {"on_error": "hold"}})
    forest.plant(plain("root", plain("holder", run="fail", run_category="held")))
    forest.project.drain()
    age(forest.project, days=40)

    assert forest.queue.cleanup("30d") == 0
    forest.queue.cancel(forest["holder"].id)
    assert forest.queue.cleanup("30d") == 2


@pytest.mark.every_database
def test_children_whose_parent_was_deleted_by_hand_go_too(project, queue):
    (root,) = run(queue, node(node(node())))
    project.sql("DELETE FROM queue WHERE id = :id", id=root)
    age(project, days=40)

    assert (queue.cleanup("30d"), stored(project)) == (2, [])


@pytest.mark.every_database
def test_a_key_outlives_its_task_for_as_long_as_unique_for_says(project, queue):
    held, _ = run(queue, node(unique_key="held", unique_for="1h"), node(unique_key="free"))
    age(project, days=40)

    assert queue.cleanup("30d") == 2
    assert project.sql("SELECT unique_key FROM queue_keys") == [("held",)]
    assert queue.add("node", unique_key="held") == held


@pytest.fixture
def large_tree(project, queue):
    """2,500 children of task 1, each with a child of its own, all finished long ago."""
    queue.add_many([node()] * 5001)
    project.sql(
        "UPDATE queue SET status = 'Complete', finished = created, root_id = 1,"
        " parent_id = CASE WHEN id > 2501 THEN id - 2500 WHEN id > 1 THEN 1 END"
    )
    age(project, days=40)
    with contextlib.closing(Database(project.database_url)) as database:
        yield lambda: filter(None, pruning.delete_finished(database, time.time()))


@pytest.mark.every_database
def test_a_large_tree_goes_in_short_steps_from_below_so_that_a_cut_run_resumes(project, large_tree):
    cut_short = large_tree()
    assert [next(cut_short) for _ in range(3)] == [1000] * 3

    orphans = "SELECT id FROM queue WHERE parent_id NOT IN (SELECT id FROM queue)"
    assert project.sql(orphans) == []
    assert (list(large_tree()), stored(project)) == ([1000, 1000, 1], [])


@pytest.mark.every_database
def test_a_task_replayed_while_its_tree_is_being_deleted_keeps_its_ancestors(project, large_tree):
    steps = large_tree()
    next(steps)
    deepest = stored(project)[-1]
    project.sql("UPDATE queue SET status = 'Pending' WHERE id = :id", id=deepest)

    list(steps)

    assert {1, deepest - 2500, deepest} <= set(stored(project))


def test_keep_finished_deletes_as_the_daemon_runs(own_forest):
    forest, project = own_forest, own_forest.project
    project.configure(processor={"keep_finished": "1s"})
    waiting = forest.plant(plain("waiting", delay="1h"))
    project.start()

    forest.plant(hooked("root", plain("child")))

    wait_until(lambda: stored(project) == [waiting], "the finished tree to go")
    assert len(project.journal("cleanup")) == 1


def test_a_later_pass_leaves_out_the_ids_that_are_gone(project, queue):
    ids = queue.add_many([node(delay="1d")] * 1500)
    queue.cancel(ids[:-1])
    known = []

    with contextlib.closing(Database(project.database_url)) as database:

        def delete(cutoff):
            return sum(pruning.delete_finished(database, cutoff, known=known))

        assert sum(pruning.delete_finished(database, time.time() + 1)) == 1499
        assert delete(time.time() - 60) == 0
        assert [page[:2] for page in known] == [(0, ids[-2])]
        queue.cancel(ids[-1])
        assert delete(time.time() + 1) == 1


def test_a_later_pass_does_not_read_the_old_tasks_that_still_wait(project, queue, monkeypatch):
    ids = queue.add_many([node(delay="1d")] * 3500)
    age(project, days=40)
    known, pages, cursor = [], [], Session.cursor

    def counting(session, statement, **given):
        pages.extend([given["cursor"]] if statement is pruning._PAGE else [])
        return cursor(session, statement, **given)

    with contextlib.closing(Database(project.database_url)) as database:

        def delete(cutoff):
            return sum(pruning.delete_finished(database, cutoff, known=known))

        assert delete(time.time() - 3600) == 0
        queue.cancel(ids[1500])
        monkeypatch.setattr(Session, "cursor", counting)

        assert (delete(time.time() - 3540), pages) == (0, [ids[2999]])
        assert delete(time.time() + 1) == 1
