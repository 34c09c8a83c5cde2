"""Keeps small texts by key, in `queue_settings`.

Every release has that table, and passes the keys that it does not know. So what is kept here needs
no upgrade of the tables.
"""

from collections.abc import Iterable

from sqlalchemy import bindparam, delete, select, update

from queued.store.backends.portable import Upsert
from queued.store.expressions import in_list, json_list
from queued.store.session import Session
from queued.store.tables import settings

_HAS_KEY = settings.c.name == bindparam("key")
_READ = select(settings.c.value).where(_HAS_KEY)
_READ_MANY = select(settings.c.name, settings.c.value).where(in_list(settings.c.name, "keys"))
_READ_PREFIXED = select(settings.c.value).where(settings.c.name.like(bindparam("pattern")))
_WRITE = Upsert(
    settings,
    {"name": bindparam("key"), "value": bindparam("text")},
    update(settings).where(_HAS_KEY).values(value=bindparam("text")),
)
_REMOVE = delete(settings).where(_HAS_KEY)


def read(session: Session, key: str) -> str | None:
    text: str | None = session.value(_READ, key=key)
    return text


def read_many(session: Session, keys: Iterable[str]) -> dict[str, str]:
    """Return the text of each of the keys that has one."""
    return dict(session.rows(_READ_MANY, keys=json_list(keys)))


def read_prefixed(session: Session, prefix: str) -> list[str]:
    """Return the texts whose keys begin with a prefix, which has no wildcard of LIKE."""
    return session.values(_READ_PREFIXED, pattern=f"{prefix}%")


def write(session: Session, key: str, text: str) -> None:
    session.backend.upsert(session, _WRITE, key=key, text=text)


def remove(session: Session, key: str) -> None:
    session.run(_REMOVE, key=key)
