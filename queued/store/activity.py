"""Counts outcomes by the minute, so that charts and metrics never read the tasks."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from sqlalchemy import Integer, bindparam, delete, func, select, update

from queued.reports.timings import Activity
from queued.store.backends.portable import Upsert
from queued.store.session import Session
from queued.store.tables import activity

FIGURES = ("completed", "failed", "duration", "waited", "waits", "final_errors")
# The row of this minute counts everything, for ever.
_ALL_TIME = 0
KEPT_MINUTES = 2 * 24 * 60

_FORGET = delete(activity).where(
    activity.c.minute > _ALL_TIME, activity.c.minute < bindparam("oldest")
)
_TOTALS = select(activity.c.label, *(activity.c[name] for name in FIGURES)).where(
    activity.c.minute == _ALL_TIME
)
_BY_MINUTE = (
    select(activity.c.minute, *(func.sum(activity.c[name]) for name in FIGURES))
    .where(activity.c.minute >= bindparam("oldest", type_=Integer))
    # Any later minute comes from a clock that was fast.
    .where(activity.c.minute <= bindparam("newest", type_=Integer))
    .group_by(activity.c.minute)
)
_ADD = Upsert(
    activity,
    {column.name: bindparam(column.name) for column in activity.c},
    update(activity)
    .where(activity.c.minute == bindparam("minute"), activity.c.label == bindparam("label"))
    .values({name: activity.c[name] + bindparam(name) for name in FIGURES}),
)


def add(session: Session, figures_by_label: Mapping[str, Sequence[float]]) -> None:
    """Add to this minute's figures and to the totals, and forget minutes that are too old."""
    this_minute = int(session.now() // 60)
    for minute in _ALL_TIME, this_minute:
        for label, figures in sorted(figures_by_label.items()):
            values = dict(zip(FIGURES, figures, strict=True))
            session.backend.upsert(session, _ADD, minute=minute, label=label, **values)
    session.run(_FORGET, oldest=this_minute - KEPT_MINUTES)


def totals(session: Session) -> dict[str, Activity]:
    """Return the figures of all time, by label."""
    now = session.now()
    return {label: _activity(now, [figures]) for label, *figures in session.rows(_TOTALS)}


def series(session: Session, buckets: int, minutes_each: int) -> list[Activity]:
    """Return the recent figures, oldest first. The last bucket is the one under way."""
    this_minute = int(session.now() // 60)
    oldest = (this_minute // minutes_each - buckets + 1) * minutes_each
    grouped: list[list[Sequence[float]]] = [[] for _ in range(buckets)]
    for minute, *figures in session.rows(_BY_MINUTE, oldest=oldest, newest=this_minute + 1):
        grouped[min((minute - oldest) // minutes_each, buckets - 1)].append(figures)
    return [_activity((oldest + n * minutes_each) * 60, rows) for n, rows in enumerate(grouped)]


def _activity(at: float, rows: Sequence[Sequence[float]]) -> Activity:
    completed, failed, duration, waited, waits, final = (
        sum(row[column] for row in rows) for column in range(len(FIGURES))
    )
    when = datetime.fromtimestamp(at, UTC)
    seconds = float(duration), float(waited)
    return Activity(when, int(completed), int(failed), *seconds, int(waits), int(final))
