"""Carries requests to reload to processors, and their answers back.

Each is a row of `queue_settings`, with one side that writes it. Requests are numbered, so an answer
to an earlier one is never mistaken for that to a later.
"""

import json
from typing import NamedTuple

from queued.store import key_values
from queued.store.session import Session


class Answer(NamedTuple):
    """Says how far a processor has got with a request: loading, reloaded or refused."""

    number: int = 0
    state: str = "loading"
    reason: str | None = None


def ask(session: Session, processor_id: int) -> int:
    """Ask a processor to reload, and return the request's number. It needs a transaction."""
    session.backend.lock_name(session, "reload")
    number = latest_request(session, processor_id) + 1
    key_values.write(session, f"reload:{processor_id}", str(number))
    return number


def latest_request(session: Session, processor_id: int) -> int:
    return int(key_values.read(session, f"reload:{processor_id}") or 0)


def answer(session: Session, processor_id: int, given: Answer) -> None:
    key_values.write(session, f"reloaded:{processor_id}", json.dumps(given))


def latest_answer(session: Session, processor_id: int) -> Answer:
    return Answer(*json.loads(key_values.read(session, f"reloaded:{processor_id}") or "[]"))


def forget(session: Session, processor_id: int) -> None:
    key_values.remove(session, f"reload:{processor_id}")
    key_values.remove(session, f"reloaded:{processor_id}")
