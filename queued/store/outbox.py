"""Keeps the messages that wait for the broker.

Each is stored in the same transaction as the change that it reports.
"""

import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import Integer, Text, bindparam, case, delete, func, insert, literal_column, select

from queued.domain.message import ID_LENGTH, ROUTING_KEYS, Message, new_ids
from queued.store.expressions import byte_length, elements, in_list, json_list
from queued.store.session import Session
from queued.store.tables import outbox

__all__ = ["ROUTING_KEYS", "Event", "add", "add_events", "count_unsent"]

_INLINE_BYTES = 4096
_BATCH_BYTES = 4 * 1024 * 1024
# This keeps a statement well within the size that a server accepts.
_EVENTS_PER_INSERT = 500

_ADD = insert(outbox).values({name: bindparam(name) for name in Message._fields})
_TRACED_COLUMNS = (*Message._fields, "headers")
_ADD_TRACED = insert(outbox).values({name: bindparam(name) for name in _TRACED_COLUMNS})
# Each element is a message's id, followed by its body.
_ELEMENT = elements("messages").c.value
_ADD_LISTED = insert(outbox).from_select(
    Message._fields,
    select(
        func.substr(_ELEMENT, literal_column("1"), literal_column(f"{ID_LENGTH}")),
        bindparam("key", type_=Text),
        func.substr(_ELEMENT, literal_column(f"{ID_LENGTH + 1}")),
    ),
)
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
    """Store one message per event, many to a statement. One each would slow a drain by a third."""
    time = datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds")
    for status, run in groupby(events, attrgetter("status")):
        bodies = _bodies(run, time)
        while chunk := list(islice(bodies, _EVENTS_PER_INSERT)):
            messages = (id_ + body for id_, body in zip(new_ids(len(chunk)), chunk, strict=True))
            session.run(_ADD_LISTED, key=ROUTING_KEYS[status], messages=json_list(messages))


def _bodies(events: Iterable[Event], time: str) -> Iterator[str]:
    """Encode events as JSON. Most of a batch's differ only in the id, so the rest is reused."""
    endings: dict[tuple[object, ...], str] = {}
    for event in events:
        rest = event[1:]
        if rest not in endings:
            fields = dict(zip(Event._fields[1:], rest, strict=True), time=time)
            endings[rest] = json.dumps(fields).removeprefix("{")
        yield f'{{"id": {event.id}, {endings[rest]}'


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
