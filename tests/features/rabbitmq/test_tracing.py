"""Messages carry the trace, in and out."""

import pika

from tests.support.otlp import Receiver
from tests.support.peer import consume
from tests.support.waiting import wait_until

TRACE, SPAN = "ab" * 16, "cd" * 8

SERVICES = """
    from queued import Queue, Task, service

    @service("ship")
    def ship(task: Task):
        task.publish("order.shipped", {})
        with Queue.from_config() as queue:
            queue.publish("order.noted", {})
"""


def test_a_trace_runs_from_a_message_through_a_task_to_its_messages(project, peer):
    project.add_services(SERVICES)
    project.configure(tracing=True, rabbitmq={"events": ["task.complete"]})
    consume(project, peer, model="ship")
    received = peer.subscribe()
    peer.declare()
    properties = pika.BasicProperties(headers={"traceparent": f"00-{TRACE}-{SPAN}-01"})
    peer.channel.basic_publish("", peer.inbox, "{}", properties)

    with Receiver() as receiver:
        project.start(env=receiver.env)
        [span] = wait_until(lambda: receiver.named("process ship"), "the span")
        wait_until(lambda: len(received) == 3, "the messages")

    assert (span.trace, span.parent) == (TRACE, SPAN)
    assert {key: about.headers["traceparent"] for key, about, _ in received} == {
        "order.shipped": f"00-{TRACE}-{span.id}-01",
        "order.noted": f"00-{TRACE}-{span.id}-01",
        "task.complete": f"00-{TRACE}-{SPAN}-01",
    }
