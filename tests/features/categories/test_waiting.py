"""`on_error = "wait"`: a category waits for a retry, and moves on once the error is final."""

import pytest

from queued.domain.rules import Rules
from tests.support.waiting import wait_until

pytestmark = pytest.mark.every_database


SETTINGS = {
    "categories": {
        "plain": {"on_error": "wait"},
        "quick:*": {"backoff": "20ms", "backoff_factor": 1},
        "wide:*": {"concurrency": 2},
    }
}
SERVICES = """
    from probes import note
    from queued import Snooze, current_task, service

    @service("fail_then_rest")
    def fail_then_rest(payload):
        note("start")
        if current_task().number_of_trials == 1:
            raise ValueError("not yet")
        if payload["how"] == "sleep":
            current_task().sleep("rest", "1h")
        raise Snooze("1h")
"""
PROCESSORS = 2


def add(queue, category, *tasks):
    return queue.add_many({"model": "echo", "run_category": category, **task} for task in tasks)


@pytest.mark.parametrize(
    ("name", "entry", "expected"),
    [
        ("order:7", None, "wait"),
        ("order7", None, "continue"),
        ("order:7", {"rank": 1}, "wait"),
        ("order7", {"rank": 1}, "continue"),
        ("order:7", {"concurrency": 2}, "continue"),
        ("order:7", {"on_error": "continue"}, "continue"),
        ("order7", {"on_error": "wait"}, "wait"),
    ],
)
def test_the_default_follows_the_name(name, entry, expected):
    assert Rules(categories={"order*": entry} if entry else {}).on_error(name) == expected


@pytest.mark.parametrize("category", ["address:7", "plain"])
def test_no_task_overtakes_one_that_has_a_retry_to_come(
    project, queue, let_others_run, cause, category
):
    failing, follower = add(queue, category, {"model": "fail", "payload": {"times": 1}}, {})
    retry_at = project.wait_for(failing, "Error").run_at
    urgent = queue.add("echo", run_category=category, priority=9)
    let_others_run()

    assert project.starts(category=category) == [failing]
    assert cause(follower) == cause(urgent) == ("held", failing)
    assert queue.details(follower).waiting_for.until == retry_at
    assert "fails for good" in queue.details(failing).blocking()
    status = queue.status(category)
    assert status.categories[0].held_by == failing
    assert "retries are over" in status.notes[0]

    queue.retry(failing)

    project.wait_for(follower, "Complete")
    assert project.starts(category=category) == [failing, failing, urgent, follower]


def test_the_category_moves_on_after_the_tenth_trial(project, queue):
    failing, follower = add(queue, "quick:1", {"model": "fail"}, {})

    project.wait_for(follower, "Complete")

    assert project.starts(category="quick:1") == [failing] * 10 + [follower]
    assert queue.get(failing).final
    assert queue.details(failing).blocks is None


@pytest.mark.parametrize("how", ["cancel", "deadline", "delete"])
def test_the_category_moves_on_when_the_task_ends_without_its_retry(
    project, queue, let_others_run, how
):
    failing, follower = add(queue, f"ended:{how}", {"model": "fail"}, {})
    project.wait_for(failing, "Error")
    let_others_run()

    if how == "cancel":
        queue.cancel(failing)
    else:
        change = "DELETE FROM queue" if how == "delete" else "UPDATE queue SET deadline = created"
        project.sql(f"{change} WHERE id = {failing}")

    project.wait_for(follower, "Complete")


@pytest.mark.parametrize("how", ["snooze", "sleep"])
def test_a_snooze_or_a_sleep_does_not_block_even_after_a_failure(project, queue, how):
    resting, follower = add(
        queue, f"rest:{how}", {"model": "fail_then_rest", "payload": {"how": how}}, {}
    )
    project.wait_for(resting, "Error")

    queue.retry(resting)

    project.wait_for(follower, "Complete")
    assert project.starts(category=f"rest:{how}") == [resting, resting, follower]
    assert queue.get(resting).status == "Pending"


def test_a_concurrent_category_does_not_wait(project, queue):
    failing = queue.add("fail", run_category="wide:1")
    project.wait_for(failing, "Error")

    project.wait_for(queue.add("echo", run_category="wide:1"), "Complete")


def test_a_replayed_task_goes_before_a_later_one_that_awaits_its_retry(project, queue):
    once = {"model": "fail", "payload": {"times": 1}}
    old, new, last = add(queue, "replayed:1", once | {"max_executions": 1}, once, {})
    project.wait_for(new, "Error")

    queue.retry(category="replayed:1")

    project.wait_for(last, "Complete")
    assert project.starts(category="replayed:1") == [old, new, old, new, last]


def test_a_final_error_that_once_held_its_category_does_not_block_it(project, queue):
    failing = queue.add("fail", run_category="formerly:held", max_executions=1)
    wait_until(lambda: queue.get(failing).final)
    project.sql(f"UPDATE queue SET holds = true WHERE id = {failing}")

    project.wait_for(queue.add("echo", run_category="formerly:held"), "Complete")
