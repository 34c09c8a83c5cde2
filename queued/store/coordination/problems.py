"""Stores the problems that processors publish, for `queue health` and the other reports.

Each processor's are one row of `queue_settings`, so they need no upgrade of the tables, and older
releases pass them by.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields

from sqlalchemy import bindparam, delete, select, update

from queued.model.reports import Problem
from queued.store.backends.base import Upsert
from queued.store.expressions import in_list, json_list
from queued.store.session import Session
from queued.store.tables import settings

MOST_PUBLISHED = 100

_NAMED = settings.c.name == bindparam("key")
_READ = select(settings.c.name, settings.c.value).where(in_list(settings.c.name, "keys"))
_DELETE = delete(settings).where(_NAMED)
_WRITE = Upsert(
    settings,
    {"name": bindparam("key"), "value": bindparam("problems")},
    update(settings).where(_NAMED).values(value=bindparam("problems")),
)


def publish(session: Session, processor_id: int, problems: Sequence[Problem]) -> None:
    """Replace a processor's problems."""
    if problems:
        text = json.dumps([asdict(problem) for problem in problems[:MOST_PUBLISHED]])
        session.backend.upsert(session, _WRITE, key=_key(processor_id), problems=text)
    else:
        session.run(_DELETE, key=_key(processor_id))


def read(session: Session, processor_ids: Iterable[int]) -> dict[int, list[Problem]]:
    """Return the problems of each of these processors."""
    keys = {processor_id: _key(processor_id) for processor_id in processor_ids}
    stored: dict[str, str] = dict(session.rows(_READ, keys=json_list(keys.values())))
    return {processor_id: _decode(stored.get(key, "[]")) for processor_id, key in keys.items()}


def _key(processor_id: int) -> str:
    return f"problems:{processor_id}"


def _decode(text: str) -> list[Problem]:
    names = [field.name for field in fields(Problem)]
    return [Problem(*map(each.get, names)) for each in json.loads(text)]
