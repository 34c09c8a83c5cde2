"""Lists the schedules of the configuration and those in the database, with their state."""

from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import Integer, Select, Text, bindparam, literal, or_, select

from queued.domain.schedule import NewSchedule, Timing
from queued.parsing.times import from_epoch
from queued.payloads import letter_case
from queued.payloads.values import MAX_INTEGER, load_object
from queued.reports.types import ScheduleStatus
from queued.store.expressions import contains_in_any_case, in_list, json_list
from queued.store.schedules import last_tasks
from queued.store.session import Session
from queued.store.tables import IS_STORED, schedules

_SEARCHED = ("name", "model", "run_category")

_s = schedules.c
_ALL = (
    select(schedules)
    .where(IS_STORED)
    .order_by(_s.name)
    .limit(bindparam("limit", type_=Integer))
    .offset(bindparam("offset", type_=Integer))
)
_COPIED_IN = select(schedules).where(in_list(_s.name, "names"), ~IS_STORED)
_NEVER_FIRED = dict.fromkeys(("next_at", "last_tick", "task_id", "last_success")) | {
    "skipped": 0,
    "in_file": True,
}


def page(
    session: Session,
    configured: Mapping[str, NewSchedule],
    *,
    upcoming: int,
    search: str | None,
    offset: int,
    limit: int | None,
) -> list[ScheduleStatus]:
    """List the configured schedules in their own order, and then the stored ones by name."""
    limit = MAX_INTEGER if limit is None else limit
    names = [name for name, each in configured.items() if _matches(search or "", name, each)]
    rows = _with_state(session, [configured[name] for name in names[offset:][:limit]])
    if len(rows) < limit:
        rest = {"offset": max(0, offset - len(names)), "limit": limit - len(rows)}
        rows += session.mappings(_stored_matching(search) if search else _ALL, **rest)
    tasks = last_tasks(session, [row["task_id"] for row in rows])
    now = session.now()

    @cache
    def ticks(cron: str, timezone: str, next_at: float | None) -> list[datetime]:
        return Timing(cron, timezone).upcoming(next_at, now, upcoming)

    def status(row: Mapping[str, Any]) -> ScheduleStatus:
        last_status, is_unfinished, succeeded_at = tasks[row["task_id"]]
        return ScheduleStatus(
            **{key: row[key] for key in ("name", "cron", "timezone", "model", "run_category")},
            upcoming=list(ticks(row["cron"], row["timezone"], row["next_at"])),
            last_task_id=row["task_id"],
            last_status=last_status,
            payload=load_object(row["payload"], "payload"),
            stored=not row["in_file"],
            last_tick=from_epoch(row["last_tick"]),
            skipped=row["skipped"],
            skipping=bool(row["skipped"] and is_unfinished),
            last_success=from_epoch(succeeded_at or row["last_success"]),
        )

    return list(map(status, rows))


def _with_state(session: Session, entries: list[NewSchedule]) -> list[dict[str, Any]]:
    """Describe the file's entries as rows. A next tick counts only if it is of the same line."""
    names = json_list(each.name for each in entries)
    copied = {row["name"]: row for row in session.mappings(_COPIED_IN, names=names)}
    rows = []
    for entry in entries:
        row = copied.get(entry.name, _NEVER_FIRED | entry._asdict())
        timing = Timing(entry.cron, entry.timezone)
        is_same = timing.has_same_ticks(Timing(row["cron"], row["timezone"]))
        rows.append(row | entry._asdict() | {"next_at": row["next_at"] if is_same else None})
    return rows


def _stored_matching(search: str) -> Select[Any]:
    text = literal(search, Text)
    return _ALL.where(or_(*(contains_in_any_case(_s[name], text) for name in _SEARCHED)))


def _matches(search: str, name: str, entry: NewSchedule) -> bool:
    texts = name, entry.model, entry.run_category
    return any(letter_case.fold(search) in letter_case.fold(text) for text in texts)
