"""Reads, locks and changes rows of `queue_keys` for a processor or a cleanup, without waiting."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import and_, bindparam, delete, null, select, update

from queued.store.expressions import in_list, json_list
from queued.store.session import Session, as_named
from queued.store.tables import keys


class KeyRow(NamedTuple):
    """Holds a row of `queue_keys`. Its first three fields are the primary key."""

    unique_key: str
    model: str
    slot: int
    task_id: int
    pending_id: int | None
    debounce_max: float | None


_k = keys.c
_READ = select(*(_k[name] for name in KeyRow._fields)).where(in_list(_k.unique_key, "keys"))
_LOCK = _READ.with_for_update(skip_locked=True)
_IS_ROW = and_(*(_k[name] == bindparam(f"row_{name}") for name in KeyRow._fields[:3]))
_DELETE = delete(keys).where(_IS_ROW)
_END_PENDING = update(keys).where(_IS_ROW).values(pending_id=null())


def read(session: Session, names: Iterable[str]) -> list[KeyRow]:
    """Return the rows of these unique keys, for all models."""
    return as_named(KeyRow, session.rows(_READ, keys=json_list(names)))


def lock_available(session: Session, names: Iterable[str]) -> list[KeyRow]:
    """Lock and return the rows of these unique keys that no other transaction has locked."""
    return as_named(KeyRow, session.rows(_LOCK, keys=json_list(names)))


def end_pending(session: Session, locked: Iterable[KeyRow]) -> None:
    session.run_many(_END_PENDING, map(_primary_key, locked))


def drop(session: Session, locked: Iterable[KeyRow]) -> None:
    session.run_many(_DELETE, map(_primary_key, locked))


def _primary_key(row: KeyRow) -> dict[str, object]:
    return {"row_unique_key": row.unique_key, "row_model": row.model, "row_slot": row.slot}
