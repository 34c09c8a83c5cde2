"""What `retry`, `cancel`, `pause`, `resume`, `cleanup` and `errors` do and say."""

import shlex

import pytest

from tests.support.assertions import assert_clear_message


@pytest.fixture
def statuses(project, queue):
    """Tasks 1 to 3 failed with two errors, 4 is Complete and 5 Pending."""
    queue.add_many({"model": "shop's label", "run_category": f"order:{n}"} for n in range(1, 6))
    ended = "UPDATE queue SET number_of_trials = 1, finished = created,"
    project.sql(f"{ended} status = 'Error', error_type = 'OSError', error = 'down' WHERE id < 3")
    project.sql(f"{ended} status = 'Error', error_type = 'KeyError', error = 'zip' WHERE id = 3")
    project.sql(f"{ended} status = 'Complete' WHERE id = 4")
    return lambda: " ".join(task.status for task in queue.list())


BEFORE = "Error Error Error Complete Pending"


def test_errors_shows_the_groups_and_a_command_that_replays_the_largest(project, statuses):
    groups = project.report("errors")
    hint = project.invoke("errors", "--category", "order:*").stderr.rpartition(" queue ")[2]

    assert [(g["error_type"], g["count"], g["message"]) for g in groups] == [
        ("OSError", 2, "down"),
        ("KeyError", 1, "zip"),
    ]
    assert project.invoke(*shlex.split(hint)).stdout == "Retried 2 tasks: 1, 2.\n"
    assert statuses() == "Pending Pending Error Complete Pending"


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("command", "after"),
    [
        ("retry --all", "Pending Pending Pending Complete Pending"),
        ("retry --error ZIP --since 1h", "Error Error Pending Complete Pending"),
        ("retry --status complete", "Error Error Error Pending Pending"),
        ("retry 1 5", "Pending Error Error Complete Pending"),
        ("cancel --status PENDING,processing", "Error Error Error Complete Cancelled"),
        ("cancel 1 3 --error-type KeyError", "Error Error Cancelled Complete Pending"),
        ("cancel --model other", BEFORE),
        ("cleanup --older-than 0s", "Pending"),
        ("cleanup --older-than 30d", BEFORE),
    ],
    ids=lambda value: value if value.islower() else "",
)
def test_a_dry_run_foretells_what_the_command_then_changes(project, statuses, command, after):
    foretold = project.report(*command.split(), "--dry-run")
    assert statuses() == BEFORE

    done = project.report(*command.split())

    assert statuses() == after
    assert (foretold["dry_run"], done["dry_run"]) == (True, False)
    assert [foretold.get(key) for key in ("ids", "deleted")] == [
        done.get(key) for key in ("ids", "deleted")
    ]


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("args", "exit_code", "word"),
    [
        (["retry"], 2, "--all"),
        (["cancel", "--dry-run"], 2, "--all"),
        (["cancel", "1", "--all"], 2, "not both"),
        (["cancel", "--category", ""], 2, "empty"),
        (["cancel", "--error", ""], 2, "empty"),
        (["cancel", "--status", ""], 2, "Pending"),
        (["cancel", "--status", "failed"], 2, "Error"),
        (["cancel", "order:1"], 2, "task id"),
        (["cancel", "1", "99"], 1, "99"),
        (["cleanup"], 2, "--older-than"),
        (["cleanup", "--older-than", "30"], 2, "30d"),
        (["cleanup", "--older-than", "2999-01-01"], 2, "future"),
    ],
    ids=str,
)
def test_an_unclear_request_changes_nothing(project, statuses, args, exit_code, word):
    assert_clear_message(project.invoke(*args, exit_code=exit_code), word)
    assert statuses() == BEFORE


def test_a_named_task_that_cannot_be_cancelled_exits_1(project, statuses):
    done = project.invoke("cancel", 4, 5, exit_code=1)

    assert done.stdout == "Cancelled 1 task: 5.\n"
    assert "Task 4 is Complete" in done.stderr
    project.invoke("cancel", 5, exit_code=0)


def test_resume_says_when_a_wider_pause_remains(project, statuses):
    assert project.report("pause", "order:*") == {"category": "order:*", "changed": True}
    assert "already" in project.invoke("pause", "order:*").stdout
    assert "Paused: order:*" in project.invoke("status").stdout

    assert_clear_message(project.invoke("resume", "order:5", exit_code=1), "resume 'order:*'")
    assert project.report("resume", "order:*") == {"resumed": ["order:*"], "paused": []}
    assert "not paused" in project.invoke("resume", "order:*").stdout


@pytest.mark.any_database
def test_pausing_a_misspelt_category_is_pointed_out(project, statuses):
    assert "No task is in oder:*" in project.invoke("pause", "oder:*").stderr
    assert project.invoke("pause", "order:*").stderr == ""
