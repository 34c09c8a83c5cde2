"""Defines what a running task can ask of the database, and what is kept of a command's output.

A worker's channel sets `request_id`, and the processor's reply carries the same number.
"""

from enum import IntEnum
from typing import Any, NamedTuple

# How much is kept of the end of a task's output, which must outlast a worker that is killed.
PRINTED_BYTES = 32 * 1024
PRINTED_HEADING = "It had printed:"


class ReadTask(NamedTuple):
    """Asks for the task's public columns."""

    task_id: int
    request_id: int = 0


class ReadChildren(NamedTuple):
    """Asks for the page of children after the id `after`, optionally only those of one status."""

    task_id: int
    status: str | None
    after: int
    request_id: int = 0


class CountChildren(NamedTuple):
    """Asks how many children have each status."""

    task_id: int
    request_id: int = 0


class ReadCheckpoints(NamedTuple):
    """Asks for all that the task has recorded."""

    task_id: int
    request_id: int = 0


class Save(NamedTuple):
    """Asks for notes to be committed. Here and below, each is a `Note` as a plain tuple."""

    task_id: int
    notes: list[tuple[Any, ...]]
    request_id: int = 0


class Forget(NamedTuple):
    """Asks for notes to be taken back, because what they describe has ended the trial."""

    task_id: int
    notes: list[tuple[Any, ...]]
    request_id: int = 0


class Wait(NamedTuple):
    """Asks how a sleep or a wait for a signal stands, and begins it if it is new."""

    task_id: int
    step: str
    name: str
    occurrence: int
    number: int
    kind: str
    # How long it lasts at most, or until when. A wait without a timeout has neither.
    seconds: float | None
    instant: float | None
    notes: list[tuple[Any, ...]]
    request_id: int = 0


class Call(NamedTuple):
    """Asks how a call stands, and adds its children if it is new."""

    task_id: int
    step: str
    name: str
    number: int
    children: list[dict[str, Any]]
    is_many: bool
    notes: list[tuple[Any, ...]]
    request_id: int = 0


CheckpointRequest = ReadCheckpoints | Save | Forget | Wait | Call
Request = ReadTask | ReadChildren | CountChildren | CheckpointRequest


class Verdict(IntEnum):
    """Lists what the answer to a request tells the run that made it."""

    GO_ON = 0
    # The request was carried out, but the task has been cancelled or has passed its timeout.
    STOP = 1
    # Nothing was done, because the trial has lost its task.
    LOST = 2
    # Nothing was done, because the database refused. The answer's value says why.
    REFUSED = 3
    # A signal's value or a call's results cannot be given. The answer's value says why.
    UNREADABLE = 4


# A Verdict and a value, both of built-in types, so that they can be sent to a worker.
Answer = tuple[int, Any]


def keep_end(kept: bytearray, data: bytes, size: int = PRINTED_BYTES) -> None:
    """Append the data, and drop all but the last `size` bytes."""
    kept += data
    del kept[:-size]


def printed_text(data: bytearray) -> str:
    # PHP echoes the byte order mark of a script that was saved with one.
    return data.decode("utf-8-sig", "backslashreplace")
