"""Fires schedules, once per tick across all processors."""

from datetime import datetime
from itertools import islice
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sqlalchemy import bindparam, select, update

from queued.config.settings import ScheduleSettings
from queued.model.cron import ticks
from queued.model.new_task import new_task
from queued.model.reports import ScheduleStatus
from queued.store.backends.base import Upsert
from queued.store.expressions import Instant, unindexed
from queued.store.session import Session
from queued.store.tables import UNFINISHED, q, schedules
from queued.store.tasks import adding


class ScheduleRow(NamedTuple):
    """Holds what is stored of a schedule."""

    spec: str
    next_at: float
    task_id: int | None


class Tick(NamedTuple):
    """Says what `fire_if_due` did, and when to call it next."""

    next_at: float
    added: int | None = None
    # The unfinished task for whose sake the tick was skipped.
    skipped_for: int | None = None


_NAMED = schedules.c.name == bindparam("schedule")
_VALUES = {
    "spec": bindparam("spec"),
    "next_at": bindparam("next_at", type_=Instant),
    "task_id": bindparam("task_id"),
}
_READ = select(schedules.c.spec, schedules.c.next_at, schedules.c.task_id).where(_NAMED)
_LOCK = _READ.with_for_update()
_WRITE = update(schedules).where(_NAMED).values(_VALUES)
_STATUS = select(q.status).where(q.id == bindparam("task"))
_UNFINISHED = select(q.id).where(q.id == bindparam("task"), unindexed(UNFINISHED))
_CREATE = Upsert(schedules, {"name": bindparam("schedule"), **_VALUES})


def read(session: Session, name: str) -> ScheduleRow | None:
    row = session.row(_READ, schedule=name)
    return ScheduleRow(*row) if row else None


def describe(session: Session, name: str, settings: ScheduleSettings, count: int) -> ScheduleStatus:
    """Report a schedule's last task and its next `count` firing times."""
    stored = read(session, name)
    now = session.now()
    upcoming: list[datetime] = []
    if stored and (stored.next_at <= now or stored.spec == _spec(settings)):
        upcoming.append(datetime.fromtimestamp(stored.next_at, ZoneInfo(settings.timezone)))
        now = max(now, stored.next_at)
    upcoming += islice(ticks(settings.cron, settings.timezone, now), count - len(upcoming))
    task_id = stored.task_id if stored else None
    return ScheduleStatus(
        name=name,
        **settings.model_dump(include={"cron", "timezone", "model", "run_category"}),
        upcoming=upcoming,
        last_task_id=task_id,
        last_status=session.value(_STATUS, task=task_id),
    )


def _spec(settings: ScheduleSettings) -> str:
    return f"{settings.cron} {settings.timezone}"


def fire_if_due(session: Session, name: str, settings: ScheduleSettings, now: float) -> Tick:
    """Add the schedule's task if a tick is due, unless its last task is unfinished.

    The stored next tick only moves forward, so a clock that steps back repeats nothing.
    """
    spec = _spec(settings)
    upcoming = next(ticks(settings.cron, settings.timezone, now)).timestamp()
    session.backend.upsert(
        session, _CREATE, schedule=name, spec=spec, next_at=upcoming, task_id=None
    )
    stored = ScheduleRow(*session.rows(_LOCK, schedule=name)[0])
    if stored.next_at > now and stored.spec == spec:
        return Tick(stored.next_at)
    if stored.next_at > now:
        tick = Tick(upcoming)
    elif unfinished := session.value(_UNFINISHED, task=stored.task_id):
        tick = Tick(upcoming, skipped_for=unfinished)
    else:
        task = new_task(settings.model_dump(include={"model", "payload", "run_category"}))
        tick = Tick(upcoming, added=adding.add(session, task))
    task_id = tick.added or stored.task_id
    session.run(_WRITE, schedule=name, spec=spec, next_at=upcoming, task_id=task_id)
    return tick
