"""Describes a task as clients see it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import datetime
from enum import StrEnum
from typing import Any, Self

from queued.domain.execution import UNSTORABLE_RESULT
from queued.errors import InvalidInput, QueuedError
from queued.parsing.times import from_epoch
from queued.payloads.values import load_json, load_object


class Status(StrEnum):
    """Lists the values of the column `status`."""

    PENDING = "Pending"
    PROCESSING = "Processing"
    COMPLETE = "Complete"
    ERROR = "Error"
    CANCELLED = "Cancelled"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the status with that name, in any letter case."""
        try:
            return cls(str(text).strip().capitalize())
        except ValueError:
            raise InvalidInput(f'"{text}" is not a status; use {", ".join(cls)}') from None


def is_final(status: str, run_at: object) -> bool:
    return status in ("Complete", "Cancelled") or (status == "Error" and run_at is None)


@dataclass(frozen=True, slots=True)
class TaskRecord:
    """Holds a row of the `queue` table. JSON is decoded; text that is not valid JSON stays text."""

    id: int
    model: str
    status: Status
    run_category: str
    payload: Any
    meta_data: Any
    number_of_trials: int
    priority: int
    run_at: datetime | None
    max_executions: int | None
    timeout: float | None
    deadline: datetime | None
    unique_key: str | None
    parent_id: int | None
    executed: bool
    child_failed: bool
    break_on_child_fail: bool
    processor_id: str | None
    created: datetime
    first_processed: datetime | None
    last_processed: datetime | None
    finished: datetime | None
    result: Any
    error_type: str | None
    error: str | None

    @property
    def final(self) -> bool:
        """Tell whether it has ended, and no trial of it is to come."""
        return is_final(self.status, self.run_at)

    @property
    def result_lost(self) -> bool:
        """Tell whether it is Complete, but its result could not be stored. `error` says why."""
        return self.status == "Complete" and self.error_type == UNSTORABLE_RESULT

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        values = {name: row[name] for name in PUBLIC_COLUMNS}
        # SQLite keeps what another program bound as a BLOB.
        for name, value in values.items():
            if type(value) is bytes:
                values[name] = value.decode(errors="surrogateescape")
        values["status"] = Status(row["status"])
        for name in (
            "run_at",
            "deadline",
            "created",
            "first_processed",
            "last_processed",
            "finished",
        ):
            values[name] = from_epoch(row[name])
        for name in ("executed", "child_failed", "break_on_child_fail"):
            values[name] = bool(row[name])
        for name, load in ("payload", load_object), ("meta_data", load_object), ("result", _result):
            with suppress(InvalidInput):
                values[name] = load(values[name], name)
        return cls(**values)


def _result(text: str | None, what: str) -> Any:
    return None if text is None else load_json(text, what)


PUBLIC_COLUMNS = tuple(field.name for field in fields(TaskRecord))


@dataclass(frozen=True, slots=True)
class Trial:
    """Describes a failed or interrupted start. `step` is run, child_tasks_completed or cleanup."""

    trial: int
    step: str
    processor_id: str | None
    started: datetime | None
    ended: datetime
    error_type: str
    error: str


class TaskFailed(QueuedError):
    """The task that was waited for has no result to give. `.task` is its record."""

    def __init__(self, task: TaskRecord) -> None:
        super().__init__(task)
        self.task = task

    def __str__(self) -> str:
        endings = {"Cancelled": "was cancelled", "Complete": "is Complete, but has no result"}
        ending = endings.get(self.task.status, "failed")
        return f"task {self.task.id} {ending}: {self.task.error_type}: {self.task.error}"
