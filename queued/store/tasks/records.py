"""Builds the statements on `queue_checkpoints` that every kind of record uses."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from sqlalchemy import Insert, and_, bindparam, delete

from queued.store.backends.base import Backend
from queued.store.expressions import in_list, json_list
from queued.store.session import Session
from queued.store.tables import checkpoints

c = checkpoints.c
KEY = ("task_id", "step", "name", "occurrence")
OF_TASKS = in_list(c.task_id, "ids")
HAS_KEY = and_(*(c[name] == bindparam(f"key_{name}", type_=c[name].type) for name in KEY))

_EMPTY = dict.fromkeys(c.keys())
_DELETE = delete(checkpoints).where(OF_TASKS)


def key_of(*parts: object) -> dict[str, object]:
    """Return the parameters of HAS_KEY."""
    return {f"key_{name}": part for name, part in zip(KEY, parts, strict=True)}


def given(*names: str) -> dict[str, Any]:
    """Return the values of an UPDATE that sets each of these columns to a parameter of its name."""
    return {name: bindparam(name, type_=c[name].type) for name in names}


def insert(session: Session, rows: Collection[Mapping[str, Any]]) -> None:
    """Add records. One is there already if the reply to its commit was lost."""
    session.run_many(_insert(type(session.backend)), (_EMPTY | dict(row) for row in rows))


def drop(session: Session, ids: Collection[int]) -> None:
    """Delete all that these locked tasks have recorded."""
    if ids:
        session.run(_DELETE, ids=json_list(ids))


@cache
def _insert(kind: type[Backend]) -> Insert:
    return kind.insert_if_absent(checkpoints).values(given(*c.keys()))
