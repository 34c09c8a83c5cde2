"""Defines what a task records for its later runs: checkpoints, waits, calls, undos."""

from typing import Any, Final, NamedTuple

from queued.domain.execution import Outcome

# The kinds of record. The column `kind` stores them.
CHECKPOINT: Final = "checkpoint"
SLEEP: Final = "sleep"
SIGNAL: Final = "signal"
CALL: Final = "call"
UNDO: Final = "undo"
# These suspend their task. `wait_reason` stores them too.
SUSPENDING: Final = (SLEEP, SIGNAL, CALL)

# The `role` of a child is CALL, UNDO, none for that of `add_child`, or this: its parent has since
# started again from the top.
FORMER: Final = "former"
# The `error` of a record that the workflow itself has cancelled. Any other describes an exception.
CANCELLED: Final = "cancelled"

# Limits for one task. A run reads all of its records at once.
MAX_RECORDS = 100_000
MAX_RECORDED_BYTES = 64 * 1024 * 1024

# The `run_at` of a task that waits without a timeout: 9998-01-01, in seconds since 1970.
FOREVER = 253_339_228_800.0

# A record's phase, name and occurrence. The occurrence numbers the waits for one signal from 1, and
# the failures of one checkpoint from -1 down. Otherwise it is 0, so those names must differ.
Key = tuple[str, str, int]


class Record(NamedTuple):
    """Holds what a run needs to know of a record."""

    kind: str
    # False for a sleep, a wait or a call that is still under way.
    is_over: bool
    # JSON text. It is None for a sleep, and for a wait that has timed out.
    value: str | None
    # When a sleep ends or a wait times out, on the database's clock.
    until: float | None = None
    # One count gives the order in which the workflow began its records and was told of their ends.
    number: int = 0
    ended: int | None = None
    # The value with its classes, if its JSON form would come back as something else. Of a record
    # that was cancelled: after how many seconds.
    typed: str | None = None
    error: str | None = None
    # When a sleep, a wait or a call came to be over.
    over_at: float | None = None
    # Of a call that is over: each child's `result` and `typed_result`, or its columns if it failed.
    results: list[Any] | None = None


class Note(NamedTuple):
    """Describes a record to store, or the end of a sleep, a wait or a call that is stored."""

    step: str
    name: str
    occurrence: int
    kind: str
    number: int
    ended: int | None = None
    value: str | None = None
    typed: str | None = None
    error: str | None = None
    duration: float = 0.0


class Suspended(BaseException):
    """Ends a run that sleeps or waits for a signal. `except Exception` lets it pass."""

    def __init__(self, where: str) -> None:
        super().__init__(where)
        # As in `Outcome.waits`. The first to end makes the task run again.
        self.waits: list[tuple[float, str, str]] = []


class Stopped(BaseException):
    """Ends a run at a checkpoint, because its task was cancelled or lost. It holds the outcome."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.error)
        self.outcome = outcome
