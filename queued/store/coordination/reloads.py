"""Carries requests to reload to processors, and their answers back.

Each is a row of `queue_settings`, with one side that writes it. Requests are numbered, so an answer
to an earlier one is never mistaken for that to a later.
"""

import json
from typing import NamedTuple

from sqlalchemy import bindparam, delete, select, update

from queued.store.backends.base import Upsert
from queued.store.expressions import in_list, json_list
from queued.store.session import Session
from queued.store.tables import settings

_NAMED = settings.c.name == bindparam("key")
_READ = select(settings.c.value).where(_NAMED)
_DELETE = delete(settings).where(in_list(settings.c.name, "keys"))
_WRITE = Upsert(
    settings,
    {"name": bindparam("key"), "value": bindparam("text")},
    update(settings).where(_NAMED).values(value=bindparam("text")),
)


class Answer(NamedTuple):
    """Says how far a processor has got with a request: loading, reloaded or refused."""

    number: int = 0
    state: str = "loading"
    reason: str | None = None


def ask(session: Session, processor_id: int) -> int:
    """Ask a processor to reload, and return the request's number. It needs a transaction."""
    session.backend.lock_name(session, "reload")
    number = latest_request(session, processor_id) + 1
    session.backend.upsert(session, _WRITE, key=f"reload:{processor_id}", text=str(number))
    return number


def latest_request(session: Session, processor_id: int) -> int:
    return int(session.value(_READ, key=f"reload:{processor_id}") or 0)


def answer(session: Session, processor_id: int, given: Answer) -> None:
    session.backend.upsert(session, _WRITE, key=f"reloaded:{processor_id}", text=json.dumps(given))


def latest_answer(session: Session, processor_id: int) -> Answer:
    return Answer(*json.loads(session.value(_READ, key=f"reloaded:{processor_id}") or "[]"))


def forget(session: Session, processor_id: int) -> None:
    session.run(_DELETE, keys=json_list([f"reload:{processor_id}", f"reloaded:{processor_id}"]))
