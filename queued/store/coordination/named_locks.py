"""Short turns at a chore that only one processor should do at a time."""

from sqlalchemy import (
    Double,
    Text,
    bindparam,
    cast,
    delete,
    func,
    literal_column,
    update,
)

from queued.model.message import ID_LENGTH
from queued.store.backends.base import Upsert
from queued.store.expressions import clock, to_epoch
from queued.store.session import Session
from queued.store.tables import settings

TTL_SECONDS = 3

# A duty is a row of the settings, whose value is the holder's token and then when it was taken.
_NAME, _TOKEN = bindparam("duty", type_=Text), bindparam("token", type_=Text)
_IS_MINE = (
    func.substr(settings.c.value, literal_column("1"), literal_column(f"{ID_LENGTH}")) == _TOKEN
)
_TAKEN_AT = cast(func.substr(settings.c.value, literal_column(f"{ID_LENGTH + 1}")), Double)
# Either way, so that a clock that steps back prolongs no turn.
_HAS_LAPSED = func.abs(to_epoch(clock()) - _TAKEN_AT) > TTL_SECONDS
_RELEASE = delete(settings).where(settings.c.name == _NAME, _IS_MINE)
_VALUE = _TOKEN + cast(to_epoch(clock()), Text)
_RENEW = update(settings).where(settings.c.name == _NAME, _IS_MINE | _HAS_LAPSED)
_TAKE = Upsert(settings, {"name": _NAME, "value": _VALUE}, _RENEW.values(value=_VALUE))


def take(session: Session, duty: str, token: str) -> bool:
    """Take or renew it, for `LAPSE` seconds. False while it is another's."""
    return session.backend.upsert(session, _TAKE, duty=f"duty:{duty}", token=token)


def release(session: Session, duty: str, token: str) -> None:
    session.run(_RELEASE, duty=f"duty:{duty}", token=token)
