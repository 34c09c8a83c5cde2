"""The broker, or the processor, fails. Tasks go on, and nothing is lost."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.peer import Peer, consume, count, first_copies, payloads, unsent
from tests.support.ports import free_port
from tests.support.project import Project
from tests.support.rabbitmq import PASSWORD
from tests.support.waiting import wait_until

CANNOT_SEND = "cannot send to the broker"
STREAM = 1200


class Stream:
    """Messages that become tasks, whose events go to a queue."""

    def __init__(self, project, peer):
        self.project, self.peer = project, peer
        consume(project, peer)
        # The limit keeps the stream from ending before the fault.
        project.configure(
            rabbitmq=peer.settings,
            limits={"pace": {"rate": f"{STREAM // 3}/s"}},
            defaults={"limit": "pace", "max_executions": 0},
        )
        project.queue.list()
        peer.declare()
        peer.send_numbered(range(STREAM))
        self._events = peer.bind()

    def tasks(self):
        return count(self.project)

    def events(self):
        return self.peer.state(self._events).message_count

    def assert_is_whole(self):
        project, received = self.project, self.peer.read(self._events)
        wait_until(lambda: count(project, "status = 'Complete'") >= STREAM, timeout=60)
        # Longer than the relay waits for a confirm before it connects again.
        wait_until(lambda: unsent(project) == 0, "the outbox to empty", timeout=100)
        wait_until(lambda: len(first_copies(received)) >= STREAM, "the broker to deliver them all")
        assert payloads(project) == [{"n": n} for n in range(STREAM)]
        ids = [id_ for (id_,) in project.sql("SELECT id FROM queue ORDER BY id")]
        assert [message.body["id"] for message in first_copies(received)] == ids


@pytest.fixture
def streams(broker, postgres, tmp_path):
    """One on each database, to run side by side: recovery is mostly waiting."""
    with contextlib.ExitStack() as stack:
        yield [
            Stream(
                stack.enter_context(Project(tmp_path / name, url)),
                stack.enter_context(Peer(broker.url, f"{tmp_path.name}-{name}")),
            )
            for name, url in [("sqlite", None), ("postgresql", postgres.create_database())]
        ]


def test_a_processor_killed_in_mid_stream_loses_and_doubles_nothing(streams):
    def kill_once_it_grows(project, measure):
        before = measure()
        processor = project.spawn("processor", "--wait-for-lock")
        wait_until(lambda: measure() > before, interval=0.005)
        processor.kill()

    def suffer(stream):
        kill_once_it_grows(stream.project, stream.tasks)
        kill_once_it_grows(stream.project, stream.events)
        stream.project.start("--wait-for-lock")
        stream.assert_is_whole()

    with ThreadPoolExecutor() as threads:
        list(threads.map(suffer, streams))


def test_a_broker_killed_in_mid_stream_loses_and_doubles_nothing(broker, streams):
    processors = [stream.project.spawn("processor") for stream in streams]
    wait_until(lambda: all(stream.events() for stream in streams))

    broker.kill()

    for processor in processors:
        processor.wait_for_log(CANNOT_SEND)
    broker.start()
    for stream, processor in zip(streams, processors, strict=True):
        stream.peer.connect()
        stream.assert_is_whole()
        processor.wait_for_log("sending to the broker again")
        assert processor.stop() == 0
        assert "Traceback" not in processor.stderr


@pytest.mark.any_database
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


@pytest.mark.any_database
def test_an_alarm_holds_up_events_but_no_task_or_incoming_message(project, peer, broker):
    consume(project, peer)
    peer.declare()
    peer.send_numbered([1])
    received = peer.subscribe()
    broker.control("set_vm_memory_high_watermark", "0")
    try:
        processor = project.start()
        assert "alarm" in processor.wait_for_log(CANNOT_SEND)["error"]
        project.wait_for(project.queue.add("echo"), "Complete")
        assert (count(project, "status = 'Complete'"), received) == (2, [])
    finally:
        broker.control("set_vm_memory_high_watermark", "0.4")

    wait_until(lambda: len(received) >= 2)
    assert [message.body["id"] for message in received] == [1, 2]


@pytest.mark.any_database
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
