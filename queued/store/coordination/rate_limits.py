"""The recent starts of each rate limit, shared by all processors."""

import json
from functools import cache

from sqlalchemy import ClauseElement, bindparam, select, update

from queued.model.rate import StartLog
from queued.store.expressions import upsert
from queued.store.session import Session
from queued.store.tables import limits

_READ = select(limits.c.starts).where(limits.c.name == bindparam("limit"))
_LOCK = _READ.with_for_update()
_WRITE = (
    update(limits).where(limits.c.name == bindparam("limit")).values(starts=bindparam("starts"))
)


@cache
def _create(is_postgres: bool) -> ClauseElement:
    statement: ClauseElement = (
        upsert(is_postgres, limits)
        .values(name=bindparam("limit"), starts="[]")
        .on_conflict_do_nothing()
    )
    return statement


def read(session: Session, limit: str) -> StartLog:
    return _starts(session.value(_READ, limit=limit) or "[]")


def lock(session: Session, limit: str) -> StartLog:
    while (stored := session.value(_LOCK, limit=limit)) is None:
        session.run(_create(session.is_postgres), limit=limit)
    return _starts(stored)


def write(session: Session, limit: str, starts: StartLog) -> None:
    session.run(_WRITE, limit=limit, starts=json.dumps(starts))


def _starts(stored: str) -> StartLog:
    return [(at, count) for at, count in json.loads(stored)]
