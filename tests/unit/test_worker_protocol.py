"""Messages between a processor and a worker arrive whole, typed, and at the right thread."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import get_args

import pytest

from queued import QueuedError
from queued.domain.batch import MetaUpdate, ProgressUpdate
from queued.domain.execution import Effects, Outcome, OutcomeKind
from queued.domain.requests import (
    Call,
    CountChildren,
    Forget,
    ReadCheckpoints,
    ReadChildren,
    ReadTask,
    Save,
    Wait,
)
from queued.domain.services import ServiceSource, Sources
from queued.domain.task_log import Logged
from queued.worker import protocol
from queued.worker.channel import ProcessorChannel
from queued.worker.protocol import BadFrame, BatchEnded, Reply, RunBatch, decode, encode
from tests.support.rows import task_row

SOURCES = Sources("/app", [], {}, {"a": ServiceSource("m:f", None, {"since": date(2020, 1, 2)})})
EFFECTS = Effects([{"model": "child"}], [("id", "key", "{}")])
MESSAGES = [
    protocol.WorkerSettings(SOURCES, True, "sqlite:///queue.db", None),
    RunBatch([([task_row(1), task_row(2)], [], (0, 2)), ([task_row(3)], ["{}"], ())], None, []),
    RunBatch(
        [([task_row(1)], [], ())],
        protocol.TransactionTicket("{}", 1, 2, "token"),
        [([task_row(1)], [], ())],
    ),
    protocol.RunShared([(task_row(1), [], []), (task_row(2), ["{}"], [([task_row(2)], [], (0,))])]),
    protocol.StopTask(1),
    protocol.CannotStop(1),
    protocol.LoopBlocked(True),
    protocol.SpanReport(7, "00-ab-cd-01", "{}"),
    Reply(7, [{"id": 1}]),
    protocol.Loaded({"a": {"timeout": 1.5}}),
    protocol.HooksKnown("a", ["cleanup"]),
    protocol.LoadFailed("no such module"),
    protocol.LoadStuck("at shop.py:3"),
    protocol.BatchBegan(1.5),
    protocol.TaskEnded(1, 2.5, True, Outcome(OutcomeKind.RETURNED, 0.1, "1", effects=EFFECTS)),
    protocol.TaskEnded(2, 2.5, True, Outcome(OutcomeKind.RAISED, 0.1, None, "KeyError", "'a'")),
    BatchEnded(),
    MetaUpdate(1, "key", "2"),
    ProgressUpdate(1, 2.0, None),
    ReadTask(1, 7),
    ReadChildren(1, "Error", 5, 8),
    CountChildren(1, 9),
    Logged(1, 0.5, "stdout", b"\xff\n"),
    protocol.StackReport(1, "Stack:"),
    ReadCheckpoints(1, 10),
    Save(1, [("run", "charge", 0, "checkpoint", 1, 2, "null", None, None, 0.5)], 11),
    Forget(1, [], 11),
    Call(1, "run", "label", 3, [{"model": "label"}], False, [], 11),
    Wait(1, "run", "paid:7", 1, 2, "signal", 60.0, None, [], 12),
]


def test_every_type_of_message_survives_arriving_byte_by_byte():
    buffer = bytearray()
    received = []
    for byte in b"".join(map(encode, MESSAGES)):
        buffer.append(byte)
        received += decode(buffer)

    assert received == MESSAGES
    # Equal tuples may differ in type, but their text names the types at every depth.
    assert repr(received[1:]) == repr(MESSAGES[1:])
    assert set(map(type, received)) == set(get_args(protocol.Message))
    assert not buffer


FRAME = encode(Reply(1, "value"))


@pytest.mark.parametrize(
    "bad",
    [b"a service's own output\n", FRAME[:2] + b"\xff" + FRAME[3:], FRAME[:7] + b"\0" + FRAME[8:]],
    ids=["text", "unknown type", "unreadable body"],
)
def test_a_bad_frame_is_reported_between_the_messages_around_it(bad):
    messages = decode(bytearray(FRAME + bad + FRAME))

    assert list(map(type, messages)) == [Reply, BadFrame, Reply]


class Connection:
    """Plays the processor's end of a channel."""

    def __init__(self):
        self.socket, self._theirs = socket.socketpair()
        self._pipe, self._their_pipe = os.pipe()
        self.channel = ProcessorChannel(self._theirs.fileno(), self._their_pipe)

    def read(self, count):
        buffer = bytearray()
        messages = []
        while len(messages) < count:
            buffer += os.read(self._pipe, 4096)
            messages += decode(buffer)
        return messages

    def close(self):
        self.socket.close()
        self._theirs.close()
        os.close(self._pipe)
        os.close(self._their_pipe)


@pytest.fixture
def connection():
    connection = Connection()
    yield connection
    connection.close()


def test_replies_in_any_order_reach_the_threads_that_asked(connection):
    batch = RunBatch([([task_row(1)], [], ())], None, [])
    with ThreadPoolExecutor(6) as threads:
        instruction = threads.submit(connection.channel.receive)
        answers = [threads.submit(connection.channel.ask, ReadTask(n)) for n in range(5)]
        for request in reversed(connection.read(5)):
            connection.socket.sendall(encode(Reply(request.request_id, request.task_id)))

        assert [answer.result() for answer in answers] == [0, 1, 2, 3, 4]
        connection.socket.sendall(encode(batch))
        assert instruction.result() == batch


def test_messages_that_arrive_together_are_all_received_before_the_end(connection):
    batches = [RunBatch([([task_row(n)], [], ())], None, []) for n in (1, 2)]
    connection.socket.sendall(b"".join(map(encode, batches)))
    connection.socket.shutdown(socket.SHUT_WR)

    assert [connection.channel.receive() for _ in range(3)] == [*batches, None]


def test_a_request_fails_once_the_processor_has_closed_the_socket(connection):
    connection.socket.shutdown(socket.SHUT_WR)

    with pytest.raises(QueuedError, match="its worker is stopping"):
        connection.channel.ask(ReadTask(1))
