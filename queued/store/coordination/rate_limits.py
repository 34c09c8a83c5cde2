"""Stores the recent starts of each rate limit, which all processors share."""

import json

from sqlalchemy import bindparam, select, update

from queued.model.rate import StartLog
from queued.store.backends.base import Upsert
from queued.store.session import Session
from queued.store.tables import limits

_READ = select(limits.c.starts).where(limits.c.name == bindparam("limit"))
_LOCK = _READ.with_for_update()
_WRITE = (
    update(limits).where(limits.c.name == bindparam("limit")).values(starts=bindparam("starts"))
)
_CREATE = Upsert(limits, {"name": bindparam("limit"), "starts": "[]"})


def read(session: Session, limit: str) -> StartLog:
    return _starts(session.value(_READ, limit=limit) or "[]")


def lock(session: Session, limit: str) -> StartLog:
    """Read a limit's starts, and keep other processors from them until the commit."""
    while (stored := session.value(_LOCK, limit=limit)) is None:
        session.backend.upsert(session, _CREATE, limit=limit)
    return _starts(stored)


def write(session: Session, limit: str, starts: StartLog) -> None:
    session.run(_WRITE, limit=limit, starts=json.dumps(starts))


def _starts(stored: str) -> StartLog:
    return [(at, count) for at, count in json.loads(stored)]
