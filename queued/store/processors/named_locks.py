"""Lets one processor at a time do a job, through a named lock that expires unless renewed."""

from sqlalchemy import Text, bindparam, delete, func, update

from queued.store.backends.portable import Upsert
from queued.store.expressions import clock, to_epoch
from queued.store.session import Session
from queued.store.tables import locks

TTL_SECONDS = 3

_NAME, _TOKEN = bindparam("lock", type_=Text), bindparam("token", type_=Text)
_HELD = {"token": _TOKEN, "taken_at": to_epoch(clock())}
# In either direction, so that a clock that steps back does not prolong a lock.
_HAS_EXPIRED = func.abs(to_epoch(clock()) - locks.c.taken_at) > TTL_SECONDS
_RENEW = update(locks).where(locks.c.name == _NAME, (locks.c.token == _TOKEN) | _HAS_EXPIRED)
_TAKE = Upsert(locks, {"name": _NAME, **_HELD}, _RENEW.values(_HELD))
_RELEASE = delete(locks).where(locks.c.name == _NAME, locks.c.token == _TOKEN)


def take(session: Session, name: str, token: str) -> bool:
    """Take or renew the lock, for `TTL_SECONDS`. Returns False while another token has it."""
    return session.backend.upsert(session, _TAKE, lock=name, token=token)


def release(session: Session, name: str, token: str) -> None:
    session.run(_RELEASE, lock=name, token=token)
