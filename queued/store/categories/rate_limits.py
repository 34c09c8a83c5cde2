"""Stores the usage of each allowance, which all processors share, many rows at a time.

A limit without `per` has one row, which stays. Any other has `idle_at`, after which it is deleted.
"""

import json
import sys
from collections.abc import Collection, Iterable, Mapping

from sqlalchemy import Double, Integer, bindparam, delete, null, select, update

from queued.domain.limit import Limit, Usage
from queued.store.expressions import in_list, json_list, unindexed
from queued.store.session import Row, Session
from queued.store.tables import limits

_COLUMNS = (limits.c.name, limits.c.starts, limits.c.closed_until, limits.c.idle_at)
_NAMES = in_list(limits.c.name, "names")
_READ = select(limits.c.name, limits.c.starts, limits.c.closed_until).where(_NAMES)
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
_END_CLOSURES = (
    update(limits)
    .where(limits.c.closed_until <= bindparam("until", type_=Double))
    .values(closed_until=null())
)


def read(session: Session, allowances: Collection[str]) -> dict[str, Usage]:
    """Return the usage of those of the allowances that have any."""
    rows = session.rows(_READ, names=json_list(allowances)) if allowances else []
    logs = json.loads(f"[{','.join(starts for _, starts, _ in rows)}]")
    return {
        name: Usage(log, closed_until or 0.0)
        for (name, _, closed_until), log in zip(rows, logs, strict=True)
    }


def lock(session: Session, allowances: Mapping[str, Limit]) -> None:
    """Keep other processors from these allowances until the commit."""
    if session.backend.capabilities.row_locks:
        rows = (
            (name, "[]", None, 0.0 if limit.per else None) for name, limit in allowances.items()
        )
        _upsert(session, rows, overwrite=False)


def write(session: Session, usages: Iterable[tuple[str, Limit, Usage]]) -> None:
    """Store the usage of allowances, each given with its name and its limit."""
    rows = (
        (
            name,
            json.dumps(usage.starts),
            usage.closed_until or None,
            limit.idle_at(usage) if limit.per else None,
        )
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
    return bool(session.run(_END_CLOSURES, until=min(until, sys.float_info.max)))


def _upsert(session: Session, rows: Iterable[Row], *, overwrite: bool) -> None:
    # In one order for everyone, or two processors could wait for each other.
    if ordered := sorted(rows):
        session.backend.upsert_rows(session, _COLUMNS, ordered, overwrite=overwrite)
