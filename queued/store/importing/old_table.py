"""Decides which column of another queue's table is which, and converts that table's rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, tzinfo
from typing import Any

from queued.domain.new_task import NewTask, check_timeout
from queued.domain.task import Status
from queued.errors import InvalidInput, suggest
from queued.parsing.times import parse_instant
from queued.payloads.values import (
    NotJson,
    as_text,
    check_integer,
    check_name,
    load_object,
    storable,
)

# Each layout gives, for each of our columns, its name in the old table.
_FLAT = {
    name: name for name in ("id", "model", "status", "run_category", "payload", "number_of_trials")
}
_TREES = {
    "id": "id",
    "parent_id": "parent_id",
    "run_category": "queue_group",
    "status": "status",
    "processor_id": "processor_id",
    "created": "created",
    "first_processed": "first_processed",
    "last_processed": "last_processed",
    "number_of_trials": "times_executed",
    "max_executions": "max_executions",
    "deadline": "timeout",
    "executed": "executed",
    "child_failed": "child_failed",
    "break_on_child_fail": "break_on_child_fail",
    "model": "task_worker_class",
    "meta_data": "meta_data",
}
IMPORTABLE = tuple({**_FLAT, **_TREES, "priority": "", "run_at": "", "timeout": ""})
DOCUMENTS = ("payload", "meta_data")
_REQUIRED = ("id", "model", "status")
_HISTORY = ("created", "first_processed", "last_processed")

_STATUSES = {status.lower(): status for status in Status} | {
    "done": Status.COMPLETE,
    "failed": Status.ERROR,
}
_SERIALIZED = re.compile(r"[aOCsibd]:[\d-]|N;$")
# MySQL can store this in place of NULL.
_ZERO_DATE = "0000-00-00"


def match_columns(table: str, present: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    """Return the old table's column for each of ours. An empty name in `given` leaves one out."""
    spelling = {name.lower(): name for name in present}
    chosen = {}
    for ours, theirs in given.items():
        if ours not in IMPORTABLE:
            remedy = suggest(ours, IMPORTABLE) or f"; OURS is one of {', '.join(IMPORTABLE)}"
            raise InvalidInput(f'--column OURS=THEIRS: "{ours}" cannot be imported{remedy}')
        if theirs and theirs.lower() not in spelling:
            remedy = suggest(theirs, present) or f"; its columns are {', '.join(present)}"
            raise InvalidInput(f'{table} has no column "{theirs}"{remedy}')
        chosen[ours] = theirs if theirs in present else spelling.get(theirs.lower(), "")
    is_known = any(spelling.keys() >= set(layout.values()) for layout in (_FLAT, _TREES))
    if not (given or is_known):
        raise InvalidInput(
            f"{table} has neither of the known layouts: its columns are {', '.join(present)}; say "
            "which is which, as in --column model=class --column payload=data"
        )
    # Elsewhere "timeout" could be an instant or seconds, so it is read only if that is said.
    has_deadline = "task_worker_class" in spelling
    for ours in IMPORTABLE:
        for name in ours, _TREES.get(ours, ours):
            is_clear = name != "timeout" or (ours == "deadline" and has_deadline)
            is_free = ours in _REQUIRED or spelling.get(name) not in chosen.values()
            if is_clear and is_free and name in spelling:
                chosen.setdefault(ours, spelling[name])
    for ours in _REQUIRED:
        if not chosen.get(ours) and not (ours == "status" and ours in given):
            raise InvalidInput(
                f"no column of {table} is known to hold the {ours}; give --column {ours}=THEIRS, "
                f"with one of {', '.join(present)}"
            )
    return {ours: theirs for ours, theirs in chosen.items() if theirs}


def read_status(value: object) -> Status:
    if status := _STATUSES.get(str(as_text(value)).strip().lower()):
        return status
    raise InvalidInput(
        f"the status {value!r:.40} is unknown; change it to pending, processing, done or failed"
    )


class RowReader:
    """Converts the values of an old row to those of a new task."""

    def __init__(self, columns: Mapping[str, str], zone: tzinfo | None) -> None:
        """`zone` is that of the instants that state none."""
        self._columns = columns
        self._zone = zone
        self._readers: dict[str, Callable[[Any, str], Any]] = {
            "model": _name,
            "run_category": _name,
            "processor_id": lambda value, _: storable(str(value)),
            "number_of_trials": _count,
            "max_executions": _count,
            "priority": lambda value, what: check_integer(_integer(value), what),
            "timeout": lambda value, what: check_timeout(str(value), what) if value else None,
            **dict.fromkeys(DOCUMENTS, _document),
            **dict.fromkeys(("executed", "child_failed", "break_on_child_fail"), _flag),
        }

    def read(self, row: Mapping[str, Any]) -> NewTask:
        """Return the columns that have a value, given a row by our names. No id is among them."""
        task = {}
        for ours, stored in row.items():
            value = as_text(stored)
            if ours in ("id", "parent_id", "status") or (value in (None, "") and ours != "model"):
                continue
            if reader := self._readers.get(ours):
                task[ours] = reader(value, self._columns[ours])
            else:
                task[ours] = self._instant(value, ours)
        return {name: value for name, value in task.items() if value is not None}

    def _instant(self, value: Any, ours: str) -> float | None:
        what = self._columns[ours]
        if value == 0 or (isinstance(value, str) and value.startswith(_ZERO_DATE)):
            return None
        try:
            instant = _as_datetime(value)
            if instant.tzinfo is not None:
                return parse_instant(instant).timestamp()
            if zone := self._zone:
                # Where the clocks change, a time has two readings. The later is the safer.
                readings = (parse_instant(instant.replace(fold=fold), zone) for fold in (0, 1))
                return max(reading.timestamp() for reading in readings)
        except (InvalidInput, OverflowError, ValueError):
            raise InvalidInput(
                f'{what} is "{value!s:.40}", which is not a time from 1970 to 9998; '
                "correct it, or set it to NULL"
            ) from None
        if ours in _HISTORY:
            return None
        raise InvalidInput(
            f'{what} is "{value}", in no stated zone; give PHP\'s date.timezone as --timezone, '
            "such as UTC or Europe/Paris"
        )


def _as_datetime(value: Any) -> datetime:
    if isinstance(value, int | float):
        return datetime.fromtimestamp(value, UTC)
    return value if isinstance(value, datetime) else datetime.fromisoformat(str(value).strip())


def _integer(value: Any) -> Any:
    """Return a whole number as an int, whatever the column's type, and anything else as it is."""
    return int(str(value)) if re.fullmatch(r"-?\d{1,19}", str(value)) else value


def _count(value: Any, what: str) -> int:
    return check_integer(_integer(value), what, minimum=0)


def _name(value: Any, what: str) -> str:
    return check_name(str(value) if isinstance(value, int) else value, what)


def _flag(value: Any, what: str) -> bool:
    # A BIT column gives one byte.
    number = ord(value) if value in ("\0", "\1") else _integer(value)
    if number not in (0, 1):
        raise InvalidInput(f"{what} must be 0 or 1, not {value!r:.40}")
    return bool(number)


def _document(value: Any, what: str) -> str | None:
    """Check a payload or meta_data, and keep its text, so that no number is rounded."""
    text = str(value).removeprefix("\ufeff").strip()
    if text in ("", "null"):
        return None
    if _SERIALIZED.match(text):
        raise InvalidInput(
            f"{what} was written by serialize(); rewrite it with json_encode(unserialize(...))"
        )
    try:
        load_object(text, what)
    except NotJson as error:
        raise InvalidInput(f"{error}; correct it") from None
    return text
