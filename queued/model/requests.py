"""Defines what a running task can ask the database about itself.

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


Request = ReadTask | ReadChildren | CountChildren
