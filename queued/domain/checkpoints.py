"""Defines what a task records so that later runs skip it: checkpoints, sleeps and waits."""

from typing import Final, NamedTuple

from queued.domain.execution import Outcome

# The kinds of record. The column `kind` stores them.
CHECKPOINT: Final = "checkpoint"
SLEEP: Final = "sleep"
SIGNAL: Final = "signal"

# Limits for one task. A run reads all of its records at once.
MAX_RECORDS = 100_000
MAX_RECORDED_BYTES = 64 * 1024 * 1024

# The `run_at` of a task that waits without a timeout: 9998-01-01, in seconds since 1970.
FOREVER = 253_339_228_800.0

# A record's phase, name and occurrence. The occurrence numbers the waits for one signal from 1.
# It is 0 for a checkpoint or a sleep, whose names must differ.
Key = tuple[str, str, int]


class Record(NamedTuple):
    """Holds what a run needs to know of a checkpoint, a sleep or a wait."""

    kind: str
    # False for a sleep or a wait that is still under way.
    is_over: bool
    # JSON text. It is None for a sleep, and for a wait that has timed out.
    value: str | None
    # When a sleep ends or a wait times out, on the database's clock.
    until: float | None = None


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
