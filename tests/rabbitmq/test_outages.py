"""The broker, or the processor, fails. Tasks go on, and nothing is lost."""

import contextlib
import signal

import pytest

from tests.rabbitmq.peer import Peer, consume, count, first_copies, payloads, unsent
from tests.support.ports import free_port
from tests.support.project import Project
from tests.support.rabbitmq import PASSWORD
from tests.support.waiting import wait_until

CANNOT_SEND = "cannot send to the broker"
STREAM = 3000


def start_stream(project, peer):
    """Messages that become tasks, whose events go to the queue that this returns."""
    consume(project, peer)
    # The limit keeps the stream from ending before the fault.
    project.configure(limits={"pace": {"rate": "1000/s"}}, defaults={"limit": "pace"})
    project.queue.list()
    peer.declare()
    peer.send_numbered(range(STREAM))
    return peer.bind()


def assert_stream_is_whole(project, peer, events):
    received = peer.read(events)
    wait_until(lambda: count(project, "status = 'Complete'") >= STREAM, timeout=90)
    wait_until(lambda: unsent(project) == 0 and len(first_copies(received)) >= STREAM)
    assert payloads(project) == [{"n": n} for n in range(STREAM)]
    ids = [id_ for (id_,) in project.sql("SELECT id FROM queue ORDER BY id")]
    assert [message.body["id"] for message in first_copies(received)] == ids


def test_a_processor_killed_in_mid_stream_loses_and_doubles_nothing(project, peer):
    project.configure(defaults={"max_executions": 0})
    events = start_stream(project, peer)

    def kill_once_it_grows(measure):
        before = measure()
        processor = project.spawn("processor", "--wait-for-lock")
        wait_until(lambda: measure() > before, interval=0.002)
        processor.kill()

    kill_once_it_grows(lambda: count(project))
    kill_once_it_grows(lambda: peer.state(events).message_count)
    assert peer.state(events).message_count < STREAM
    project.start("--wait-for-lock")

    assert_stream_is_whole(project, peer, events)


def test_a_broker_killed_in_mid_stream_loses_and_doubles_nothing(broker, postgres, tmp_path):
    # Both databases at once, since a restart of the broker takes seconds.
    with contextlib.ExitStack() as stack:
        sides = []
        for name, url in ("sqlite", None), ("postgresql", postgres.create_database()):
            project = stack.enter_context(Project(tmp_path / name, url))
            peer = stack.enter_context(Peer(broker.url, f"killed-{name}"))
            project.configure(rabbitmq=peer.settings)
            sides.append((project, peer, start_stream(project, peer)))
        processors = [project.spawn("processor") for project, _, _ in sides]
        wait_until(lambda: all(peer.state(events).message_count for _, peer, events in sides))

        broker.kill()

        for processor in processors:
            processor.wait_for_log(CANNOT_SEND)
        broker.start()
        for project, peer, events in sides:
            peer.connect()
            assert_stream_is_whole(project, peer, events)
        for processor in processors:
            processor.wait_for_log("sending to the broker again")
            assert processor.stop() == 0
            assert "Traceback" not in processor.stderr


@pytest.mark.sqlite_only
@pytest.mark.parametrize("fault", ["down", "password", "virtual host"])
def test_tasks_run_without_the_broker_and_the_backlog_is_shown(project, peer, fault):
    url, cause = {
        "down": (f"amqp://shop:{PASSWORD}@127.0.0.1:{free_port()}", "Connection refused"),
        "password": (peer.url.replace(PASSWORD, PASSWORD + "x"), "check the user and the password"),
        "virtual host": (peer.url + "absent", "check the virtual host"),
    }[fault]
    project.configure(rabbitmq={"url": url})
    consume(project, peer)
    project.queue.add_many([{"model": "echo"}] * 3)

    processor = project.drain()

    assert count(project, "status = 'Complete'") == 3
    (warning,) = processor.logs(CANNOT_SEND)
    assert cause in warning["error"]
    assert project.report("status")["unsent_messages"] == 3
    status, doctor = (
        project.invoke("status").output,
        project.invoke("doctor", exit_code=None).output,
    )
    assert "3 messages" in status and "3 messages" in doctor and cause in doctor
    assert PASSWORD not in processor.stderr + status + doctor


@pytest.mark.sqlite_only
def test_an_alarm_holds_up_events_but_no_task(project, peer, broker):
    received = peer.subscribe()
    processor = project.start()
    broker.control("set_vm_memory_high_watermark", "0")
    try:

        def blocked():
            project.wait_for(project.queue.add("echo"), "Complete")
            return processor.logs(CANNOT_SEND)

        assert "alarm" in wait_until(blocked)[0]["error"]
        last = project.wait_for(project.queue.add("echo"), "Complete")
        assert unsent(project) > 0
    finally:
        broker.control("set_vm_memory_high_watermark", "0.4")

    wait_until(lambda: len(received) >= last.id)
    assert [message.body["id"] for message in received] == list(range(1, last.id + 1))


@pytest.mark.sqlite_only
def test_a_stop_does_not_wait_for_a_silent_broker(project, peer, broker, start_bridge):
    consume(project, peer)
    received = peer.subscribe()
    connected = start_bridge()
    wait_until(lambda: connected.logs("reading the broker's queue"))
    broker.process.send_signal(signal.SIGSTOP)
    project.queue.publish("shop.kept", {})
    connecting = start_bridge()

    for running in connected, connecting:
        running.bridge.catch_up(0.1)
        running.bridge.stop(0.1)

    assert unsent(project) == 1
    wait_until(lambda: not connected.threads() and not connecting.threads())
    broker.process.send_signal(signal.SIGCONT)
    start_bridge()
    assert wait_until(lambda: received)[0].routing_key == "shop.kept"
