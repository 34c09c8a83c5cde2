"""Finds the waiting tasks whose `run_at` or deadline has passed, and fails the overdue ones."""

from __future__ import annotations

from collections.abc import Sequence, Set
from functools import cache
from sys import float_info
from typing import Any, NamedTuple

from sqlalchemy import Select, not_, select

from queued.domain import execution
from queued.domain.batch import StatusChange
from queued.domain.checkpoints import FOREVER
from queued.domain.limit import CLOSURE_MARGIN
from queued.domain.waiting import CLOSED_LIMIT
from queued.store.categories import allowances, blocks
from queued.store.expressions import in_list, json_list, sql_literal, unindexed
from queued.store.horizons import FirstEntry
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import NOW, UNFINISHED, q
from queued.store.tasks import checkpoints, debouncing, lifecycle, transitions, trees
from queued.store.transaction import Transaction


class Timer(NamedTuple):
    """Describes an indexed column of instants, and how many of its tasks one cycle takes."""

    earliest: FirstEntry
    passed: Select[Any, Any]
    page: int


def _timer(condition: Any, order: list[Any], page: int) -> Timer:
    earliest = FirstEntry(order[0], condition)
    columns = select(q.id, debouncing.IS_WAITING_FOR_ADDS)
    passed = columns.where(condition, earliest.is_from_first, order[0] <= NOW)
    return Timer(earliest, passed.order_by(*order).limit(page), page)


_HAS_DEADLINE = q.deadline.is_not(None) & q.holder.is_(None) & UNFINISHED
RUN_AT = _timer(q.run_at.is_not(None), [q.run_at, q.id], 5000)
DEADLINE = _timer(_HAS_DEADLINE, [q.deadline], 500)
_STILL_OVERDUE = select(q.id).where(IDS, unindexed(_HAS_DEADLINE & (q.deadline <= NOW)))
_CLOSING_SNOOZES = select(q.id).where(
    q.run_at.is_not(None),
    unindexed(q.wait_reason.is_(None) & (q.wait_name == sql_literal(CLOSED_LIMIT))),
)


def passed(
    session: Session, timer: Timer, first: float, now: float, skip_locked: bool, skipped: Set[int]
) -> list[int]:
    """Return the first tasks whose time has come, but not those that are still being debounced.

    `first` is the earliest such time.
    """
    start = timer.earliest.starting_at(first)
    while True:
        query = _narrowed(timer.passed, skip_locked, bool(skipped))
        rows = session.rows(query, now=now, skipped=json_list(skipped), **start)
        debounced = [task_id for task_id, is_debounced in rows if is_debounced]
        unsettled = debouncing.still_being_added(session, debounced)
        if not unsettled:
            return [task_id for task_id, _ in rows]
        skipped = skipped | unsettled


def expire(transaction: Transaction, ids: Sequence[int]) -> list[StatusChange]:
    """Fail those of the tasks that are still waiting, and past their deadline."""
    session = transaction.session
    trees.lock_trees_of(session, ids)
    locked = lifecycle.load(transaction, ids)
    still_overdue = set(session.values(_STILL_OVERDUE, ids=json_list(ids), now=transaction.now))
    tasks = [task for task in locked if task.id in still_overdue]
    return lifecycle.finalize(transaction, tasks, "Error", execution.deadline_passed())


def end_closing_snoozes(session: Session) -> None:
    """Make ready the tasks that have closed a limit, so that none is overtaken after a reset.

    Those whose limit stays closed then wait for it like any other task.
    """
    transitions.wake(session, session.values(_CLOSING_SNOOZES), session.now())


def skip_next_delay(transaction: Transaction) -> bool:
    """Make the next delayed task due, and open the limits that it would outwait. It is for tests.

    It returns False if nothing was delayed. A wait that has no timeout is never skipped.
    """
    session, now = transaction.session, transaction.now
    next_due = session.value(RUN_AT.earliest.query) or FOREVER
    by = next_due + 2 * CLOSURE_MARGIN if next_due < FOREVER - 1 else float_info.max
    has_opened = allowances.end_closures(session, by, now)
    if has_opened:
        blocks.end_sooner(session, CLOSED_LIMIT, by, now)
    if next_due >= FOREVER - 1:
        return has_opened
    until = max(next_due, now)
    ids = passed(session, RUN_AT, next_due, until, False, set())
    transitions.promote(transaction, ids, until)
    if until > now:
        checkpoints.skip_waiting(session, ids, until, now)
    return has_opened or bool(ids)


@cache
def _narrowed(query: Select[Any, Any], skip_locked: bool, has_skipped: bool) -> Select[Any, Any]:
    if has_skipped:
        query = query.where(unindexed(not_(in_list(q.id, "skipped"))))
    return query.with_for_update(key_share=True, skip_locked=True) if skip_locked else query
