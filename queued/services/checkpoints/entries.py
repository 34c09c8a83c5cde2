"""Describes one use of a checkpoint, a sleep, a wait or a call, and checks what it was given."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from time import monotonic
from typing import Any

from queued.domain.checkpoints import CANCELLED, Key, Note, Record
from queued.domain.requests import Call, Wait
from queued.errors import InvalidInput
from queued.parsing.times import parse_duration, parse_instant
from queued.services.payloads import Reader, read_plain


@dataclass(eq=False)
class Entry:
    """Follows one use from its beginning until the service is told of its end."""

    key: Key
    kind: str
    # The thread or the asyncio task that uses it.
    caller: Any
    # Makes what the service gets from a record that is over, or raises it.
    read: Callable[[Record], Any]
    number: int = 0
    record: Record | None = None
    # Of a sleep, a wait or a call: how to ask about it.
    request: Wait | Call | None = None
    # Of a checkpoint: how its function's return type reads a result.
    result_reader: Reader = read_plain
    # It is inside another checkpoint's function.
    is_nested: bool = False
    began: float = field(default_factory=monotonic)
    # What the service is given instead of a value, and the note that says so.
    raised: BaseException | None = None
    note: Note | None = None
    # It was cancelled because the service's own coroutine was.
    is_stopped: bool = False
    # It has failed, and the code that was told so has gone on to another record.
    was_followed: bool = False

    @property
    def name(self) -> str:
        return self.key[1]

    @property
    def is_over(self) -> bool:
        return self.record is not None and self.record.is_over and not self.was_cancelled

    @property
    def was_cancelled(self) -> bool:
        """Tell whether an earlier run has cancelled it, as this one will probably do."""
        return self.record is not None and self.record.error == CANCELLED

    @property
    def ended(self) -> int | None:
        return self.record.ended if self.record else None


def seconds_or_instant(limit: Any) -> tuple[float | None, float | None]:
    """Read how long a sleep or a wait lasts. A length below zero is over, as a past instant is."""
    if isinstance(limit, date):
        return None, parse_instant(limit).timestamp()
    seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
    if isinstance(seconds, int | float) and seconds < 0:
        return 0.0, None
    try:
        return parse_duration(limit), None
    except InvalidInput:
        has_year = isinstance(limit, str) and limit.strip()[:4].isdigit() and "-" in limit
        if not has_year:
            raise
    return None, parse_instant(limit).timestamp()


def ending_failures(failures: Sequence[Entry], error: BaseException) -> list[Entry]:
    """Return the failures that an error has come from, and those that followed in its wake."""
    members, origins = list(_members(error)), _origins(error)
    is_stop = type(error).__name__ == "CancelledError"

    def is_cause(entry: Entry) -> bool:
        errors = members if entry.was_followed else origins
        return (is_stop and entry.is_stopped) or any(entry.raised is each for each in errors)

    first = next((n for n, each in enumerate(failures) if is_cause(each)), len(failures))
    return [each for each in failures[first:] if is_cause(each) or _has_ended_caller(each)]


def mark_followed(failures: Sequence[Entry], entry: Entry) -> None:
    """Mark the failures that the code which begins this entry has caught."""
    handled = _origins(sys.exception()) if failures else []
    for each in failures:
        knows = each.caller is entry.caller or any(each.raised is error for error in handled)
        each.was_followed |= knows and each.name != entry.name


def _origins(error: BaseException | None) -> list[BaseException]:
    """Return an error with all those that it groups, or that were being handled as it arose."""
    found: dict[int, BaseException] = {}
    unread = [error]
    while unread:
        if (each := unread.pop()) is not None and id(each) not in found:
            found[id(each)] = each
            unread += [each.__cause__, each.__context__, *_members(each)]
    return list(found.values())


def _members(error: BaseException) -> Iterator[BaseException]:
    yield error
    for each in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield from _members(each)


def _has_ended_caller(entry: Entry) -> bool:
    """Tell whether a failure has ended its asyncio task, so that nothing there has caught it."""
    caller = entry.caller
    if not (hasattr(caller, "exception") and caller.done()):
        return False
    return bool(caller.cancelled() or caller.exception() is entry.raised)
