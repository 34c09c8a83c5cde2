"""Stores the usage of each allowance, which all processors share, many rows at a time.

A limit without `per` has one row, which stays. It is in the form that release 661afd3 uses, and
needs no upgrade of the tables. Any other row has `idle_at`, after which it is deleted.
"""

import json
from collections.abc import Collection, Iterable, Mapping

from sqlalchemy import Double, Integer, bindparam, delete, select

from queued.model.limit import Limit, Usage
from queued.store.expressions import in_list, json_list, unindexed
from queued.store.session import Row, Session
from queued.store.tables import limits

_LASTING = (limits.c.name, limits.c.starts)
_EXPIRING = (*_LASTING, limits.c.idle_at)
_NAMES = in_list(limits.c.name, "names")
_ALL = select(*_LASTING)
_READ = _ALL.where(_NAMES)
_FIRST_IDLE = (
    select(limits.c.name, limits.c.idle_at)
    .where(limits.c.idle_at.is_not(None))
    .order_by(limits.c.idle_at)
    .limit(bindparam("count", type_=Integer))
)
_LOCK_IDLE = (
    select(limits.c.name)
    .where(_NAMES, unindexed(limits.c.idle_at <= bindparam("now", type_=Double)))
    .with_for_update(skip_locked=True)
)
_DELETE = delete(limits).where(_NAMES)


def read(session: Session, allowances: Collection[str]) -> dict[str, Usage]:
    """Return the usage of those of the allowances that have any."""
    return _decoded(session.rows(_READ, names=json_list(allowances))) if allowances else {}


def lock(session: Session, allowances: Mapping[str, Limit]) -> None:
    """Keep other processors from these allowances until the commit."""
    if session.backend.capabilities.row_locks:
        rows = ((name, "[]", 0.0 if limit.per else None) for name, limit in allowances.items())
        _upsert(session, rows, overwrite=False)


def write(session: Session, usages: Iterable[tuple[str, Limit, Usage]]) -> None:
    """Store the usage of allowances, each given with its name and its limit."""
    rows = (
        (name, _encoded(usage), limit.idle_at(usage) if limit.per else None)
        for name, limit, usage in usages
    )
    _upsert(session, rows, overwrite=True)


def delete_idle(session: Session, now: float, most: int) -> float | None:
    """Delete idle allowances. Returns when more will be idle, or None if none is left."""
    first = session.rows(_FIRST_IDLE, count=most + 1)
    idle = [name for name, idle_at in first[:most] if idle_at <= now]
    if idle and (locked := session.values(_LOCK_IDLE, names=json_list(idle), now=now)):
        session.post(_DELETE, names=json_list(locked))
    return float(first[len(idle)][1]) if len(first) > len(idle) else None


def end_closures(session: Session, until: float) -> bool:
    """Open the allowances that are closed until then at the latest, and tell if there were any.

    It reads every row, and is only for tests that skip delays.
    """
    usages = _decoded(session.rows(_ALL))
    closed = sorted(name for name, usage in usages.items() if 0 < usage.closed_until <= until)
    rows = [(name, _encoded(Usage(usages[name].starts))) for name in closed]
    if rows:
        session.backend.upsert_rows(session, _LASTING, rows, overwrite=True)
    return bool(rows)


def _upsert(session: Session, rows: Iterable[Row], *, overwrite: bool) -> None:
    # In one order for everyone, or two processors could wait for each other.
    ordered = sorted(rows)
    lasting = [row[:2] for row in ordered if row[2] is None]
    expiring = [row for row in ordered if row[2] is not None]
    if lasting:
        session.backend.upsert_rows(session, _LASTING, lasting, overwrite=overwrite)
    if expiring:
        session.backend.upsert_rows(session, _EXPIRING, expiring, overwrite=overwrite)


def _encoded(usage: Usage) -> str:
    """Return the list of starts. A closure comes first in it, as no starts at the time it ends."""
    starts, closed_until = usage
    return json.dumps([(closed_until, 0), *starts] if closed_until else starts)


def _decoded(rows: list[Row]) -> dict[str, Usage]:
    logs = json.loads(f"[{','.join(text for _, text in rows)}]")
    return {
        name: Usage(log[1:], log[0][0]) if log and not log[0][1] else Usage(log)
        for (name, _), log in zip(rows, logs, strict=True)
    }
