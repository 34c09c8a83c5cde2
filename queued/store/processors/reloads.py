"""Carries requests to reload to processors, and their answers back.

Requests are numbered, so an answer to an earlier one is never mistaken for that to a later.
"""

from typing import Any, NamedTuple

from sqlalchemy import bindparam, delete, select, update

from queued.store.backends.portable import Upsert
from queued.store.session import Session
from queued.store.statements import PROCESSOR
from queued.store.tables import processors, reloads


class Answer(NamedTuple):
    """Says how far a processor has got with a request: loading, reloaded or refused."""

    number: int = 0
    state: str = "loading"
    refusal: str | None = None


_TO_PROCESSOR = reloads.c.holder == PROCESSOR
_COUNT_UP = update(reloads).where(_TO_PROCESSOR).values(number=reloads.c.number + 1)
_ASK = Upsert(reloads, {"holder": PROCESSOR, "number": bindparam("first", 1)}, _COUNT_UP)
_LATEST = select(reloads.c.number).where(_TO_PROCESSOR)
_FORGET = delete(reloads).where(_TO_PROCESSOR)
_COLUMNS: dict[Any, Any] = {
    processors.c[f"reload_{name}"]: bindparam(name) for name in Answer._fields
}
_ANSWER = update(processors).where(processors.c.id == PROCESSOR).values(_COLUMNS)
_READ_ANSWER = select(*_COLUMNS).where(processors.c.id == PROCESSOR, processors.c.reload_number > 0)


def ask(session: Session, processor_id: int) -> int:
    """Ask a processor to reload, and return the request's number. It needs a transaction."""
    session.backend.upsert(session, _ASK, processor=processor_id)
    return latest_request(session, processor_id)


def latest_request(session: Session, processor_id: int) -> int:
    return int(session.value(_LATEST, processor=processor_id) or 0)


def answer(session: Session, processor_id: int, given: Answer) -> None:
    session.run(_ANSWER, processor=processor_id, **given._asdict())


def latest_answer(session: Session, processor_id: int) -> Answer:
    return Answer(*session.row(_READ_ANSWER, processor=processor_id) or ())


def forget(session: Session, processor_id: int) -> None:
    session.run(_FORGET, processor=processor_id)
