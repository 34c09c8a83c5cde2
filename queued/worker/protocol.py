"""Defines the messages between a processor and a worker, and turns them into bytes and back.

The processor writes to a socket. The worker writes each message to a pipe at once, and writes one
byte to the socket only when it needs the processor's attention. So an outcome survives the
worker's death, yet the processor is not woken for every task.

A frame is a header (marker, type, length, checksum) and the message's fields in `marshal` format,
which is fast and holds only built-in types. It is not safe on damaged bytes, hence the checksum.
"""

import marshal
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args
from zlib import crc32

from queued.domain.batch import LaneClaim, TaskUpdate
from queued.domain.execution import Effects, Outcome, OutcomeKind, TaskRow, new_tuple
from queued.domain.requests import Request
from queued.domain.services import Sources
from queued.domain.task_log import Logged


@dataclass(frozen=True, repr=False)
class WorkerSettings:
    """Tells a new worker what to load. It is the first message that a worker gets."""

    sources: Sources
    quiet: bool
    url: str
    schema: str | None
    import_timeout: float = 600.0
    # The most tasks at once in a shared worker, and 0 for an ordinary one.
    slots: int = 0
    tracing: bool = False
    keeps_logs: bool = True
    max_memory: int | None = None


class TransactionTicket(NamedTuple):
    """Holds what a worker needs to store a transactional service's success itself."""

    rules_json: str
    processor_id: int
    cycle: int
    token: str


# A `LaneClaim`'s rows, its `inherited` and its `goes_on_after`.
Claim = tuple[list[TaskRow], list[str], tuple[int, ...]]


def members_of(claim: LaneClaim) -> list[Claim]:
    return [(each.rows, each.inherited, each.goes_on_after) for each in claim.members]


class RunBatch(NamedTuple):
    """Tells a worker to run a batch. If it is a chunk, its one task stands for the `members`."""

    claims: list[Claim]
    transaction: TransactionTicket | None
    members: list[Claim]


class RunShared(NamedTuple):
    """Tells a shared worker to start tasks. Each has its ancestors' meta_data, and any chunk."""

    tasks: list[tuple[TaskRow, list[str], list[Claim]]]


class StopTask(NamedTuple):
    """Tells a shared worker to cancel an async task, or to kill a command."""

    task_id: int


class Reply(NamedTuple):
    """Answers the request that has this id."""

    request_id: int
    value: Any


class Loaded(NamedTuple):
    """Says that the worker has loaded the services, and gives the options that each declares."""

    declared: dict[str, dict[str, Any]]


class HooksKnown(NamedTuple):
    """Gives the hooks of a model that a resident command has met."""

    model: str
    hooks: list[str]


class LoadFailed(NamedTuple):
    """Says why the worker cannot load the services."""

    problem: str


class LoadStuck(NamedTuple):
    """Says where a worker is that has been loading the services for long. It goes on trying."""

    problem: str


class BatchBegan(NamedTuple):
    """Gives the time, on the monotonic clock, at which the worker began on what it was sent."""

    instant: float


class TaskEnded(NamedTuple):
    """Gives a task's outcome. With `ends_claim`, the worker skips the rest of that lane's claim."""

    task_id: int
    instant: float
    ends_claim: bool
    outcome: Outcome


class BatchEnded(NamedTuple):
    """Says that the worker will start no more tasks of its batch."""


class CannotStop(NamedTuple):
    """Answers StopTask for a task that runs on a thread."""

    task_id: int


class StackReport(NamedTuple):
    """Says where a shared task was when StopTask came: see `stacks`."""

    task_id: int
    report: str


class LoopBlocked(NamedTuple):
    """Says that a shared worker's event loop has stopped turning, or that it turns again."""

    is_blocked: bool


class SpanReport(NamedTuple):
    """Gives a span as JSON. That of a trial names its task, and is sent as it begins and ends."""

    task_id: int | None
    traceparent: str
    # None if the processor is not to export it.
    span: str | None


class BadFrame(NamedTuple):
    """Stands for bytes that are not a message."""


ToWorker = WorkerSettings | RunBatch | RunShared | StopTask | Reply
FromWorker = (
    Loaded
    | HooksKnown
    | LoadFailed
    | LoadStuck
    | BatchBegan
    | TaskEnded
    | BatchEnded
    | CannotStop
    | LoopBlocked
    | SpanReport
    | Logged
    | StackReport
    | TaskUpdate
    | Request
)
Message = ToWorker | FromWorker

_Codec = tuple[Callable[[Any], Any], Callable[[Any], Any]]

_HEADER = struct.Struct("<2sBII")
_MARKER = b"\xc1\xf9"  # Neither byte occurs in UTF-8 text.
_OUTCOME_KINDS = tuple(OutcomeKind)


def encode(message: Message) -> bytes:
    tag, flatten = _ENCODERS[type(message)]
    body = marshal.dumps(flatten(message))
    return _HEADER.pack(_MARKER, tag, len(body), crc32(body)) + body


def decode(buffer: bytearray) -> list[Message | BadFrame]:
    """Remove the complete frames from the front of the buffer, and return their messages."""
    messages: list[Message | BadFrame] = []
    size = len(buffer)
    header_size = _HEADER.size
    start = 0
    while (body := start + header_size) <= size:
        marker, tag, length, checksum = _HEADER.unpack_from(buffer, start)
        if marker != _MARKER or tag >= len(_DECODERS):
            # Later frames are still read: they may report tasks that have run since.
            messages.append(BadFrame())
            next_marker = buffer.find(_MARKER, start + 1)
            start = size - 1 if next_marker < 0 else next_marker
            continue
        if body + length > size:
            break
        start = body + length
        data = buffer[body:start]
        try:
            is_whole = crc32(data) == checksum
            messages.append(_DECODERS[tag](marshal.loads(data)) if is_whole else BadFrame())
        except Exception:
            messages.append(BadFrame())
    del buffer[:start]
    return messages


def _flatten_claims(claims: list[Claim]) -> list[Any]:
    return [(list(map(tuple, rows)), inherited, kinds) for rows, inherited, kinds in claims]


def _build_claims(claims: list[Any]) -> list[Claim]:
    for rows, _, _ in claims:
        for index, row in enumerate(rows):
            rows[index] = new_tuple(TaskRow, row)
    return claims


def _flatten_batch(message: RunBatch) -> tuple[Any, ...]:
    claims, transaction, members = message
    return _flatten_claims(claims), transaction and tuple(transaction), _flatten_claims(members)


def _build_batch(fields: tuple[Any, ...]) -> RunBatch:
    claims, transaction, members = fields
    ticket = transaction and TransactionTicket(*transaction)
    return RunBatch(_build_claims(claims), ticket, _build_claims(members))


def _flatten_shared(message: RunShared) -> list[Any]:
    return [(tuple(row), meta, _flatten_claims(chunk)) for row, meta, chunk in message.tasks]


def _build_shared(tasks: list[Any]) -> RunShared:
    return RunShared([(new_tuple(TaskRow, r), meta, _build_claims(c)) for r, meta, c in tasks])


def _flatten_outcome(outcome: Outcome) -> tuple[Any, ...]:
    effects = outcome.effects and tuple(outcome.effects)
    parts = [each and _flatten_outcome(each) for each in outcome.parts] if outcome.parts else None
    return int(outcome.kind), outcome[1:6], effects, outcome[7:-1], parts


def _build_outcome(fields: tuple[Any, ...]) -> Outcome:
    kind, before, effects, after, parts = fields
    parts = parts and [each and _build_outcome(each) for each in parts]
    values = _OUTCOME_KINDS[kind], *before, effects and Effects(*effects), *after, parts
    return new_tuple(Outcome, values)


def _flatten_ended(message: TaskEnded) -> tuple[Any, ...]:
    task_id, instant, ends_claim, outcome = message
    return task_id, instant, ends_claim, _flatten_outcome(outcome)


def _build_ended(fields: tuple[Any, ...]) -> TaskEnded:
    task_id, instant, ends_claim, outcome = fields
    return new_tuple(TaskEnded, (task_id, instant, ends_claim, _build_outcome(outcome)))


# How to turn a message into built-in types and back, where its fields are not of such types.
_CONVERSIONS: dict[type, _Codec] = {
    WorkerSettings: (pickle.dumps, pickle.loads),  # A service's args may hold dates.
    RunBatch: (_flatten_batch, _build_batch),
    RunShared: (_flatten_shared, _build_shared),
    TaskEnded: (_flatten_ended, _build_ended),
}
_CODECS: dict[type, _Codec] = {
    kind: _CONVERSIONS.get(kind) or (tuple, kind._make) for kind in get_args(Message)
}
_ENCODERS = {kind: (tag, flatten) for tag, (kind, (flatten, _)) in enumerate(_CODECS.items())}
_DECODERS = [build for _, build in _CODECS.values()]
