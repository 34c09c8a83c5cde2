"""Walks through the selected tasks in short statements, and applies the `payload` filter.

A payload is text that any program may have stored, and not every database can parse JSON without
failing on a bad row. So SQL only leaves out the rows whose text cannot match, and Python decides on
the rest. That also gives the same answer on every database.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import chain, islice
from time import monotonic
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Text,
    and_,
    bindparam,
    case,
    false,
    func,
    literal,
    null,
    or_,
    select,
    true,
)

from queued.domain.selection import Selection
from queued.payloads.keys import Condition, has_values
from queued.store.expressions import byte_length, is_too_large, position, unchecked
from queued.store.queries import search
from queued.store.session import Session
from queued.store.tables import q

# One statement covers so many ids and returns so many rows, at most.
_IDS_PER_STEP = 100_000
_ROWS_PER_STEP = 500

# Characters that JSON never needs to escape, and that encoders therefore write as they are.
_PLAIN = re.compile(r"[A-Za-z0-9_.,:@ -]+")
_LONGEST_HINT = 100
# Encoders write larger numbers with an exponent.
_LARGEST_PLAIN_NUMBER = 10**15
# These make `"order": 7}`, `"order":"7",` and `"order":7.0` all contain `order:7,`.
_NORMALIZING = {'"': "", " ": "", "\n": "", "\r": "", "\t": "", "}": ",", ".": ","}

_LOW = bindparam("low", type_=q.id.type)
_HIGH = bindparam("high", type_=q.id.type)
_BETWEEN = (q.id >= _LOW, q.id <= _HIGH)
_RANGE = select(
    select(func.min(q.id)).where(*_BETWEEN).scalar_subquery(),
    select(func.max(q.id)).where(*_BETWEEN).scalar_subquery(),
)
_LARGEST_ID = 2**63 - 1
# A step reads its long payloads one at a time, since all of them together can take gigabytes.
_IS_LONG = byte_length(q.payload) > 64 * 1024
_SHORT_PAYLOAD = case((~_IS_LONG, unchecked(q.payload)))
_PAYLOAD = select(q.payload).where(q.id == bindparam("task", type_=q.id.type))


class Step(NamedTuple):
    """Holds the matching ids that one statement found, and the id up to which it has looked."""

    ids: list[int]
    # None once there is nothing left to look at.
    reached: int | None


def steps(
    session: Session,
    selection: Selection,
    *also: ColumnElement[bool],
    newest_first: bool = False,
) -> Iterator[Step]:
    """Search step by step, in order of id. Tasks that are added meanwhile are left out.

    No statement is open between two steps, so a caller stops the search by not asking for more.
    """
    wanted = selection.payload or ()
    query = (
        select(q.id, _SHORT_PAYLOAD if wanted else null(), _IS_LONG if wanted else null())
        .where(*_BETWEEN, *also, *search.conditions(replace(selection, payload=None)))
        .where(_may_have(wanted))
        .order_by(q.id.desc() if newest_first else q.id)
        .limit(_ROWS_PER_STEP)
    )
    ends = selection.ids or (selection.after or 0, selection.before or _LARGEST_ID)
    low, high = session.rows(_RANGE, low=min(ends), high=max(ends))[0]
    while low is not None:
        width = min(high - low, _IDS_PER_STEP - 1)
        start, end = (high - width, high) if newest_first else (low, low + width)
        rows = session.rows(query, low=start, high=end)
        ids = [
            id_
            for id_, short, is_long in rows
            if not wanted or has_values(_payload(session, id_) if is_long else short, wanted)
        ]
        is_full = len(rows) == _ROWS_PER_STEP
        reached = rows[-1][0] if is_full else start if newest_first else end
        low, high = (low, reached - 1) if newest_first else (reached + 1, high)
        if low > high:
            low = None
        elif not is_full:  # Ids can have wide gaps.
            low, high = session.rows(_RANGE, low=low, high=high)[0]
        yield Step(ids, None if low is None else reached)


def matching_ids(
    session: Session, selection: Selection, *also: ColumnElement[bool], newest_first: bool = False
) -> Iterator[int]:
    found = steps(session, selection, *also, newest_first=newest_first)
    return chain.from_iterable(step.ids for step in found)


def without_payload(
    session: Session,
    selection: Selection,
    *also: ColumnElement[bool],
    limit: int | None = None,
    newest_first: bool = False,
) -> Selection:
    """Replace a `payload` filter with the ids that it selects, so that plain SQL can go on."""
    if selection.payload is None:
        return selection
    found = matching_ids(session, selection, *also, newest_first=newest_first)
    return replace(selection, ids=tuple(islice(found, limit)), payload=None)


def search_within(
    session: Session, selection: Selection, seconds: float, limit: int, *, newest_first: bool
) -> tuple[Selection, int | None]:
    """Replace a `payload` filter with the ids that it selects in about so many seconds.

    It also returns the id up to which it has looked, if the time ran out.
    """
    if selection.payload is None:
        return selection, None
    give_up = monotonic() + seconds
    ids: list[int] = []
    reached = None
    for step in steps(session, selection, newest_first=newest_first):
        ids += step.ids
        reached = step.reached if len(ids) < limit else None
        if reached is None or monotonic() >= give_up:
            break
    return replace(selection, ids=tuple(ids), payload=None), reached


def count(session: Session, selection: Selection) -> int:
    if selection.payload is None:
        return search.count(session, selection)
    return sum(len(step.ids) for step in steps(session, selection))


def _payload(session: Session, task_id: int) -> str | None:
    payload: str | None = session.value(_PAYLOAD, task=task_id)
    return payload


def _may_have(conditions: Sequence[Condition]) -> ColumnElement[bool]:
    """Build a test of the payload's text that every matching task passes, and few others."""
    hints = [or_(*dict(_hints(key, value) for value in each).values()) for key, each in conditions]
    if not hints:
        return true()
    escapes_plain_text = or_(*(_contains(q.payload, f"\\u00{digit}") for digit in "234567"))
    may_have = or_(and_(*hints), _contains(q.payload, "\\u00") & escapes_plain_text)
    # Outside a condition, some databases work out both sides of every AND and OR.
    return case((is_too_large(q.payload), false()), (may_have, true()), else_=false())


def _hints(key: str, value: object) -> tuple[object, ColumnElement[bool]]:
    """Return a test for one value, and a key under which equal tests are one.

    The cheap test for the value's text comes first. That for the key beside it sorts out the many
    rows that contain a short value such as 7 by chance.
    """
    name = key.rpartition(".")[2]
    name = name if _is_plain(name) and not name.isdigit() else ""
    text = _spelling(value)
    parts = _PLAIN.findall(text or "")
    part = max(parts, key=len, default=name)[:_LONGEST_HINT]
    test = _contains(q.payload, part) if part else true()
    if not (name and text and _is_plain(text)):
        return (part, None), test
    pair = f"{name}:{text},"
    normalized: Any = q.payload
    for old, new in _NORMALIZING.items():
        pair = pair.replace(old, new)
        normalized = func.replace(normalized, literal(old, Text), literal(new, Text))
    return (part, pair), test & _contains(normalized, pair)


def _spelling(value: object) -> str | None:
    """Return the text that stands for a value in a payload, unless it has many spellings."""
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, int | Decimal) and -_LARGEST_PLAIN_NUMBER < value < _LARGEST_PLAIN_NUMBER:
        return str(int(value)) if value == int(value) else None
    return None


def _is_plain(text: str) -> bool:
    return len(text) <= _LONGEST_HINT and bool(_PLAIN.fullmatch(text))


def _contains(text: Any, part: str) -> ColumnElement[bool]:
    found: ColumnElement[bool] = position(text, literal(part, Text)) > 0
    return found
