"""Hold, pause and windows: what stops a category, and what lets it go."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.support.waiting import wait_until

# 25 hours apart, so it is never the same day in both.
EAST, WEST = "Pacific/Kiritimati", "Pacific/Pago_Pago"
OPENING = (datetime.now(ZoneInfo(EAST)) + timedelta(days=3)).replace(
    hour=22, minute=0, second=0, microsecond=0
)
NOW_IN_THE_WEST = datetime.now(ZoneInfo(WEST))
AROUND_NOW = (
    f"{NOW_IN_THE_WEST - timedelta(hours=1):%a %H:%M}-{NOW_IN_THE_WEST + timedelta(hours=2):%H:%M}"
)
SETTINGS = {
    "categories": {
        "order:*": {"on_error": "hold"},
        "order:lenient": {"on_error": "continue"},
        "night:*": {"windows": [f"{OPENING:%a} 22:00-06:00".upper()], "timezone": EAST},
        "west": {"windows": [AROUND_NOW], "timezone": WEST},
        "east": {"windows": [AROUND_NOW], "timezone": EAST},
    }
}
SERVICES = """
    from queued import Snooze, service

    @service("snooze")
    def snooze(payload):
        raise Snooze("1h")
"""


def fail_then_echo(project, category, payload=None, **options):
    failing, follower = project.queue.add_many(
        [
            {"model": "fail", "payload": payload, "run_category": category, **options},
            {"model": "echo", "run_category": category},
        ]
    )
    project.wait_for(failing, "Error")
    return failing, follower


@pytest.mark.parametrize("category", ["plain", "order:lenient"])
def test_without_hold_a_failed_task_is_overtaken(project, cause, category):
    failing, follower = fail_then_echo(project, category)

    project.wait_for(follower, "Complete")

    assert cause(failing) == ("retry", None)


@pytest.mark.parametrize("trials", [1, 5], ids=["final", "retrying"])
@pytest.mark.every_database
def test_a_failed_task_holds_until_it_succeeds(project, queue, let_others_run, cause, trials):
    category = f"order:retried-{trials}"
    failing, follower = fail_then_echo(project, category, {"times": 1}, max_executions=trials)
    urgent = queue.add("echo", run_category=category, priority=9)
    let_others_run()
    assert project.starts(category=category) == [failing]
    assert cause(follower) == cause(urgent) == ("held", failing)
    [line] = (status := queue.status(category)).categories
    assert line.held == 1 and category in status.notes[0]

    assert queue.retry(failing).released == [category]

    project.wait_for(follower, "Complete")
    assert project.starts(category=category) == [failing, failing, urgent, follower]


def test_a_retry_that_fails_again_goes_on_holding(project, queue, let_others_run, cause):
    failing, follower = fail_then_echo(project, "order:again", max_executions=1)

    queue.retry(failing)

    project.wait_for(failing, "Error", number_of_trials=2)
    let_others_run()
    assert cause(follower) == ("held", failing)


def test_cancelling_the_holder_releases_the_category(project, queue):
    failing, follower = fail_then_echo(project, "order:cancelled", max_executions=1)

    assert queue.cancel(failing, dry_run=True).released == ["order:cancelled"]
    assert queue.cancel(failing).released == ["order:cancelled"]

    project.wait_for(follower, "Complete")


@pytest.mark.parametrize("name", ["replay", "delete"])
@pytest.mark.every_database
def test_plain_sql_releases_it_too(project, let_others_run, name):
    failing, follower = fail_then_echo(project, f"order:{name}", {"times": 1}, max_executions=1)
    let_others_run()
    change = "UPDATE queue SET status = 'Pending'" if name == "replay" else "DELETE FROM queue"

    project.sql(f"{change} WHERE id = {failing}")

    project.wait_for(follower, "Complete")


def test_a_snoozed_task_holds_and_a_delayed_one_does_not(project, queue, let_others_run, cause):
    delayed = queue.add("echo", run_category="order:snoozed", delay="1h")
    snoozed = queue.add("snooze", run_category="order:snoozed")
    follower = queue.add("echo", run_category="order:snoozed")

    wait_until(lambda: queue.get(snoozed).run_at)
    let_others_run()

    assert cause(follower) == ("held", snoozed)
    assert cause(delayed) == cause(snoozed) == ("delayed", None)


@pytest.mark.every_database
def test_cleanup_spares_a_holder(project, queue):
    failing, _ = fail_then_echo(project, "order:old", max_executions=1)
    project.sql(f"UPDATE queue SET finished = '2020-01-01' WHERE id = {failing}")

    assert queue.cleanup("1d") == 0


@pytest.mark.every_database
def test_many_blocked_categories_do_not_stop_another(project, queue, let_others_run):
    queue.pause("paused:*")
    queue.add_many(
        {"model": "fail", "run_category": f"{prefix}:many-{n}", "max_executions": 1}
        for prefix in ("paused", "night", "order")
        for n in range(40)
        for _ in range(2)
    )

    wait_until(lambda: queue.count(category="order:many-*", status="Error") == 40)
    let_others_run()

    waiting = [
        queue.count(category=f"{p}:many-*", status="Pending") for p in ("paused", "night", "order")
    ]
    assert waiting == [80, 80, 40]


@pytest.mark.parametrize("pattern", ["mail:1", "mail:2*"])
def test_a_pause_lets_the_running_task_end_and_starts_no_more(
    project, queue, let_others_run, cause, pattern
):
    category = pattern.removesuffix("*")
    running = queue.add("block", {"gate": category}, run_category=category)
    project.wait_for_start(running)
    follower = queue.add("echo", run_category=category)

    assert [queue.pause(pattern), queue.pause(pattern)] == [True, False]
    project.open_gate(category)
    project.wait_for(running, "Complete")
    let_others_run()
    assert cause(follower) == ("paused", None)

    assert queue.resume(pattern) == [pattern]
    project.wait_for(follower, "Complete")


@pytest.mark.every_database
def test_resume_lifts_the_pauses_that_it_covers_and_no_wider_one(project, queue, let_others_run):
    for pattern in ("sms:*", "sms:eu"):
        queue.pause(pattern)
    task_id = queue.add("echo", run_category="sms:eu")

    assert queue.resume("sms:us") == []
    assert queue.resume("sms:eu") == ["sms:eu"]
    let_others_run()
    assert queue.get(task_id).status == "Pending"

    queue.pause("sms:eu")
    assert queue.resume("sms*") == ["sms:*", "sms:eu"]
    project.wait_for(task_id, "Complete")


def test_a_closed_window_says_when_it_opens(queue, let_others_run):
    task_id = queue.add("echo", run_category="night:import")

    let_others_run()

    waiting = queue.details(task_id).waiting_for
    assert (waiting.reason, waiting.until) == ("window", OPENING)
    assert f"{OPENING.astimezone(UTC):%Y-%m-%d %H:%M}" in waiting.message


def test_a_window_is_read_in_its_own_zone(project, queue, let_others_run, cause):
    east, west = (queue.add("echo", run_category=name) for name in ("east", "west"))

    project.wait_for(west, "Complete")
    let_others_run()

    assert cause(east) == ("window", None)
