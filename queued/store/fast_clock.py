"""Corrects the times from a fast clock that nothing reads until they have come.

`domain/clock.py` has the rule. Limits, leases and sleeps are corrected where they are read. Each
function here looks at one page, so that it costs the same however many tasks wait.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Text, bindparam, case, select, update

from queued.domain.checkpoints import FOREVER
from queued.domain.clock import SLACK, is_future
from queued.domain.schedule import CLOCK_STEP, Timing
from queued.store.expressions import Instant, json_list, to_epoch, to_instant, unindexed
from queued.store.session import Row, Session
from queued.store.statements import IDS
from queued.store.tables import NOW, keys, q, queue, schedules

_PAGE = 200
_AFTER, _BEFORE, _AT = (bindparam(name, type_=Instant) for name in ("after", "before", "at"))
_s, _k = schedules.c, keys.c

# If a `run_at` was computed from the clock, `due` is when that was.
_TASKS = (
    select(q.run_at, q.id, q.due)
    .where(q.run_at.is_not(None), q.run_at > _AFTER, q.run_at < _BEFORE)
    .order_by(q.run_at.desc())
    .limit(_PAGE)
)
_MOVE_TASKS = (
    update(queue)
    .where(IDS, unindexed((q.due > _AFTER) & (q.run_at < _BEFORE)))
    .ordered_values(
        (q.run_at, to_instant(to_epoch(q.run_at) - to_epoch(q.due) + to_epoch(NOW))),
        (q.due, NOW),
        (q.created, case((q.created > NOW, NOW), else_=q.created)),
    )
)
_SCHEDULES = (
    select(_s.next_at, _s.name, _s.in_file, _s.cron, _s.timezone)
    .where(_s.next_at > _AFTER, _s.next_at < _BEFORE)
    .order_by(_s.next_at.desc())
    .limit(_PAGE)
)
_MOVE_SCHEDULE = (
    update(schedules)
    .where(_s.name == bindparam("schedule"), _s.in_file == bindparam("is_in_file"))
    .where(unindexed((_s.cron == bindparam("line")) & (_s.next_at > _AFTER)))
    .values(next_at=_AT, last_tick=case((_s.last_tick > NOW, NOW), else_=_s.last_tick))
)
_UNIQUE_FOR = select(q.unique_for).where(q.id == _k.task_id).scalar_subquery()
_KEYS = (
    select(_k.unique_key, _k.task_id, _k.held_until, case((_k.held_until > _AFTER, _UNIQUE_FOR)))
    .where(_k.unique_key > bindparam("cursor", type_=Text))
    .order_by(_k.unique_key)
    .limit(_PAGE)
)
_MOVE_KEY = (
    update(keys)
    .where(_k.unique_key == bindparam("key"), _k.task_id == bindparam("task"))
    .values(held_until=_AT)
)


class Page(NamedTuple):
    """Says how many rows were corrected, and where the next page begins. None is the beginning."""

    corrected: int
    cursor: Any


def correct_tasks(session: Session, now: float, cursor: float | None) -> Page:
    """Correct retries, snoozes, sleeps, delays and debounces."""
    between = {"after": now + SLACK, "before": cursor or FOREVER - 1}
    rows = session.rows(_TASKS, **between)
    wrong = [task_id for _, task_id, due in rows if is_future(due or 0, now)]
    corrected = session.run(_MOVE_TASKS, ids=json_list(wrong), now=now, **between) if wrong else 0
    return _page(rows, corrected, cursor)


def correct_schedules(session: Session, now: float, cursor: float | None) -> Page:
    """Correct the next ticks of schedules."""
    after, corrected = now + CLOCK_STEP, 0
    rows = session.rows(_SCHEDULES, after=after, before=cursor or FOREVER)
    true_tick = cache(Timing.corrected)
    for next_at, name, in_file, cron, timezone in rows:
        if (at := true_tick(Timing(cron, timezone), next_at, now)) != next_at:
            key = {"schedule": name, "is_in_file": bool(in_file), "line": cron}
            corrected += session.run(_MOVE_SCHEDULE, **key, after=after, at=at, now=now)
    return _page(rows, corrected, cursor)


def correct_keys(session: Session, now: float, cursor: str | None) -> Page:
    """Correct the unique keys that are held for longer than their task's `unique_for`."""
    rows, corrected = session.rows(_KEYS, cursor=cursor or "", after=now + SLACK), 0
    for key, task_id, until, seconds in rows:
        if seconds is not None and is_future(until - seconds, now):
            corrected += session.run(_MOVE_KEY, key=key, task=task_id, at=now + seconds)
    return _page(rows, corrected, cursor)


def _page(rows: list[Row], corrected: int, cursor: Any) -> Page:
    """Go on after the last row. A page that was corrected is read again, in case of equal times."""
    if corrected:
        return Page(corrected, cursor)
    return Page(0, rows[-1][0] if len(rows) == _PAGE else None)


CORRECTIONS: dict[str, Callable[[Session, float, Any], Page]] = {
    "tasks": correct_tasks,
    "schedules": correct_schedules,
    "keys": correct_keys,
}
