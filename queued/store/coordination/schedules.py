"""Fires schedules, once per tick across all processors."""

import json
from collections.abc import Collection, Sequence
from datetime import datetime
from hashlib import sha256
from itertools import islice
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sqlalchemy import bindparam, select, update

from queued.config.settings import ScheduleSettings
from queued.model.cron import meaning, ticks
from queued.model.errors import InvalidInput
from queued.model.new_task import new_task
from queued.model.reports import ScheduleStatus
from queued.store.backends.base import Upsert
from queued.store.expressions import Instant, unindexed
from queued.store.session import Session
from queued.store.tables import UNFINISHED, q, schedules
from queued.store.tables import settings as stored_settings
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
_ADDED_AT = select(q.created).where(q.id == bindparam("task"))
_NAMES = select(schedules.c.name)
# A schedule that is no longer configured keeps its last task, but has no line and so no ticks.
_RETIRE = update(schedules).where(_NAMED).values(spec=bindparam("no_spec"))
_KEYED = stored_settings.c.name == bindparam("key")
_LAST_NAMES = select(stored_settings.c.value).where(_KEYED)
_STORE_NAMES = Upsert(
    stored_settings,
    {"name": bindparam("key"), "value": bindparam("names")},
    update(stored_settings).where(_KEYED).values(value=bindparam("names")),
)


def read(session: Session, name: str) -> ScheduleRow | None:
    row = session.row(_READ, schedule=name)
    return ScheduleRow(*row) if row else None


def describe(session: Session, name: str, settings: ScheduleSettings, count: int) -> ScheduleStatus:
    """Report a schedule's last task and its next `count` firing times."""
    stored = read(session, name)
    now = session.now()
    upcoming: list[datetime] = []
    if stored and _has_same_ticks(stored.spec, settings):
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


def _has_same_ticks(spec: str, settings: ScheduleSettings) -> bool:
    """Tell whether a stored line and zone are the schedule's, however the line is spelt."""
    if spec == _spec(settings):
        return True
    cron, _, timezone = spec.rpartition(" ")
    try:
        return timezone == settings.timezone and meaning(cron) == meaning(settings.cron)
    except InvalidInput:
        return False


def retire_removed(session: Session, names: Collection[str], categories: Sequence[str]) -> None:
    """End the ticks of the schedules that have left the configuration, in case they come back.

    A processor for other categories may have a configuration of its own, so each choice of
    categories has its own list of the names that were last configured.
    """
    key = f"schedules:{sha256(json.dumps(list(categories)).encode()).hexdigest()[:32]}"
    current = json.dumps(sorted(names))
    stored = session.value(_LAST_NAMES, key=key)
    if stored == current:
        return
    if stored is not None:
        before = json.loads(stored)
    else:
        before = [] if categories else session.values(_NAMES)
    session.backend.upsert(session, _STORE_NAMES, key=key, names=current)
    for name in sorted(set(before).difference(names)):
        session.run(_RETIRE, schedule=name, no_spec="")


def fire_if_due(
    session: Session,
    name: str,
    settings: ScheduleSettings,
    now: float,
    awaited: float | None = None,
) -> Tick:
    """Add the schedule's task if a tick is due, unless its last task is unfinished.

    The stored next tick only moves forward, so a clock that steps back repeats nothing. If it was
    stored for another line, it never fires. Then only `awaited` can: the tick that the caller has
    been waiting for, while a peer with another configuration has changed the row.
    """
    spec = _spec(settings)
    upcoming = next(ticks(settings.cron, settings.timezone, now)).timestamp()
    session.backend.upsert(
        session, _CREATE, schedule=name, spec=spec, next_at=upcoming, task_id=None
    )
    stored = ScheduleRow(*session.rows(_LOCK, schedule=name)[0])
    if _has_same_ticks(stored.spec, settings):
        if stored.next_at > now:
            return Tick(stored.next_at)
        is_due = True
    elif awaited is not None and awaited <= now:
        # The peer's line may have the same tick.
        is_due = (session.value(_ADDED_AT, task=stored.task_id) or 0) < awaited
    else:
        is_due = False
    if not is_due:
        tick = Tick(upcoming)
    elif unfinished := session.value(_UNFINISHED, task=stored.task_id):
        tick = Tick(upcoming, skipped_for=unfinished)
    else:
        task = new_task(settings.model_dump(include={"model", "payload", "run_category"}))
        tick = Tick(upcoming, added=adding.add(session, task))
    task_id = tick.added or stored.task_id
    session.run(_WRITE, schedule=name, spec=spec, next_at=upcoming, task_id=task_id)
    return tick
