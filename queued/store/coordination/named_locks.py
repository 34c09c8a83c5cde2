"""Short turns at a chore that only one processor should do at a time."""

from functools import cache

from sqlalchemy import ClauseElement, Double, Text, bindparam, cast, delete, func, literal_column

from queued.model.message import ID_LENGTH
from queued.store.expressions import clock, to_epoch, upsert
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


@cache
def _take(is_postgres: bool) -> ClauseElement:
    value = _TOKEN + cast(to_epoch(clock()), Text)
    statement: ClauseElement = (
        upsert(is_postgres, settings)
        .values(name=_NAME, value=value)
        .on_conflict_do_update(
            index_elements=["name"], set_={"value": value}, where=_IS_MINE | _HAS_LAPSED
        )
    )
    return statement


def take(session: Session, duty: str, token: str) -> bool:
    """Take or renew it, for `LAPSE` seconds. False while it is another's."""
    return bool(session.run(_take(session.is_postgres), duty=f"duty:{duty}", token=token))


def release(session: Session, duty: str, token: str) -> None:
    session.run(_RELEASE, duty=f"duty:{duty}", token=token)
