"""Lists the schedules of the configuration and those in the database, with their state."""

from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import Integer, Select, Text, bindparam, literal, or_, select

from queued.config.settings import ScheduleSettings
from queued.domain.schedule import Timing
from queued.parsing.times import from_epoch
from queued.payloads import letter_case
from queued.payloads.values import MAX_INTEGER, load_object
from queued.reports.types import ScheduleStatus
from queued.store import schedules
from queued.store.expressions import contains_in_any_case, in_list, json_list
from queued.store.session import Session
from queued.store.tables import UNFINISHED, q, stored_schedules

_SEARCHED = ("name", "model", "run_category")
_IDS_PER_QUERY = 10_000

_s = stored_schedules.c
_ALL = (
    select(stored_schedules)
    .order_by(_s.name)
    .limit(bindparam("limit", type_=Integer))
    .offset(bindparam("offset", type_=Integer))
)
_TASKS = select(q.id, q.status, UNFINISHED).where(in_list(q.id, "ids"))


def page(
    session: Session,
    configured: Mapping[str, ScheduleSettings],
    *,
    upcoming: int,
    search: str | None,
    offset: int,
    limit: int | None,
) -> list[ScheduleStatus]:
    """List the configured schedules in their own order, and then the stored ones by name."""
    limit = MAX_INTEGER if limit is None else limit
    names = [name for name, each in configured.items() if _matches(search or "", name, each)]
    rows = [schedules.describe(session, name, configured[name]) for name in names[offset:][:limit]]
    if len(rows) < limit:
        rest = {"offset": max(0, offset - len(names)), "limit": limit - len(rows)}
        found = session.mappings(_stored_matching(search) if search else _ALL, **rest)
        rows += (row | {"stored": True} for row in found)
    tasks = _last_tasks(session, [row["task_id"] for row in rows if row["task_id"]])
    now = session.now()

    @cache
    def ticks(cron: str, timezone: str, next_at: float | None) -> list[datetime]:
        return Timing(cron, timezone).upcoming(next_at, now, upcoming)

    def status(row: Mapping[str, Any]) -> ScheduleStatus:
        last_status, is_unfinished = tasks.get(row["task_id"], (None, False))
        return ScheduleStatus(
            **{key: row[key] for key in ("name", "cron", "timezone", "model", "run_category")},
            upcoming=list(ticks(row["cron"], row["timezone"], row["next_at"])),
            last_task_id=row["task_id"],
            last_status=last_status,
            payload=load_object(row["payload"], "payload"),
            stored=row["stored"],
            last_tick=from_epoch(row["last_tick"]),
            skipped=row["skipped"],
            skipping=bool(row["skipped"] and is_unfinished),
        )

    return list(map(status, rows))


def _stored_matching(search: str) -> Select[Any]:
    text = literal(search, Text)
    return _ALL.where(or_(*(contains_in_any_case(_s[name], text) for name in _SEARCHED)))


def _matches(search: str, name: str, settings: ScheduleSettings) -> bool:
    texts = name, settings.model, settings.run_category
    return any(letter_case.fold(search) in letter_case.fold(text) for text in texts)


def _last_tasks(session: Session, ids: list[int]) -> dict[int, tuple[str, bool]]:
    """Return each task's status, and whether it is unfinished."""
    chunks = (ids[at : at + _IDS_PER_QUERY] for at in range(0, len(ids), _IDS_PER_QUERY))
    rows = (row for chunk in chunks for row in session.rows(_TASKS, ids=json_list(chunk)))
    return {task_id: (status, bool(is_unfinished)) for task_id, status, is_unfinished in rows}
