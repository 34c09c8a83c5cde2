"""With very many finished tasks, a status reads only the others, and says how old the rest is."""

from dataclasses import replace

import pytest

from queued.client.base import rules_of
from queued.processor.background import maintenance
from queued.store.queries import finished

FINISHED = "UPDATE queue SET status = :status, finished = created WHERE id > :after"


@pytest.fixture
def queue(project, monkeypatch):
    """A queue in which 20 finished tasks count as very many."""
    monkeypatch.setattr(finished, "MANY", 20)
    project.configure(categories={"order:*": {"rank": 1}, "order:7": {"rank": 2}, "mail": {}})
    queue = project.queue
    names = [*(f"order:{n}" for n in range(15)), "shop:a", "shop:b", "mail", "mail", "Mail", "50%"]
    for status in "Complete", "Cancelled":
        ids = queue.add_many({"model": "echo", "run_category": name} for name in names)
        project.sql(FINISHED, status=status, after=ids[0] - 1)
    return queue


def lines(status):
    return [replace(line, oldest_wait=bool(line.oldest_wait)) for line in status.categories]


@pytest.mark.parametrize("fold", [True, "configured"])
def test_the_kept_count_gives_the_same_lines_with_tasks_in_every_state(project, queue, fold):
    assert queue.status(fold=fold).finished_as_of is None
    changes = [
        "priority = 0",
        "run_at = created",
        "parked = true",
        "parked = true, run_at = created",
        "status = 'Error'",
        "status = 'Error', run_at = created",
        "status = 'Error', step = 'cleanup'",
        "status = 'Processing', holder = 1",
        "status = 'Processing', step = 'child_tasks_completed'",
        "step = 'cleanup', holder = 1",
        "status = 'Processing', step = 'waiting'",
    ]
    for number, change in enumerate(changes):
        task_id = queue.add("echo", run_category=["order:3", "mail", "new"][number % 3])
        project.sql(f"UPDATE queue SET {change} WHERE id = :id", id=task_id)
    for child in queue.add("echo"), queue.add("echo"):
        project.sql("UPDATE queue SET parent_id = :up WHERE id = :id", up=task_id, id=child)

    quick = queue.status(fold=fold)

    assert quick.finished_as_of is not None
    assert lines(quick) == lines(queue.status(fold=fold, exact=True))


def test_finished_tasks_are_as_of_the_count_until_it_is_renewed(project, queue, monkeypatch):
    def complete(status):
        return sum(line.counts["Complete"] for line in status.categories)

    before = complete(queue.status())
    project.sql("DELETE FROM queue WHERE id = 1")
    assert complete(queue.status()) == before
    assert "Complete and Cancelled are as of" in project.invoke("status").stdout

    assert "as of" not in project.invoke("status", "--exact").stdout
    assert complete(queue.status()) == before - 1

    project.sql("DELETE FROM queue WHERE id = 2")
    monkeypatch.setattr(maintenance, "RECOUNT_INTERVAL", 0)
    monkeypatch.setattr(maintenance, "_KEPT_PER_SECOND_SPENT", -1000)
    settings = type("Settings", (), {"rules": rules_of(queue)})
    maintenance.recount_finished(queue._database, lambda: settings)
    assert complete(queue.status()) == before - 2

    queue.cleanup("0s")
    assert (queue.status().categories, queue.status().finished_as_of) == ([], None)


def test_no_task_is_left_out_when_there_are_too_many_families(project, queue, monkeypatch):
    monkeypatch.setattr(finished, "_MOST_GROUPS", 2)
    exact = queue.status().categories

    quick = queue.status().categories

    assert [line.run_category for line in quick] == ["*", "order:*"]
    for status in "Complete", "Cancelled":
        assert sum(line.counts[status] for line in quick) == sum(e.counts[status] for e in exact)
