"""Says why a task or a category cannot start. The decisions here are pure functions.

A *wait* belongs to a task: its `run_at`, and the `wait_reason` that was stored with it. A *block*
belongs to a category: a gate has refused its first task. The function that refuses also gives the
words, and the processor stores them, so a report only has to read them.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from queued.domain.execution import TaskRow
from queued.parsing.patterns import matches

# `wait_reason` is this, "sleep" or "signal". A delay or a snooze has none, and a retry its status.
DEBOUNCED: Final = "debounced"

PAUSED: Final = "paused"
HELD: Final = "held"
UNKNOWN_SERVICE: Final = "unknown_service"
LOCKED: Final = "locked"
NO_PROCESSOR: Final = "no_processor"
CHUNK: Final = "chunk"
RATE_LIMIT: Final = "rate_limit"
RUNNING_LIMIT: Final = "running_limit"
# A snooze has closed the limit. Users are told RATE_LIMIT.
CLOSED_LIMIT: Final = "closed_limit"
# Every processor would decide the same, so these may hide a category from all searches.
PARKING_REASONS: Final = frozenset({PAUSED, HELD, RATE_LIMIT, RUNNING_LIMIT, CLOSED_LIMIT})

# What the task that holds a category must do for it to move on, by its `on_error`.
END_OF_HOLD = {
    "hold": "succeeds or is cancelled",
    "wait": "succeeds, fails for good or is cancelled",
}


class Block(NamedTuple):
    """Says why a category cannot start its next task."""

    reason: str
    # If `until` is set, the words lead up to that time.
    message: str
    # The task at which the category has stopped: its first, or the one that holds it.
    task_id: int
    # When time alone ends the block, on the database's clock.
    until: float | None = None
    # The allowance in whose line the category waits.
    allowance: str | None = None


class Holder(NamedTuple):
    """Describes a task that has failed or snoozed, and is marked as holding its category."""

    row: TaskRow
    run_at: float | None
    can_start: bool
    # The holders that come next and can start too. They may share its chunk.
    followers: Sequence[TaskRow] = ()


class UnknownService(NamedTuple):
    """Says when a processor first met a model that it did not know, and how long tasks wait."""

    since: float
    seconds: float


def pause_block(pattern: str, task_id: int) -> Block:
    return Block(PAUSED, f'"{pattern}" is paused; `queue resume` lifts that', task_id)


def hold_block(holder: Holder, on_error: str) -> Block:
    """Return the block that a holder is to the other tasks of its category."""
    task_id = holder.row.id
    message = f"held by task {task_id}, until that {END_OF_HOLD[on_error]}"
    if on_error == "wait" and holder.run_at:
        return Block(HELD, f"{message}; its next trial is at", task_id, holder.run_at)
    return Block(HELD, message, task_id)


def unknown_service_block(row: TaskRow, unknown: UnknownService, now: float) -> Block | None:
    """Leave a task to a processor that knows its service. One that was tried does not wait anew."""
    began = unknown.since if row.number_of_trials else max(unknown.since, row.due)
    if began + unknown.seconds <= now:
        return None
    message = f'no processor knows "{row.model}" yet; it waits for one until'
    return Block(UNKNOWN_SERVICE, message, row.id, began + unknown.seconds)


def may_run_on(processor_name: str, patterns: Sequence[str]) -> bool:
    """Tell whether a service with these `processors` may run on a processor."""
    return not patterns or any(matches(pattern, processor_name) for pattern in patterns)


def processor_block(row_id: int, model: str, patterns: Sequence[str]) -> Block:
    names = " or ".join(f'"{pattern}"' for pattern in patterns)
    return Block(NO_PROCESSOR, f'"{model}" runs only on a processor named {names}', row_id)


def chunk_block(row: TaskRow, size: int, until: float) -> Block:
    message = f'waiting for {size:,} tasks of "{row.model}" to fill a chunk, at most until'
    return Block(CHUNK, message, row.id, until)


def lock_block(task_id: int) -> Block:
    message = f"another transaction keeps task {task_id} locked; commit it or roll it back"
    return Block(LOCKED, message, task_id)
