"""Every add is followed by a notification, though not every add sends one."""

import sys
import threading
import time

import psycopg
import pytest

from queued import Queue
from queued.client import notifier
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgresql_only


@pytest.fixture
def listener(project):
    with psycopg.connect(project.database_url, autocommit=True) as connection:
        connection.execute("LISTEN queued")
        yield connection


def heard(project, listener):
    """How many notifications have been sent so far."""
    project.sql("NOTIFY queued, 'end'")
    for count, notification in enumerate(listener.notifies(timeout=30)):
        if notification.payload == "end":
            return count
    raise AssertionError("the listener hears nothing")


def test_an_add_after_a_pause_notifies_in_its_own_commit(project, listener, monkeypatch):
    monkeypatch.setattr(notifier, "INTERVAL", 3600)
    with Queue(project.database_url) as queue:
        queue.add("echo")

        assert heard(project, listener) == 1


def test_a_burst_shares_notifications(project, listener, monkeypatch):
    monkeypatch.setattr(notifier, "INTERVAL", 0.1)
    start = time.monotonic()
    with Queue(project.database_url) as queue:
        for _ in range(200):
            queue.add("echo")

    assert 2 <= heard(project, listener) <= 2 + (time.monotonic() - start) / 0.05


def test_a_script_that_adds_and_exits_sends_what_it_owes(project, listener):
    script = """
        from queued import Queue
        from queued.client import notifier

        notifier.INTERVAL = 0.3
        queue = Queue.from_config()
        queue.add("echo")
        queue.add("echo")
    """
    assert project.spawn(project.write("twice.py", script), program=sys.executable).wait() == 0

    assert heard(project, listener) == 2


def test_an_add_that_commits_during_a_notification_gets_another():
    sending, added, sent = threading.Event(), threading.Event(), []

    def send():
        sent.append(added.is_set())
        sending.set()
        added.wait(30)

    debouncer = notifier.NotifyDebouncer(send)
    debouncer.defer()
    assert sending.wait(30)
    debouncer.defer()
    added.set()

    wait_until(lambda: sent == [False, True])


def test_the_callers_commit_notifies_and_its_rollback_does_not(project, listener):
    with Queue(project.database_url) as queue, project.engine.connect() as mine:
        for add in (
            lambda: queue.add("echo", connection=mine),
            lambda: queue.add_many([{"model": "echo"}], connection=mine),
        ):
            add()
            mine.rollback()
            add()
            assert heard(project, listener) == 0
            mine.commit()
            assert heard(project, listener) == 1


def test_notify_can_be_turned_off(project, listener):
    with Queue(project.database_url, notify=False) as queue, project.engine.begin() as mine:
        queue.add("echo", connection=mine)
        queue.add_many([{"model": "echo"}])
        queue.cancel([queue.add("echo"), queue.add("echo")])

    assert heard(project, listener) == 0


def test_a_connection_that_the_server_closed_is_replaced_unnoticed(project):
    with Queue(f"{project.database_url}?application_name=doomed") as queue:
        queue.add("echo")
        project.sql(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity"
            " WHERE application_name = 'doomed'"
        )

        queue.add("echo")

        assert queue.count() == 2
