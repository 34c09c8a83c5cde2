"""Messages that wait for the broker. Each is stored in the commit that makes it true."""

import json
import os
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import bindparam, func, insert, select

from queued.store.session import Session
from queued.store.tables import outbox

ROUTING_KEYS = {"Complete": "task.complete", "Error": "task.error", "Cancelled": "task.cancelled"}

_ADD = insert(outbox).values(
    {name: bindparam(name) for name in ("message_id", "routing_key", "body")}
)
_COUNT = select(func.count()).select_from(outbox)


class Event(NamedTuple):
    id: int
    model: str
    run_category: str
    status: str
    number_of_trials: int
    final: bool
    error_type: str | None


def add(session: Session, messages: Iterable[tuple[str, str, str]]) -> None:
    """Each message is its id, its routing key and its body."""
    rows = ({"message_id": id_, "routing_key": key, "body": body} for id_, key, body in messages)
    session.run_many(_ADD, rows)


def add_events(session: Session, events: Iterable[Event], now: float) -> None:
    time = {"time": datetime.fromtimestamp(now, UTC).isoformat()}
    add(
        session,
        (
            (os.urandom(16).hex(), ROUTING_KEYS[event.status], json.dumps(event._asdict() | time))
            for event in events
        ),
    )


def count_unsent(session: Session) -> int:
    return int(session.value(_COUNT))
