"""Finds the problems that no processor reports: overdue schedules and hung tasks."""

from sqlalchemy import Integer, Text, bindparam, func, select

from queued.domain.rules import Rules
from queued.formatting import replace_invalid, utc
from queued.parsing.patterns import is_prefix, matches, stem
from queued.parsing.times import from_epoch
from queued.reports.types import Problem
from queued.store.expressions import Instant, sql_literal, unindexed
from queued.store.queries.search import in_category
from queued.store.session import Row, Session
from queued.store.tables import q, schedules

OVERDUE, HUNG = "overdue", "hung"
OVERDUE_SECONDS = 300
HUNG_SECONDS = 3600
MOST_PROBLEMS = 100

_s = schedules.c
_BEFORE = bindparam("before", type_=Instant)
_LENGTH = bindparam("length", type_=Integer)
_LATE = (
    select(_s.name, _s.run_category, _s.next_at)
    .where(_s.next_at < _BEFORE, _s.cron != "")
    .where(unindexed(func.substr(_s.run_category, 1, _LENGTH) == bindparam("stem", type_=Text)))
    .order_by(_s.next_at)
    .limit(bindparam("most", type_=Integer))
)
_LONG_RUNNING = select(q.id, q.model, q.run_category, q.last_processed, q.processor_id).where(
    q.holder.is_not(None), unindexed(q.timeout.is_(None) & (q.last_processed < _BEFORE))
)
_FINAL_ERRORS = select(func.count(q.id)).where(
    q.status == sql_literal("Error"), unindexed(q.run_at.is_(None) & (q.finished >= _BEFORE))
)


def late_ticks(
    session: Session, seconds: float, most: int = MOST_PROBLEMS, pattern: str = "*"
) -> list[Row]:
    """List the schedules whose tick is this late, with their categories and ticks, oldest first."""
    # One more character tells a name from the longer ones that begin with it.
    chosen = {"stem": stem(pattern), "length": len(stem(pattern)) + (not is_prefix(pattern))}
    return session.rows(_LATE, before=session.now() - seconds, most=most, **chosen)


def problems(
    session: Session, rules: Rules, category: str | None, processor: str | None = None
) -> list[Problem]:
    """List the problems of all categories or of some. For one processor, list its hung tasks."""
    found = [] if processor else _overdue(session, category or "*")
    return found + _hung(session, rules, category or "*", processor)


def recent_final_errors(session: Session, category: str | None) -> int:
    """Count the tasks that have failed for good in the last hour, and are still in Error."""
    chosen = [unindexed(in_category(category))] if category else []
    return int(session.value(_FINAL_ERRORS.where(*chosen), before=session.now() - 3600))


def _overdue(session: Session, pattern: str) -> list[Problem]:
    return [
        Problem(
            OVERDUE,
            f'the schedule "{name}" is overdue since {utc(from_epoch(tick))}; start a processor '
            "that has it, or remove it with `queue unschedule`",
            category,
        )
        for name, category, tick in late_ticks(session, OVERDUE_SECONDS, pattern=pattern)
    ]


def _hung(session: Session, rules: Rules, pattern: str, processor: str | None) -> list[Problem]:
    rows = session.rows(_LONG_RUNNING, before=session.now() - HUNG_SECONDS)
    return [
        Problem(
            HUNG,
            f"task {task_id} ({model}) seems hung, as it has run since {utc(from_epoch(began))} "
            "with no timeout; see `queue logs`, and cancel it or give its service a timeout",
            category,
            task_id,
        )
        for task_id, model, category, began, holder in sorted(rows)
        if processor in (None, holder)
        and matches(pattern, category)
        and rules.policy_in(model, replace_invalid(category)).timeout is None
    ][:MOST_PROBLEMS]
