"""Fires the schedules of the configuration, once per tick across all processors."""

import json
from collections.abc import Collection, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select, update

from queued.config.settings import ScheduleSettings
from queued.domain.new_task import NewTask, new_task
from queued.domain.schedule import Timing
from queued.parsing.cron import ticks
from queued.store import key_values
from queued.store.backends.portable import Upsert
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


class _History(NamedTuple):
    """Holds the time of a schedule's last tick, and the ticks skipped since its last task.

    It is kept in `queue_settings`.
    """

    last_tick: float | None = None
    skipped: int = 0


_NAMED = schedules.c.name == bindparam("schedule")
_VALUES = {
    "spec": bindparam("spec"),
    "next_at": bindparam("next_at", type_=Instant),
    "task_id": bindparam("task_id"),
}
_READ = select(schedules.c.spec, schedules.c.next_at, schedules.c.task_id).where(_NAMED)
_LOCK = _READ.with_for_update()
_WRITE = update(schedules).where(_NAMED).values(_VALUES)
_UNFINISHED = select(q.id).where(q.id == bindparam("task"), unindexed(UNFINISHED))
_CREATE = Upsert(schedules, {"name": bindparam("schedule"), **_VALUES})
_ADDED_AT = select(q.created).where(q.id == bindparam("task"))
_NAMES = select(schedules.c.name)
# A schedule that is no longer configured keeps its last task, but has no line and so no ticks.
_RETIRE = update(schedules).where(_NAMED).values(spec=bindparam("no_spec"))


def read(session: Session, name: str) -> ScheduleRow | None:
    row = session.row(_READ, schedule=name)
    return ScheduleRow(*row) if row else None


def is_active(session: Session, name: str) -> bool:
    """Tell whether processors last ran with this name in their configuration."""
    stored = read(session, name)
    return bool(stored and stored.spec)


def describe(session: Session, name: str, settings: ScheduleSettings) -> dict[str, Any]:
    """Describe a schedule in the form of a row of `queue_stored_schedules`."""
    stored = read(session, name)
    return {
        "name": name,
        **settings.model_dump(include={"cron", "timezone", "model", "run_category"}),
        "payload": _task(settings)["payload"],
        "next_at": stored.next_at if stored and _has_same_ticks(stored.spec, settings) else None,
        "task_id": stored.task_id if stored else None,
        **_history(session, name)._asdict(),
        "stored": False,
    }


def _history(session: Session, name: str) -> _History:
    text = key_values.read(session, f"ticks:{name}")
    return _History(*json.loads(text)) if text else _History()


def _store_history(session: Session, name: str, history: _History) -> None:
    key_values.write(session, f"ticks:{name}", json.dumps(history))


def _task(settings: ScheduleSettings) -> NewTask:
    return new_task(settings.model_dump(include={"model", "payload", "run_category"}))


def _spec(settings: ScheduleSettings) -> str:
    return f"{settings.cron} {settings.timezone}"


def _has_same_ticks(spec: str, settings: ScheduleSettings) -> bool:
    """Tell whether a stored line and zone are the schedule's, however the line is spelt."""
    cron, _, timezone = spec.rpartition(" ")
    return Timing(cron, timezone).has_same_ticks(Timing(settings.cron, settings.timezone))


def retire_removed(session: Session, names: Collection[str], categories: Sequence[str]) -> None:
    """End the ticks of the schedules that have left the configuration, in case they come back.

    A processor for other categories may have a configuration of its own, so each choice of
    categories has its own list of the names that were last configured.
    """
    key = f"schedules:{sha256(json.dumps(list(categories)).encode()).hexdigest()[:32]}"
    current = json.dumps(sorted(names))
    stored = key_values.read(session, key)
    if stored == current:
        return
    if stored is not None:
        before = json.loads(stored)
    else:
        before = [] if categories else session.values(_NAMES)
    key_values.write(session, key, current)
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
        tick = Tick(upcoming, added=adding.add(session, _task(settings)))
    if is_due:
        skipped = _history(session, name).skipped + 1 if tick.skipped_for else 0
        _store_history(session, name, _History(now, skipped))
    task_id = tick.added or stored.task_id
    session.run(_WRITE, schedule=name, spec=spec, next_at=upcoming, task_id=task_id)
    return tick


def run_now(session: Session, name: str, settings: ScheduleSettings) -> int:
    """Add the schedule's task, unless its last one is unfinished. Returns the id of either."""
    # Without a line, the schedule is still new to the first processor that sees it.
    session.backend.upsert(session, _CREATE, schedule=name, spec="", next_at=0.0, task_id=None)
    stored = ScheduleRow(*session.rows(_LOCK, schedule=name)[0])
    if unfinished := session.value(_UNFINISHED, task=stored.task_id):
        return int(unfinished)
    task_id = adding.add(session, _task(settings))
    session.run(_WRITE, schedule=name, **stored._replace(task_id=task_id)._asdict())
    _store_history(session, name, _history(session, name)._replace(skipped=0))
    return task_id
