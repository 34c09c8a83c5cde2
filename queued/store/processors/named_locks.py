"""Lets one processor at a time do a job, through a named lock that expires unless renewed."""

from sqlalchemy import Double, Text, bindparam, cast, delete, func, literal_column, update

from queued.domain.message import ID_LENGTH
from queued.store.backends.portable import Upsert
from queued.store.expressions import clock, to_epoch
from queued.store.session import Session
from queued.store.tables import settings

TTL_SECONDS = 3

# A lock is a row of the settings, whose value is the holder's token and then when it was taken.
_NAME = bindparam("lock", type_=Text)
_TOKEN = bindparam("token", type_=Text)
_IS_MINE = (
    func.substr(settings.c.value, literal_column("1"), literal_column(f"{ID_LENGTH}")) == _TOKEN
)
_TAKEN_AT = cast(func.substr(settings.c.value, literal_column(f"{ID_LENGTH + 1}")), Double)
# In either direction, so that a clock that steps back does not prolong a lock.
_HAS_EXPIRED = func.abs(to_epoch(clock()) - _TAKEN_AT) > TTL_SECONDS
_RELEASE = delete(settings).where(settings.c.name == _NAME, _IS_MINE)
_VALUE = _TOKEN + cast(to_epoch(clock()), Text)
_RENEW = update(settings).where(settings.c.name == _NAME, _IS_MINE | _HAS_EXPIRED)
_TAKE = Upsert(settings, {"name": _NAME, "value": _VALUE}, _RENEW.values(value=_VALUE))


def take(session: Session, name: str, token: str) -> bool:
    """Take or renew the lock, for `TTL_SECONDS`. Returns False while another token has it."""
    return session.backend.upsert(session, _TAKE, lock=f"duty:{name}", token=token)


def release(session: Session, name: str, token: str) -> None:
    session.run(_RELEASE, lock=f"duty:{name}", token=token)
