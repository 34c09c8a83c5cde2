"""Filters select what a person means: in any letter case, with a star in a name, as last seen."""

import json

import pytest

from queued.parsing.patterns import covers, exactly, matches, span
from tests.support.dashboard import add_failed

STARRED = ["a", "a*", "a**", "a*b", "ab", "*"]


@pytest.mark.also_on_mysql
def test_errors_are_found_in_any_letter_case(project, queue):
    errors = ["Échec [1]", "ОШИБКА сети", "ΟΔΌΣ", "οδός?", "GRÖẞE 5*", "echec 1", "Ⱥ ǅ"]
    for error in errors:
        add_failed(project, error=error)

    for wanted, ids in {
        "échec": [1],
        "ÉCHEC [1]": [1],
        "ECHEC": [6],
        "ошибка СЕТИ": [2],
        "οδός": [3, 4],
        "ΟΔΌΣ?": [4],
        "größe 5*": [5],
        "é*": [],
        "é_hec": [],
        "ⱥ ǆ": [7],
    }.items():
        assert [task.id for task in queue.list(error=wanted)] == ids, wanted
    with project.engine.begin() as connection:
        assert queue.retry(error="échec", connection=connection).ids == [1]


def test_a_name_that_ends_in_a_star_is_selected_by_doubling_it(project, queue):
    queue.add_many({"model": "echo", "run_category": name} for name in STARRED)

    for pattern, names in {
        "a*": STARRED[:5],
        "a**": ["a*"],
        "a***": ["a*", "a**", "a*b"],
        "a****": ["a**"],
        "**": ["*"],
    }.items():
        assert [task.run_category for task in queue.list(category=pattern)] == names
        assert [name for name in STARRED if matches(pattern, name)] == names
        low, high = span(pattern)
        assert [name for name in STARRED if low <= name < high] == names
    assert [exactly(name) for name in ("a*", "a*b")] == ["a**", "a*b"]
    assert covers("a*", "a**") and not covers("a**", "a*") and not covers("a***", "a*")
    assert json.loads(project.invoke("cancel", "--category", "a**", "--json").stdout)["ids"] == [2]


def test_such_a_name_is_paused_and_resumed_alone(project, queue):
    queue.add_many({"model": "echo", "run_category": name} for name in STARRED)
    longest = exactly("*" * 255)
    queue.pause("a**")
    assert queue.count(category=longest) == 0

    project.drain()

    assert [task.run_category for task in queue.list(status="Pending")] == ["a*"]
    assert [line.run_category for line in queue.status().categories if line.paused] == ["a*"]
    queue.pause("a*")
    assert queue.resume("a**") == ["a**"]
    assert queue.resume("a***") == []
    assert queue.resume("a*") == ["a*"]


def test_unchanged_since_leaves_a_task_that_has_run_again(project, queue):
    queue.add_many([{"model": "fail", "max_executions": 1}] * 2)
    project.drain()
    seen = queue.now()
    queue.retry(1)
    project.drain()

    said = project.invoke("retry", "--unchanged-since", seen.isoformat()).stdout

    assert said == "Retried 1 task: 2.\n"


def test_the_latest_of_a_group_of_errors_is_the_one_that_failed_last(project, queue):
    for error in "first", "second", "third":
        add_failed(project, error=error)
    project.sql("UPDATE queue SET finished = '2020-01-01 00:00:00' WHERE id <> 2")

    [group] = queue.errors()

    assert (group.count, group.final, group.last_id, group.message) == (3, 3, 2, "second")
    assert group.last_failed == queue.get(2).finished
