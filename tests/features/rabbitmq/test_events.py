"""What the daemon tells subscribers about its tasks."""

import signal
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.peer import consume, count, unsent
from tests.support.waiting import wait_until

PUBLISHERS = """
    from queued import current_task, service

    def announce(payload):
        task = current_task()
        task.publish("shop.tried", {"trial": task.number_of_trials})
        if task.number_of_trials == 1:
            raise ValueError("not yet")

    service("announce")(announce)
    service("announce.transactional", transactional=True)(lambda payload: announce(payload))
"""


def events_of(received, task_id):
    fields = "status", "number_of_trials", "final", "error_type"
    return [
        (message.routing_key, *map(message.body.get, fields))
        for message in received
        if message.body.get("id") == task_id
    ]


def test_every_outcome_is_an_event_in_order(project, peer):
    received = peer.subscribe()
    done = project.queue.add("echo", run_category="order:é")
    retried = project.queue.add("fail", {"times": 1})
    failed = project.queue.add("fail", max_executions=2)
    cancelled = project.queue.add("echo")
    project.queue.cancel([cancelled])

    project.drain()

    assert unsent(project) == 0
    wait_until(lambda: len(received) == 6)
    error = ("task.error", "Error", 1, False, "ValueError")
    assert events_of(received, retried) == [error, ("task.complete", "Complete", 2, True, None)]
    assert events_of(received, failed) == [error, ("task.error", "Error", 2, True, "ValueError")]
    assert events_of(received, cancelled) == [("task.cancelled", "Cancelled", 0, True, "Cancelled")]
    (body,) = [message.body for message in received if message.body["id"] == done]
    time = datetime.fromisoformat(body.pop("time"))
    assert time.tzinfo == UTC
    assert abs(time - project.queue.get(done).finished) < timedelta(milliseconds=2)
    assert body == {
        "id": done,
        "model": "echo",
        "run_category": "order:é",
        "status": "Complete",
        "number_of_trials": 1,
        "final": True,
        "error_type": None,
    }
    assert len({message.properties.message_id for message in received}) == 6


def test_a_tasks_messages_are_sent_only_if_its_trial_succeeds(project, peer):
    project.configure(rabbitmq={"events": ["task.complete"]})
    project.add_services(PUBLISHERS)
    received = peer.subscribe()
    project.queue.add("announce", run_category="one")
    project.queue.add("announce.transactional", run_category="two")

    project.drain()

    wait_until(lambda: len(received) == 4)
    assert [m.body for m in received if m.routing_key == "shop.tried"] == [{"trial": 2}] * 2
    assert [m.routing_key for m in received].count("task.complete") == 2


@pytest.mark.servers_only
def test_stop_when_empty_runs_the_messages_that_wait_and_sends_their_events(project, peer):
    consume(project, peer)
    peer.declare()
    peer.send_numbered(range(500))
    events = peer.bind()

    project.drain()

    assert count(project, "status = 'Complete'") == 500
    assert (peer.state().message_count, peer.state(events).message_count) == (0, 500)


@pytest.mark.any_database
def test_a_service_can_follow_events_but_not_its_own(project, peer):
    consume(project, peer, bind=["task.*"])
    processor = project.start()
    processor.wait_for_log("reading the broker's queue")
    failed = project.queue.add("fail", max_executions=1)

    wait_until(lambda: count(project, "status = 'Complete'") and unsent(project) == 0)
    assert processor.stop() == 0
    project.drain()

    (follower,) = project.queue.list(model="echo")
    assert follower.payload["id"] == failed


def test_an_idle_daemon_sends_at_once_and_follows_a_reload(project, peer):
    project.configure(processor={"poll_interval": "1h"})
    received = peer.subscribe()
    processor = project.start()
    for n in range(3):
        project.queue.publish("shop.tick", {"n": n})
        wait_until(lambda n=n: len(received) == n + 1)

    consume(project, peer)
    processor.signal(signal.SIGHUP)
    processor.wait_for_log("reading the broker's queue")
    peer.send_numbered([7])

    wait_until(lambda: len(received) == 4)
    assert project.queue.get(received[-1].body["id"]).result == {"n": 7}
    assert processor.stop() == 0
    assert processor.logs(level="warning") == []
