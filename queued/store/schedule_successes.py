"""Keeps the time of each schedule's latest success, before the task that has it is deleted."""

from sqlalchemy import bindparam, select, update

from queued.store.database import Database
from queued.store.expressions import Instant, sql_literal, unindexed
from queued.store.tables import q, schedules

_s = schedules.c
_FINISHED = (
    select(q.finished)
    .where(q.id == _s.task_id, unindexed(q.status == sql_literal("Complete")))
    .scalar_subquery()
)
_UNNOTED = select(_s.name, _s.in_file, _FINISHED).where(
    bindparam("cutoff", type_=Instant) > _FINISHED,
    _s.last_success.is_(None) | (_s.last_success < _FINISHED),
)
_NOTE = (
    update(schedules)
    .where(_s.name == bindparam("schedule"), _s.in_file == bindparam("is_in_file"))
    .values(last_success=bindparam("at", type_=Instant))
)


def note_before(database: Database, cutoff: float) -> None:
    """Note the successes of the schedules' last tasks that finished before `cutoff`."""
    with database.session() as session:
        rows = sorted(session.rows(_UNNOTED, cutoff=cutoff))
    values = [{"schedule": name, "is_in_file": bool(flag), "at": at} for name, flag, at in rows]
    if values:
        database.write(lambda session: session.run_many(_NOTE, values))
