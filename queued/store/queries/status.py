"""Counts the tasks for `queue status`."""

import contextlib
from datetime import UTC, datetime

from sqlalchemy import case, func, literal_column, null, select, union_all

from queued.domain.execution import WAITING
from queued.domain.rules import Rules
from queued.domain.task import Status
from queued.errors import DatabaseError
from queued.parsing.patterns import span
from queued.parsing.times import from_epoch
from queued.reports.overview import CategoryCounts, Grouping, Overview, merged
from queued.reports.types import ProcessorStatus, QueueStatus
from queued.store import outbox
from queued.store.categories import blocks, lanes, pauses
from queued.store.database import Database
from queued.store.expressions import sql_literal, unindexed
from queued.store.processors import leases
from queued.store.queries import finished, health
from queued.store.queries.finished import FinishedCount
from queued.store.queries.search import in_category
from queued.store.session import Session, as_named
from queued.store.tables import HOLDING, NOW, READY, RUN_ORDER, UNFINISHED, flag, q, queue

_PENDING = q.status == sql_literal("Pending")
_ERROR = q.status == sql_literal("Error")
# A run_at in the past stays in its row for as long as no processor runs.
_IS_DUE = (_PENDING & q.run_at.is_(None)) | ((q.run_at <= NOW) & (_PENDING | _ERROR))
_DUE_SINCE = case((q.run_at > q.created, q.run_at), else_=func.coalesce(q.due, q.created))
_COUNTS = select(
    q.run_category,
    *(func.count().filter(q.status == sql_literal(status)) for status in Status),
    func.count().filter(_IS_DUE),
    func.min(_DUE_SINCE).filter(_IS_DUE),
    literal_column("0"),
    null(),
).group_by(q.run_category)
_IS_OPEN = unindexed(_PENDING | (q.status == sql_literal("Processing")))
_IS_UNCLAIMED = unindexed(q.holder.is_(None))
_IS_UNTIMED = unindexed(q.run_at.is_(None))
_OPEN_PARENTS = (
    select(q.parent_id).where(q.parent_id.is_not(None), UNFINISHED).distinct().subquery("parents")
)
# Each part has an index. Together they hold every task that is not Complete or Cancelled, once.
_UNFINISHED_COUNTS = union_all(
    _COUNTS.where(_ERROR),
    _COUNTS.where(READY, _IS_OPEN),
    _COUNTS.where(q.holder.is_not(None), _IS_OPEN),
    _COUNTS.where(q.run_at.is_not(None), _IS_UNCLAIMED, _IS_OPEN),
    _COUNTS.where(flag(q.parked), _IS_UNCLAIMED, _IS_UNTIMED, _IS_OPEN),
    _COUNTS.select_from(_OPEN_PARENTS.join(queue, q.id == _OPEN_PARENTS.c.parent_id)).where(
        unindexed((q.step == sql_literal(WAITING)) & (q.status == sql_literal("Processing"))),
        unindexed(~flag(q.parked)),
        _IS_UNCLAIMED,
        _IS_UNTIMED,
    ),
)
_RUNNING = select(q.run_category).where(q.holder.is_not(None))
_HELD = (
    select(q.id, q.run_category, q.status, q.run_at)
    .where(HOLDING)
    .order_by(q.run_category, *RUN_ORDER)
)


def status(
    session: Session,
    rules: Rules,
    category: str | None,
    *,
    fold: Grouping,
    kept: FinishedCount | None = None,
) -> QueueStatus:
    """Describe the queue. Given a count of its finished tasks, it reads only the others."""
    now = session.now()
    chosen = [] if category is None else [in_category(category)]
    if kept:
        unfinished = as_named(CategoryCounts, session.rows(_UNFINISHED_COUNTS, now=now))
        counts = merged([*kept.groups, *unfinished])
    else:
        counts = as_named(CategoryCounts, session.rows(_COUNTS.where(*chosen), now=now))
    overview = _overview(session, rules, category, now)
    registered = processor_statuses(session)
    problems = health.problems(session, rules, category)
    advice = overview.advice(counts, registered, complete=category is None)
    return QueueStatus(
        categories=overview.lines(counts, category, fold),
        processors=registered,
        paused=list(overview.pauses),
        unsent_messages=outbox.count_unsent(session),
        notes=[*overview.warnings(registered, problems), *advice],
        finished_as_of=from_epoch(kept.at) if kept else None,
        problems=problems,
        advice=advice,
    )


def warnings(session: Session, rules: Rules, category: str | None) -> list[str]:
    """Return those notes of a status that are quick to find, as they need no counts."""
    overview = _overview(session, rules, category, session.now())
    return overview.warnings(processor_statuses(session), health.problems(session, rules, category))


def _overview(session: Session, rules: Rules, category: str | None, now: float) -> Overview:
    chosen = [] if category is None else [in_category(category)]
    holders = {
        name: task_id
        for task_id, name, *state in reversed(session.rows(_HELD.where(*chosen)))
        if rules.is_blocked_by(name, *state)
    }
    blocked = blocks.current(session, span(category or "*"))
    running = set(session.values(_RUNNING))
    return Overview(rules, now, pauses.all_patterns(session), holders, blocked, running)


def whole_status(database: Database, rules: Rules, *, fold: Grouping, exact: bool) -> QueueStatus:
    """Describe all categories, with the kept count of finished tasks if they are very many."""
    with database.session() as session:
        kept = finished.read(session)
    if kept and not exact and (fold is True or kept.patterns == sorted(rules.categories)):
        return database.read(lambda each: status(each, rules, None, fold=fold, kept=kept))
    with database.session() as session:
        found = status(session, rules, None, fold=fold)
    total = sum(line.counts["Complete"] + line.counts["Cancelled"] for line in found.categories)
    if kept or total >= finished.MANY:
        with contextlib.suppress(DatabaseError):  # A reader need not have the right to write.
            finished.recount(database, rules)
    return found


def processor_statuses(session: Session) -> list[ProcessorStatus]:
    now = session.now()
    running = lanes.count_running(session)
    return [
        ProcessorStatus(
            name=each.name,
            host=each.host,
            pid=each.pid,
            workers=each.workers,
            categories=each.categories,
            lanes=running.get(each.id, 0),
            started=datetime.fromtimestamp(each.started, UTC),
            last_seen=datetime.fromtimestamp(each.renewed, UTC),
            alive=each.expires > now,
            problems=each.problems if each.expires > now else [],
            slots=each.slots if each.expires > now else 0,
            slots_in_use=each.slots_in_use if each.expires > now else 0,
        )
        for each in leases.everyone(session)
    ]
