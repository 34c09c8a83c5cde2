"""Defines what a running task can ask of the database.

A worker's channel sets `request_id`, and the processor's reply carries the same number.
"""

from typing import NamedTuple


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


class SaveCheckpoint(NamedTuple):
    """Asks for a checkpoint's result, which is JSON text, to be committed."""

    task_id: int
    step: str
    name: str
    # Its place among the task's records.
    number: int
    value: str
    duration: float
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
    request_id: int = 0


CheckpointRequest = ReadCheckpoints | SaveCheckpoint | Wait
Request = ReadTask | ReadChildren | CountChildren | CheckpointRequest
