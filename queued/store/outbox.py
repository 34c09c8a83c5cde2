"""Keeps the messages that wait for the broker.

Each is stored in the same transaction as the change that it reports.
"""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import groupby
from typing import NamedTuple

from sqlalchemy import Integer, bindparam, case, delete, func, insert, literal_column, select

from queued.model.message import ROUTING_KEYS, Message, new_ids
from queued.store.expressions import byte_length, in_list, json_list
from queued.store.session import Session
from queued.store.tables import outbox

__all__ = ["ROUTING_KEYS", "Event", "add", "add_events", "count_unsent"]

_INLINE_BYTES = 4096
_BATCH_BYTES = 4 * 1024 * 1024

_ADD = insert(outbox).values({name: bindparam(name) for name in Message._fields})
_TRACED_COLUMNS = (*Message._fields, "headers")
_ADD_TRACED = insert(outbox).values({name: bindparam(name) for name in _TRACED_COLUMNS})
_COUNT = select(func.count()).select_from(outbox)
_FIRST_ID = select(func.min(outbox.c.id))
_LAST_ID = select(func.max(outbox.c.id))
_SMALL_BODY = case(
    (byte_length(outbox.c.body) <= literal_column(str(_INLINE_BYTES), Integer), outbox.c.body)
)
_OLDEST = (
    select(outbox.c.id, outbox.c.message_id, outbox.c.routing_key, _SMALL_BODY, outbox.c.headers)
    .order_by(outbox.c.id)
    .limit(bindparam("count", type_=Integer))
)
_BODY = select(outbox.c.body).where(outbox.c.id == bindparam("row"))
_REMOVE = delete(outbox).where(in_list(outbox.c.id, "ids"))


class Event(NamedTuple):
    """Describes a change of a task's status, for subscribers."""

    id: int
    model: str
    run_category: str
    status: str
    number_of_trials: int
    final: bool
    error_type: str | None


class Unsent(NamedTuple):
    """Holds a message that the broker has not confirmed yet."""

    id: int
    message_id: str
    routing_key: str
    body: str
    # The trace context, as JSON.
    headers: str | None = None


def add(session: Session, messages: Iterable[tuple[str, ...]]) -> None:
    """Store messages, each given as its id, routing key and body, and its headers if traced."""
    for width, alike in groupby(messages, len):
        statement = _ADD_TRACED if width == len(_TRACED_COLUMNS) else _ADD
        session.run_many(
            statement, (dict(zip(_TRACED_COLUMNS, each, strict=False)) for each in alike)
        )


def add_events(session: Session, events: Iterable[Event], now: float) -> None:
    """Store one message per event."""
    events = list(events)
    time = datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds")
    keys = (ROUTING_KEYS[event.status] for event in events)
    bodies = (json.dumps({**event._asdict(), "time": time}) for event in events)
    add(session, zip(new_ids(len(events)), keys, bodies, strict=True))


def count_unsent(session: Session) -> int:
    return int(session.value(_COUNT))


def first_id(session: Session) -> int | None:
    id_: int | None = session.value(_FIRST_ID)
    return id_


def last_id(session: Session) -> int:
    return int(session.value(_LAST_ID) or 0)


def oldest(session: Session, count: int) -> list[Unsent]:
    """Read up to `count` messages, and fewer if they are large."""
    batch = []
    size = 0
    for id_, message_id, routing_key, body, headers in session.rows(_OLDEST, count=count):
        body = body or session.value(_BODY, row=id_)
        batch.append(Unsent(id_, message_id, routing_key, body, headers))
        size += len(body)
        if size >= _BATCH_BYTES:
            break
    return batch


def remove(session: Session, ids: Iterable[int]) -> None:
    session.run(_REMOVE, ids=json_list(ids))
