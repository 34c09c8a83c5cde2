"""Counts the tasks for `queue status`, in one pass over the table."""

from collections import defaultdict
from datetime import UTC, datetime

from sqlalchemy import case, func, select

from queued.model.overview import CategoryCounts, Grouping, Overview
from queued.model.reports import ProcessorStatus, QueueStatus
from queued.model.rules import Rules
from queued.model.task import Status
from queued.store import outbox
from queued.store.coordination import blocking, lanes, problems, processors
from queued.store.expressions import sql_literal
from queued.store.queries.search import in_category
from queued.store.session import Session, as_named
from queued.store.tables import HOLDING, NOW, q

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
).group_by(q.run_category)
_HELD = select(q.run_category).where(HOLDING)


def status(session: Session, rules: Rules, category: str | None, *, fold: Grouping) -> QueueStatus:
    now = session.now()
    chosen = [] if category is None else [in_category(category)]
    counts = as_named(CategoryCounts, session.rows(_COUNTS.where(*chosen), now=now))
    holding = session.values(_HELD.where(*chosen))
    held = {name for name in holding if rules.category(name).on_error == "hold"}
    overview = Overview(rules, now, blocking.all_pauses(session), held)
    registered = processor_statuses(session)
    return QueueStatus(
        categories=overview.lines(counts, category, fold),
        processors=registered,
        paused=list(overview.pauses),
        unsent_messages=outbox.count_unsent(session),
        notes=overview.notes(counts, registered, complete=category is None),
    )


def processor_statuses(session: Session) -> list[ProcessorStatus]:
    now = session.now()
    lanes_held = lanes.counts(session)
    everyone = processors.everyone(session)
    alive = [each.id for each in everyone if each.expires > now]
    published = problems.read(session, alive)
    slots = defaultdict(problems.Slots, problems.read_slots(session, alive))
    return [
        ProcessorStatus(
            name=each.name,
            host=each.host,
            pid=each.pid,
            workers=each.workers,
            categories=each.categories,
            lanes=lanes_held.get(each.id, 0),
            started=datetime.fromtimestamp(each.started, UTC),
            last_seen=datetime.fromtimestamp(each.renewed, UTC),
            alive=each.expires > now,
            problems=published.get(each.id, []),
            slots=slots[each.id].total,
            slots_in_use=slots[each.id].in_use,
        )
        for each in everyone
    ]
