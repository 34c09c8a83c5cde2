"""Stores the usage of each allowance, which all processors share, many rows at a time.

A limit without `per` has one row, which stays. Any other has `idle_at`, after which it is deleted.

A lane that counts towards a limit's `running` has a *permit*: its row names those limits. Nothing
else is counted, so whatever removes a lane, a takeover included, also gives its permits back.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence

from sqlalchemy import Double, Integer, Text, bindparam, case, delete, null, select, update

from queued.domain.batch import Lane
from queued.domain.limit import SEPARATOR, Allowance, Limit, Usage
from queued.store.expressions import in_list, json_list, unindexed
from queued.store.session import Row, Session
from queued.store.statements import PROCESSOR
from queued.store.tables import lanes, limits, q

PAGE = 2000

_l = limits.c
_NOW = bindparam("now", type_=Double)
_LINE = (_l.opens_at, _l.reason, _l.message, _l.next_start)
_COLUMNS = (_l.name, _l.starts, _l.closed_until, _l.written_at, _l.idle_at, *_LINE)
_NO_LINE = (None,) * len(_LINE)
_NAMES = in_list(_l.name, "names")
_READ = select(_l.name, _l.starts, _l.closed_until, _l.written_at, _l.opens_at).where(_NAMES)
_OPENING = select(_l.name).where(_l.opens_at <= _NOW).order_by(_l.opens_at).limit(PAGE)
_NEXT_OPENING = select(_l.opens_at).where(_l.opens_at > _NOW).order_by(_l.opens_at).limit(1)
_LOCK_AVAILABLE = select(_l.name).where(_NAMES).with_for_update(skip_locked=True)
_END_LINES = update(limits).where(_NAMES).values(opens_at=null())
_IDLE = select(_l.name).where(_l.idle_at <= _NOW).order_by(_l.idle_at).limit(PAGE)
_LOCK_IDLE = _LOCK_AVAILABLE.where(unindexed(_l.idle_at <= _NOW))
_DELETE = delete(limits).where(_NAMES)
_END_CLOSURES = (
    update(limits)
    .where(_l.closed_until <= bindparam("by", type_=Double))
    .values(closed_until=null(), opens_at=case((_l.opens_at.is_not(None), _NOW), else_=_l.opens_at))
)
_PERMITS = select(lanes.c.running_limit, lanes.c.run_category, lanes.c.seat).where(
    lanes.c.running_limit.is_not(None)
)
_SET_PERMIT = (
    update(lanes)
    .where(
        in_list(lanes.c.run_category, "categories"),
        lanes.c.seat == bindparam("lane_seat", type_=Integer),
        lanes.c.holder == PROCESSOR,
    )
    .values(running_limit=bindparam("limit", type_=Text))
)
_CLAIMED = select(q.run_category, q.model).where(q.holder == PROCESSOR)


def opening(session: Session, now: float) -> tuple[list[str], float | None]:
    """Return some allowances whose line is due for a look, and when the next one is."""
    return session.values(_OPENING, now=now), session.value(_NEXT_OPENING, now=now)


def lock(session: Session, wanted: Iterable[Allowance]) -> None:
    """Keep other processors from these allowances until the commit."""
    if session.backend.capabilities.row_locks:
        rows = ((a.name, "[]", None, None, 0.0 if a.limit.per else None, *_NO_LINE) for a in wanted)
        _upsert(session, rows, overwrite=False)


def read(session: Session, names: Collection[str]) -> dict[str, Usage]:
    """Return the usage of those of the allowances that have any."""
    rows = session.rows(_READ, names=json_list(names))
    logs = json.loads(f"[{','.join(row[1] for row in rows)}]")
    return {
        name: Usage(log, closed_until or 0.0, written_at or 0.0, opens_at is not None)
        for (name, _, closed_until, written_at, opens_at), log in zip(rows, logs, strict=True)
    }


def write(session: Session, changed: Iterable[Allowance]) -> None:
    """Store each allowance's usage and, if categories wait in its line, why and until when."""
    _upsert(session, map(_row, changed), overwrite=True)


def end_lines(session: Session, names: Collection[str]) -> None:
    """Stop looking after these lines, so that the review releases their categories."""
    locked = session.values(_LOCK_AVAILABLE, names=json_list(names))
    session.post(_END_LINES, names=json_list(locked))


def delete_idle(session: Session, now: float) -> bool:
    """Delete some idle allowances, and tell whether there may be more."""
    idle = session.values(_IDLE, now=now)
    if idle and (locked := session.values(_LOCK_IDLE, names=json_list(idle), now=now)):
        session.post(_DELETE, names=json_list(locked))
    return len(idle) == PAGE


def end_closures(session: Session, by: float, now: float) -> bool:
    """Open the allowances that would open by then, for tests. Tells if there were any."""
    return bool(session.run(_END_CLOSURES, by=by, now=now))


def count_permits(
    session: Session, wanted: Iterable[Limit], ended: Container[Lane]
) -> Counter[str]:
    """Count the permits of each allowance of these limits, but those of the lanes in `ended`."""
    by_name = {limit.name: limit for limit in wanted}
    return Counter(
        by_name[limit].allowance(category)
        for names, category, seat in (session.rows(_PERMITS) if by_name else [])
        for limit in names.split(SEPARATOR)
        if limit in by_name and (category, seat) not in ended
    )


def assign_permits(
    session: Session, processor_id: int, changes: Mapping[Lane, Sequence[str]]
) -> None:
    """Give each of a processor's lanes the permits of the limits named, and no others."""
    alike: dict[tuple[str | None, int], list[str]] = defaultdict(list)
    for (category, seat), limits_named in changes.items():
        alike[SEPARATOR.join(limits_named) or None, seat].append(category)
    for (limit, seat), names in alike.items():
        given = {"categories": json_list(names), "lane_seat": seat, "limit": limit}
        session.post(_SET_PERMIT, processor=processor_id, **given)


def claimed_models(session: Session, processor_id: int) -> list[tuple[str, str]]:
    """List the category and the model of each task that a processor has claimed."""
    return session.rows(_CLAIMED, processor=processor_id)


def _row(allowance: Allowance) -> Row:
    limit, usage = allowance.limit, allowance.usage
    stored = allowance.name, json.dumps(usage.starts), usage.closed_until or None, allowance.now
    if not usage.has_waiters:
        return *stored, limit.idle_at(usage) if limit.per else None, *_NO_LINE
    reason, message, _, next_start, _ = allowance.block(0)
    return *stored, None, allowance.opens_at(), reason, message, next_start


def _upsert(session: Session, rows: Iterable[Row], *, overwrite: bool) -> None:
    # In one order for everyone, or two processors could wait for each other.
    if ordered := sorted(rows):
        session.backend.upsert_rows(session, _COLUMNS, ordered, overwrite=overwrite)
