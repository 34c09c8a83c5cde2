"""Stores the values that limits are given at run time, and has processors act on a change.

A client writes only its own row, so its open transaction holds up no processor. A cycle then wakes
the categories that the former values have blocked. It does so again a moment later, for any that
another processor was blocking just then.
"""

from collections.abc import Callable, Collection, Sequence

from sqlalchemy import Double, Integer, Text, bindparam, delete, func, null, select, update

from queued.domain.limit import SEPARATOR, Limit, LimitValues, limit_name
from queued.domain.waiting import CLOSED_LIMIT, RATE_LIMIT, RUNNING_LIMIT
from queued.store.backends.portable import Upsert
from queued.store.expressions import in_list, json_list, sql_literal, unindexed
from queued.store.session import Session
from queued.store.tables import blocks, flag, limit_values, limits

PAGE = 2000
_SECOND_REVIEW = 1.0

_v, _l, _b = limit_values.c, limits.c, blocks.c
_NOW = bindparam("now", type_=Double)
_NAME = bindparam("key", type_=Text)
_RATE, _RUNNING = bindparam("new_rate", type_=Text), bindparam("new_running", type_=Integer)
_NAMES = in_list(_v.name, "names")
_READ = select(_v.name, _v.rate, _v.running, _v.counts_running).where(_NAMES)
_CHANGE = update(limit_values).where(_v.name == _NAME)
_SET = Upsert(
    limit_values,
    {"name": _NAME, "rate": _RATE, "running": _RUNNING, "review_at": 0.0},
    _CHANGE.values(
        rate=func.coalesce(_RATE, _v.rate),
        running=func.coalesce(_RUNNING, _v.running),
        review_at=0.0,
    ),
)
_COUNT_RUNNING = Upsert(
    limit_values, {"name": _NAME, "counts_running": True}, _CHANGE.values(counts_running=True)
)
_RESET = Upsert(
    limit_values,
    {"name": _NAME, "review_at": 0.0},
    _CHANGE.values(rate=null(), running=null(), review_at=0.0),
)
_CLOSED = select(_l.name).where(unindexed(_l.closed_until > _NOW))
_CLOSED_ONE = _CLOSED.where(_l.name == _NAME)
_OPEN = update(limits).where(in_list(_l.name, "names")).values(closed_until=null())

_DUE = select(_v.name).where(_v.review_at <= _NOW).order_by(_v.review_at).limit(PAGE)
_LOCK_DUE = (
    select(_v.name).where(_NAMES, unindexed(_v.review_at <= _NOW)).with_for_update(skip_locked=True)
)
_SCHEDULE = update(limit_values).where(_NAMES).values(review_at=bindparam("at", type_=Double))
_END_SECOND_REVIEW = _SCHEDULE.where(unindexed(_v.review_at > 0.0))
_END_FIRST_REVIEW = _SCHEDULE.where(unindexed(_v.review_at == 0.0))
_IS_EMPTY = _v.rate.is_(None) & _v.running.is_(None) & _v.review_at.is_(None)
_DELETE_EMPTY = delete(limit_values).where(
    _NAMES, unindexed(_IS_EMPTY), ~unindexed(flag(_v.counts_running))
)
_LINES = select(_l.name).where(_l.opens_at > _NOW)
_WAKE_LINES = update(limits).where(in_list(_l.name, "names")).values(opens_at=_NOW)
_IS_LIMITED = _b.reason.in_(list(map(sql_literal, (RATE_LIMIT, RUNNING_LIMIT, CLOSED_LIMIT))))
_WAKE_ALL_BLOCKS = (
    update(blocks)
    .where(unindexed(_IS_LIMITED & _b.allowance.is_(None) & (_b.until > _NOW)))
    .values(until=_NOW)
)
_WAKE_BLOCKS = _WAKE_ALL_BLOCKS.where(in_list(_b.run_category, "categories"))


def read_soon(session: Session, names: Collection[str]) -> Callable[[], dict[str, LimitValues]]:
    """Ask for the values of limits or allowances, in the next statement's round trip."""
    if not names:
        return dict
    rows = session.rows_after_next(_READ, names=json_list(names))
    return lambda: {name: LimitValues(*values) for name, *values in rows()}


def read(session: Session, names: Collection[str]) -> dict[str, LimitValues]:
    rows = session.rows(_READ, names=json_list(names))
    return {name: LimitValues(*values) for name, *values in rows}


def store(session: Session, limit: Limit, name: str, values: LimitValues) -> None:
    """Set the values of a limit or an allowance. One that is None stays as it is."""
    if (
        values.running
        and not limit.with_values(read(session, [limit.name]).get(limit.name)).counts_running
    ):
        session.backend.upsert(session, _COUNT_RUNNING, key=limit.name)
    session.backend.upsert(
        session, _SET, key=name, new_rate=values.rate, new_running=values.running
    )


def reset(session: Session, limit: Limit, name: str) -> bool:
    """Drop the values of a limit or an allowance, and lift its closures. False if it had none."""
    stored = read(session, [name]).get(name, LimitValues())
    found = session.values(
        _CLOSED if name == limit.name else _CLOSED_ONE, key=name, now=session.now()
    )
    closed = [each for each in found if name in (each, limit_name(each))]
    if not (stored.rate or stored.running or closed):
        return False
    session.run(_OPEN, names=json_list(closed))
    session.backend.upsert(session, _RESET, key=name)
    return True


def changed(session: Session, now: float) -> list[str]:
    """Lock and return some of the limits and allowances whose blocks are due for a review."""
    names = session.values(_DUE, now=now)
    return session.values(_LOCK_DUE, names=json_list(names), now=now) if names else []


def review(session: Session, names: Sequence[str], now: float) -> None:
    """Have the categories that wait for these limits and allowances looked at again."""
    wanted = set(names)
    lines = session.values(_LINES, now=now)
    woken = [each for each in lines if not wanted.isdisjoint((each, limit_name(each)))]
    session.post(_WAKE_LINES, names=json_list(woken), now=now)
    owners = [name.partition(SEPARATOR)[2] for name in names]
    if all(owners):
        session.post(_WAKE_BLOCKS, categories=json_list(owners), now=now)
    else:
        session.post(_WAKE_ALL_BLOCKS, now=now)
    reviewed = json_list(names)
    # In the other order, a second review would end as soon as it is scheduled.
    session.post(_END_SECOND_REVIEW, names=reviewed, at=None)
    session.post(_END_FIRST_REVIEW, names=reviewed, at=now + _SECOND_REVIEW)
    session.post(_DELETE_EMPTY, names=reviewed)
