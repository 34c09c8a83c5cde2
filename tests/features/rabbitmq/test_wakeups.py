"""With `notify = false`, the broker wakes the processors. They never poll in these tests."""

import sys

import pytest

from tests.support.ports import free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgresql_only

LISTENING = "listening for wake-ups over the broker"
FORKING_PRODUCER = """
import os, sys
from queued import Queue

queue = Queue.from_config()
queue.wait(queue.add("echo"), timeout=30)
if os.fork() == 0:
    queue.add("echo", {"from": "child"})
    sys.exit()
os.wait()
"""


@pytest.fixture
def project(project):
    project.configure(notify=False, processor={"poll_interval": "1h"})
    return project


def test_producers_wake_a_daemon(project, peer):
    everything = peer.subscribe()
    project.start().wait_for_log(LISTENING)

    for _ in range(3):
        project.wait_for(project.queue.add("echo"), "Complete")
    project.wait_for(project.queue.add_many([{"model": "echo"}])[0], "Complete")
    project.wait_for(int(project.run("add", "echo", "--no-check").stdout), "Complete")
    assert project.spawn("-c", FORKING_PRODUCER, program=sys.executable).wait() == 0
    project.wait_for(7, "Complete", result={"from": "child"})
    project.queue.publish("shop.last", {})

    wait_until(lambda: len(everything) == 8)
    assert {message.routing_key for message in everything} == {"task.complete", "shop.last"}


def test_any_message_to_the_wake_exchange_wakes(project, peer, start_bridge):
    running = start_bridge()
    wait_until(lambda: running.wakes)

    peer.send((None, b""), exchange=f"{peer.exchange}.wake")

    wait_until(lambda: len(running.wakes) == 2)


def test_a_processors_commit_wakes_the_others_but_not_itself(start_bridge):
    one, other = start_bridge(), start_bridge()
    wait_until(lambda: one.wakes and other.wakes)

    one.bridge.note_commit()
    wait_until(lambda: len(other.wakes) == 2)
    other.bridge.note_commit()
    wait_until(lambda: len(one.wakes) >= 2)

    assert (len(one.wakes), len(other.wakes)) == (2, 2)


def test_an_add_needs_no_broker(project):
    project.configure(rabbitmq={"url": f"amqp://127.0.0.1:{free_port()}"})

    done = project.run("add", "echo", "--no-check")

    assert (done.stdout, done.stderr) == ("1\n", "")
