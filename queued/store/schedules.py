"""Keeps the schedules, and fires them in batches.

A tick is fired under the lock of its schedule's row, in the transaction that moves `next_at` on. So
it fires once across all processors, and a clock that steps back repeats nothing. An entry of the
configuration file is a row like any other, which a processor copies in before it fires it.
"""

from collections.abc import Collection, Sequence, Set
from functools import cache, partial
from typing import Any, NamedTuple

from sqlalchemy import bindparam, delete, func, literal_column, not_, select, update

from queued.config.settings import ScheduleSettings
from queued.domain.new_task import NewTask, new_task
from queued.domain.schedule import NewSchedule, Timing
from queued.errors import InvalidInput, Refused
from queued.store.backends.base import TASK_DISCARDED
from queued.store.backends.portable import Upsert
from queued.store.expressions import Instant, byte_length, in_list, json_list, unindexed
from queued.store.session import Session, as_named
from queued.store.statements import IDS
from queued.store.tables import IS_STORED, NOW, UNFINISHED, q, schedules
from queued.store.tasks import adding

# The most that one cycle fires, so that it soon gets on with starting tasks.
_BATCH_TICKS = 200
_BATCH_BYTES = 8 * 1024 * 1024
_IDS_PER_QUERY = 10_000


class Tick(NamedTuple):
    """Says what came of a schedule's tick."""

    added: int | None
    # The unfinished task for whose sake the tick was skipped.
    skipped_for: int | None


class LastTask(NamedTuple):
    """Describes the task that a schedule added last. The default is for none, or a deleted one."""

    status: str | None = None
    is_unfinished: bool = False
    succeeded_at: float | None = None


class _Row(NamedTuple):
    """Holds a locked schedule."""

    name: str
    in_file: bool
    cron: str
    timezone: str
    model: str
    payload: str
    run_category: str
    last_tick: float | None
    task_id: int | None
    skipped: int

    @property
    def key(self) -> dict[str, Any]:
        return {"schedule": self.name, "in_file": bool(self.in_file)}


_s = schedules.c
_KEY: dict[str, Any] = {"name": bindparam("schedule"), "in_file": bindparam("in_file")}
_HAS_KEY = (_s.name == _KEY["name"]) & (_s.in_file == _KEY["in_file"])
_ENTRY = NewSchedule._fields[1:]
_NEXT_AT = bindparam("next_at", type_=Instant)
_ROWS = select(*(_s[name] for name in _Row._fields))
_UPDATE = update(schedules).where(_HAS_KEY)

_CREATE_BLANK = Upsert(
    schedules, {**_KEY, **dict.fromkeys(_ENTRY, ""), "next_at": NOW, "skipped": 0}
)
_LINE = select(_s.cron).where(_HAS_KEY)
_LOCK = _ROWS.where(_HAS_KEY).with_for_update()
_REPLACE = _UPDATE.values({name: bindparam(name) for name in (*_ENTRY, "categories")})
_REPLACE_WITH_TICK = _REPLACE.values(next_at=_NEXT_AT)
_DELETE = delete(schedules).where(_HAS_KEY)
_COPIED_IN = select(_s.name, _s.categories).where(
    _s.in_file == literal_column("true"), _s.cron != ""
)
_FILE_ENTRIES = (
    select(*(_s[name] for name in NewSchedule._fields))
    .where(~IS_STORED, _s.categories.is_not(None), _s.model != "")
    .order_by(_s.name)
)
_RETIRE = _UPDATE.values(cron="")
_NOTE_TASK = _UPDATE.values(
    task_id=bindparam("task_id"),
    skipped=bindparam("skipped"),
    last_success=func.coalesce(bindparam("success", type_=Instant), _s.last_success),
)
_ADVANCE = _NOTE_TASK.values(next_at=_NEXT_AT, last_tick=NOW)
_LAST_TASKS = select(q.id, q.status, unindexed(UNFINISHED), q.finished).where(IDS)

_MAY_FIRE = unindexed(IS_STORED & not_(in_list(_s.name, "skipped")))
_EARLIEST = select(_s.next_at).where(_MAY_FIRE).order_by(_s.next_at).limit(literal_column("1"))
_FIRST_DUE = (
    select(_s.name, byte_length(_s.payload))
    .where(_s.next_at <= NOW, _MAY_FIRE)
    .order_by(_s.next_at)
    .limit(_BATCH_TICKS)
    .with_for_update(skip_locked=True)
)
_NAMED_DUE = _ROWS.where(
    in_list(_s.name, "names"),
    unindexed((_s.next_at <= NOW) & (IS_STORED | in_list(_s.name, "configured"))),
).with_for_update(skip_locked=True)


def from_file(name: str, settings: ScheduleSettings) -> NewSchedule:
    task = new_task(settings.model_dump(include={"model", "payload", "run_category"}))
    return NewSchedule(name, settings.cron, settings.timezone, **task)


def store(session: Session, schedule: NewSchedule, *, keeps_zone: bool = False) -> None:
    """Add an application's schedule, or replace it.

    With `keeps_zone`, the given zone is only for a schedule that is new.
    """
    row = _lock_or_create(session, schedule.name, in_file=False)
    if keeps_zone and row.timezone:
        schedule = schedule._replace(timezone=row.timezone)
    # The clock is read under the lock, or a tick that has just fired could be the next one.
    _replace(session, row, schedule, after=session.now())


def copy_in(
    session: Session,
    schedule: NewSchedule,
    categories: Sequence[str],
    now: float,
    copied_at: float | None = None,
) -> None:
    """Store an entry of the file of a processor for `categories`.

    If it has done so before, at `copied_at`, a peer with another file may have replaced the line
    since. The entry then gets back a tick that has come meanwhile, unless the peer has fired since.
    """
    row = _lock_or_create(session, schedule.name, in_file=True)
    after = now if copied_at is None else max(copied_at, row.last_tick or 0)
    _replace(session, row, schedule, after=after, categories=json_list(categories))


def retire_removed(session: Session, names: Collection[str], categories: Sequence[str]) -> None:
    """End the ticks of the entries that have left the file, in case they come back.

    A processor for other categories may have a file of its own, so its entries are left alone.
    """
    ours = json_list(categories)
    for name, theirs in sorted(session.rows(_COPIED_IN)):
        if theirs == ours and name not in names:
            session.run(_RETIRE, schedule=name, in_file=True)


def is_in_file(session: Session, name: str) -> bool:
    """Tell whether processors last ran with this name in their file."""
    return bool(session.value(_LINE, schedule=name, in_file=True))


def retire(session: Session, name: str) -> bool:
    """End the ticks of a file's entry, until a processor whose file has it copies it in again."""
    return is_in_file(session, name) and bool(session.run(_RETIRE, schedule=name, in_file=True))


def remove(session: Session, name: str) -> bool:
    return bool(session.run(_DELETE, schedule=name, in_file=False))


def run_now(session: Session, name: str, entry: NewSchedule | None) -> tuple[int | None, bool]:
    """Add a schedule's task, unless its last is unfinished. Return either's id, and if it is new.

    `entry` is the file's. Without one, the id is None unless a stored schedule has the name.
    """
    row = _lock_or_create(session, name, in_file=True) if entry else _lock(session, name, False)
    if row is None:
        return None, False
    last = last_tasks(session, [row.task_id])[row.task_id]
    if last.is_unfinished:
        return row.task_id, False
    (task_id,) = _add_tasks(session, [entry or row])
    session.run(_NOTE_TASK, **row.key, task_id=task_id, skipped=0, success=last.succeeded_at)
    return task_id, True


def earliest_tick(session: Session, skipped: Set[str]) -> float | None:
    """Return the next tick of any stored schedule, other than the skipped ones."""
    next_at: float | None = session.value(_EARLIEST, skipped=json_list(skipped))
    return next_at


def lock_due(session: Session, now: float, skipped: Set[str]) -> list[str]:
    """Lock one batch of the stored schedules that are due. It passes those that are locked."""
    names, total = [], 0
    for name, size in session.rows(_FIRST_DUE, now=now, skipped=json_list(skipped)):
        if total >= _BATCH_BYTES:
            break
        names.append(name)
        total += size
    return names


def fire(
    session: Session, names: Sequence[str], now: float, configured: Collection[str]
) -> dict[str, Tick]:
    """Move on those that are due, and add the task of each whose last task has finished.

    `configured` are the entries that the caller has just copied in. No other entry of a file fires,
    and a stored schedule that has one of their names adds nothing.
    """
    lists = {"names": json_list(names), "configured": json_list(configured)}
    due = as_named(_Row, session.rows(_NAMED_DUE, now=now, **lists))
    if not due:
        return {}
    places = {name: place for place, name in enumerate(names)}
    due.sort(key=lambda row: places[row.name])
    next_tick = cache(partial(_next_tick, now))
    next_ticks = [next_tick(row.cron, row.timezone) for row in due]
    last = last_tasks(session, [row.task_id for row in due])
    in_force = [row for row in due if row.in_file or row.name not in configured]
    firing = [row for row in in_force if not last[row.task_id].is_unfinished]
    added = dict(zip(firing, _add_tasks(session, firing), strict=True))
    states = [
        {"task_id": added.get(row, row.task_id), "skipped": 0 if row in added else row.skipped + 1}
        | {"next_at": next_at, "now": now, "success": last[row.task_id].succeeded_at, **row.key}
        for row, next_at in zip(due, next_ticks, strict=True)
    ]
    session.run_many(_ADVANCE, states)
    return {
        row.name: Tick(added.get(row), None if row in added else row.task_id) for row in in_force
    }


def last_tasks(session: Session, ids: Sequence[int | None]) -> dict[int | None, LastTask]:
    found = dict.fromkeys(ids, LastTask())
    given = list(filter(None, ids))
    for at in range(0, len(given), _IDS_PER_QUERY):
        rows = session.rows(_LAST_TASKS, ids=json_list(given[at : at + _IDS_PER_QUERY]))
        for task_id, status, is_unfinished, finished in rows:
            succeeded_at = finished if status == "Complete" else None
            found[task_id] = LastTask(status, bool(is_unfinished), succeeded_at)
    return found


def entries_in_use(session: Session) -> dict[str, NewSchedule] | None:
    """Return the entries of the processors' files by name, or None if none has ever had one."""
    rows = session.rows(_FILE_ENTRIES)
    return {row[0]: NewSchedule(*row) for row in rows if row[1]} if rows else None


def _lock(session: Session, name: str, in_file: bool) -> _Row | None:
    row = session.row(_LOCK, schedule=name, in_file=in_file)
    return _Row(*row) if row else None


def _lock_or_create(session: Session, name: str, *, in_file: bool) -> _Row:
    """Lock a schedule's row. A new one has no line, and so no ticks."""
    while True:
        with session.backend.inserting_once(session, f"schedule {name}"):
            session.backend.upsert(session, _CREATE_BLANK, schedule=name, in_file=in_file, now=0.0)
        # Another transaction can delete it between the two statements.
        if row := _lock(session, name, in_file):
            return row


def _replace(
    session: Session, row: _Row, new: NewSchedule, *, after: float, categories: str | None = None
) -> None:
    """Give a row another entry. If that has other ticks, its next is the first after `after`."""
    values = {name: getattr(new, name) for name in _ENTRY} | row.key | {"categories": categories}
    timing = Timing(new.cron, new.timezone)
    if timing.has_same_ticks(Timing(row.cron, row.timezone)):
        session.run(_REPLACE, **values)
    else:
        session.run(_REPLACE_WITH_TICK, next_at=timing.next_tick(after), **values)


def _next_tick(now: float, cron: str, timezone: str) -> float:
    try:
        return Timing(cron, timezone).next_tick(now)
    except InvalidInput as error:
        raise Refused(f"this processor: {error}; install tzdata, or store it anew") from None


def _add_tasks(session: Session, entries: Sequence[_Row | NewSchedule]) -> list[int]:
    """Add the tasks of these schedules in this order, and return their ids."""
    tasks: list[NewTask] = [
        {"model": each.model, "payload": each.payload, "run_category": each.run_category}
        for each in entries
    ]
    ids = adding.add_all(session, tasks)
    if len(ids) < len(tasks):
        raise Refused(TASK_DISCARDED)
    return ids
