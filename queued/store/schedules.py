"""Firing schedules, once per tick across all processors."""

from functools import cache
from typing import NamedTuple

from sqlalchemy import ClauseElement, bindparam, select, update

from queued.config.settings import ScheduleSettings
from queued.model.cron import ticks
from queued.model.new_task import new_task
from queued.store import adding
from queued.store.constructs import Instant, unindexed, upsert
from queued.store.session import Session
from queued.store.tables import UNFINISHED, q, schedules


class Stored(NamedTuple):
    spec: str
    next_at: float
    task_id: int | None


class Tick(NamedTuple):
    next_at: float
    added: int | None = None
    # The unfinished task for whose sake the tick was skipped.
    skipped_for: int | None = None


s = schedules.c
_NAMED = s.name == bindparam("schedule")
_VALUES = {
    "spec": bindparam("spec"),
    "next_at": bindparam("next_at", type_=Instant),
    "task_id": bindparam("task_id"),
}
_READ = select(s.spec, s.next_at, s.task_id).where(_NAMED)
_LOCK = _READ.with_for_update()
_WRITE = update(schedules).where(_NAMED).values(_VALUES)
_UNFINISHED = select(q.id).where(q.id == bindparam("task"), unindexed(UNFINISHED))


@cache
def _create(is_postgres: bool) -> ClauseElement:
    statement: ClauseElement = (
        upsert(is_postgres, schedules)
        .values(name=bindparam("schedule"), **_VALUES)
        .on_conflict_do_nothing()
    )
    return statement


def read(session: Session, name: str) -> Stored | None:
    row = session.row(_READ, schedule=name)
    return Stored(*row) if row else None


def fire_if_due(session: Session, name: str, settings: ScheduleSettings, now: float) -> Tick:
    """A stored next tick only moves forward, so a clock that steps back repeats nothing."""
    spec = f"{settings.cron} {settings.timezone}"
    upcoming = next(ticks(settings.cron, settings.timezone, now)).timestamp()
    session.run(
        _create(session.is_postgres), schedule=name, spec=spec, next_at=upcoming, task_id=None
    )
    stored = Stored(*session.rows(_LOCK, schedule=name)[0])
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
