"""Keeps the queue's two documents in `queue_settings`: the rules, and the finished count."""

from sqlalchemy import bindparam, delete, select, update

from queued.store.backends.portable import Upsert
from queued.store.session import Session
from queued.store.tables import settings

_HAS_KEY = settings.c.name == bindparam("key")
_READ = select(settings.c.value).where(_HAS_KEY)
_WRITE = Upsert(
    settings,
    {"name": bindparam("key"), "value": bindparam("text")},
    update(settings).where(_HAS_KEY).values(value=bindparam("text")),
)
_REMOVE = delete(settings).where(_HAS_KEY)


def read(session: Session, key: str) -> str | None:
    text: str | None = session.value(_READ, key=key)
    return text


def write(session: Session, key: str, text: str) -> None:
    session.backend.upsert(session, _WRITE, key=key, text=text)


def remove(session: Session, key: str) -> None:
    session.run(_REMOVE, key=key)
