"""Keeps the schedules that applications make at run time, and fires them in batches.

A tick is fired under the lock of its schedule's row, in the transaction that moves `next_at` on. So
it fires once across all processors. Processors keep nothing of these schedules in memory: a cycle's
snapshot has the earliest `next_at`.
"""

from collections.abc import Container, Iterable, Iterator, Sequence, Set
from functools import cache, partial
from typing import Any, NamedTuple

from sqlalchemy import bindparam, delete, literal_column, not_, null, select, update

from queued.domain.new_task import NewTask
from queued.domain.schedule import NewSchedule, Timing
from queued.errors import InvalidInput, Refused
from queued.store.backends.base import TASK_DISCARDED
from queued.store.backends.portable import Upsert
from queued.store.expressions import Instant, byte_length, in_list, json_list, unindexed
from queued.store.schedules import Tick
from queued.store.session import Session, as_named
from queued.store.statements import IDS
from queued.store.tables import NOW, UNFINISHED, q, stored_schedules
from queued.store.tasks import adding

# The most that one cycle fires, so that it soon gets on with starting tasks.
_BATCH_TICKS = 200
_BATCH_BYTES = 8 * 1024 * 1024


class DueSchedule(NamedTuple):
    """Holds a locked schedule whose tick is due, without its task."""

    name: str
    cron: str
    timezone: str
    task_id: int | None
    skipped: int
    size: int


_s = stored_schedules.c
_NAMED = _s.name == bindparam("schedule")
_NAMES = in_list(_s.name, "names")
_NEXT_AT = bindparam("next_at", type_=Instant)
_ENTRY: dict[str, Any] = {name: bindparam(name) for name in NewSchedule._fields[1:]}
_CREATE = Upsert(
    stored_schedules,
    {"name": bindparam("schedule"), **_ENTRY, "next_at": _NEXT_AT, "skipped": 0, "task_id": null()},
)
_LOCK = select(_s.cron, _s.timezone, _s.task_id).where(_NAMED).with_for_update()
_REPLACE = update(stored_schedules).where(_NAMED).values(_ENTRY)
_REPLACE_WITH_TICK = _REPLACE.values(next_at=_NEXT_AT)
_DELETE = delete(stored_schedules).where(_NAMED)
_TASKS = select(_s.name, _s.model, _s.payload, _s.run_category).where(_NAMES)
_UNFINISHED = select(q.id).where(IDS, unindexed(UNFINISHED))
_NOTE_TASK = (
    update(stored_schedules)
    .where(_NAMED)
    .values(task_id=bindparam("task_id"), skipped=bindparam("skipped"))
)
_ADVANCE = _NOTE_TASK.values(next_at=_NEXT_AT, last_tick=NOW)
_DUE = select(
    _s.name, _s.cron, _s.timezone, _s.task_id, _s.skipped, byte_length(_s.payload)
).with_for_update(skip_locked=True)
_NOT_STALLED = unindexed(not_(in_list(_s.name, "stalled")))
_FIRST_DUE = _DUE.where(_s.next_at <= NOW, _NOT_STALLED).order_by(_s.next_at).limit(_BATCH_TICKS)
_NAMED_DUE = _DUE.where(_NAMES, unindexed(_s.next_at <= NOW))
_EARLIEST = select(_s.next_at).where(_NOT_STALLED).order_by(_s.next_at).limit(literal_column("1"))


def store(session: Session, schedule: NewSchedule, *, keeps_zone: bool = False) -> None:
    """Add a schedule or replace it. It keeps its next tick unless its ticks have changed.

    With `keeps_zone`, the given zone is only for a schedule that is new.
    """
    timing = Timing(schedule.cron, schedule.timezone)
    values = schedule._asdict()
    values["schedule"] = values.pop("name")
    while True:
        first = timing.next_tick(session.now())
        with session.backend.inserting_once(session, f"schedule {schedule.name}"):
            if session.backend.upsert(session, _CREATE, next_at=first, **values):
                return
        # Another transaction can delete it between the two statements.
        if stored := session.row(_LOCK, schedule=schedule.name):
            break
    if keeps_zone:
        values["timezone"] = stored[1]
        timing = Timing(schedule.cron, stored[1])
    if timing.has_same_ticks(Timing(*stored[:2])):
        session.run(_REPLACE, **values)
    else:
        # The clock is read under the lock, or a tick that has just fired could be the next one.
        session.run(_REPLACE_WITH_TICK, next_at=timing.next_tick(session.now()), **values)


def remove(session: Session, name: str) -> bool:
    return bool(session.run(_DELETE, schedule=name))


def run_now(session: Session, name: str) -> int | None:
    """Add a schedule's task, unless its last one is unfinished. Returns the id of either.

    It returns None if there is no such schedule.
    """
    stored = session.row(_LOCK, schedule=name)
    if stored is None:
        return None
    for task_id in _unfinished(session, [stored[2]]):
        return task_id
    task_id = _add_tasks(session, [name])[name]
    session.run(_NOTE_TASK, schedule=name, task_id=task_id, skipped=0)
    return task_id


def earliest_tick(session: Session, stalled: Set[str]) -> float | None:
    next_at: float | None = session.value(_EARLIEST, stalled=json_list(stalled))
    return next_at


def lock_due(session: Session, now: float, stalled: Set[str]) -> list[DueSchedule]:
    """Lock one batch of the schedules that are due. It passes those that others have locked."""
    rows = session.rows(_FIRST_DUE, now=now, stalled=json_list(stalled))
    return list(_within_size(as_named(DueSchedule, rows)))


def lock_if_due(session: Session, now: float, names: Iterable[str]) -> list[DueSchedule]:
    """Lock those of the named schedules that are due, and that nobody else has locked."""
    return as_named(DueSchedule, session.rows(_NAMED_DUE, now=now, names=json_list(names)))


def fire(
    session: Session, due: Sequence[DueSchedule], now: float, configured: Container[str]
) -> dict[str, Tick]:
    """Add the task of each locked schedule whose last task has finished, and move all of them on.

    A name that has since been put in the configuration is that entry's, so it adds nothing.
    """
    if not due:
        return {}
    next_tick = cache(partial(_next_tick, now))
    next_ticks = {each.name: next_tick(each.cron, each.timezone) for each in due}
    unfinished = _unfinished(session, [each.task_id for each in due])
    firing = [s.name for s in due if s.task_id not in unfinished and s.name not in configured]
    added = _add_tasks(session, firing)
    ticks = {}
    rows = []
    for each in due:
        next_at, task_id = next_ticks[each.name], added.get(each.name)
        if each.name not in configured:
            ticks[each.name] = Tick(next_at, task_id, None if task_id else each.task_id)
        state = {"task_id": task_id or each.task_id, "skipped": 0 if task_id else each.skipped + 1}
        rows.append({"schedule": each.name, "next_at": next_at, "now": now, **state})
    session.run_many(_ADVANCE, rows)
    return ticks


def _next_tick(now: float, cron: str, timezone: str) -> float:
    try:
        return Timing(cron, timezone).next_tick(now)
    except InvalidInput as error:
        raise Refused(f"this processor: {error}; install tzdata, or store it anew") from None


def _within_size(due: Iterable[DueSchedule]) -> Iterator[DueSchedule]:
    size = 0
    for each in due:
        yield each
        size += each.size
        if size >= _BATCH_BYTES:
            return


def _unfinished(session: Session, ids: Iterable[int | None]) -> set[int]:
    return set(session.values(_UNFINISHED, ids=json_list(filter(None, ids))))


def _add_tasks(session: Session, names: Sequence[str]) -> dict[str, int]:
    """Add the tasks of these schedules in this order, and return each one's id."""
    tasks: dict[str, NewTask] = {
        name: {"model": model, "payload": payload, "run_category": category}
        for name, model, payload, category in session.rows(_TASKS, names=json_list(names))
    }
    ids = adding.add_all(session, (tasks[name] for name in names))
    if len(ids) < len(names):
        raise Refused(TASK_DISCARDED)
    return dict(zip(names, ids, strict=True))
