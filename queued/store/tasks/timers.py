"""Tasks that become due, and deadlines that pass."""

from functools import cache
from typing import NamedTuple

from sqlalchemy import ClauseElement, case, null, select, update

from queued.model import execution
from queued.store.expressions import json_list, sql_literal, unindexed
from queued.store.statements import IDS
from queued.store.tables import NOW, UNFINISHED, q, queue
from queued.store.tasks import trees
from queued.store.tasks.lifecycle import Transaction

_PROMOTE_CHUNK = 5000
_EXPIRE_CHUNK = 500

HAS_DEADLINE = q.deadline.is_not(None) & q.holder.is_(None) & UNFINISHED
_OVERDUE = (
    select(q.id).where(HAS_DEADLINE, q.deadline <= NOW).order_by(q.deadline).limit(_EXPIRE_CHUNK)
)
_OVERDUE_AND_FREE = _OVERDUE.with_for_update(key_share=True, skip_locked=True)
_PROMOTE = (
    update(queue)
    .where(IDS, unindexed(q.run_at <= NOW))
    .values(
        status=case((q.status == sql_literal("Error"), sql_literal("Pending")), else_=q.status),
        due=case((q.run_at > q.created, q.run_at)),
        run_at=null(),
    )
)


class SweepResult(NamedTuple):
    found_any: bool
    # False if there are more than one call takes.
    caught_up: bool


@cache
def _due(skip_locked: bool) -> ClauseElement:
    due = select(q.id).where(q.run_at.is_not(None), q.run_at <= NOW)
    due = due.order_by(q.run_at, q.id).limit(_PROMOTE_CHUNK)
    return due.with_for_update(key_share=True, skip_locked=True) if skip_locked else due


def promote_due(
    changes: Transaction, *, skip_locked: bool, until: float | None = None
) -> SweepResult:
    """Move due tasks into the ready index."""
    now = changes.now if until is None else until
    ids = changes.session.values(_due(skip_locked), now=now)
    changes.session.run(_PROMOTE, ids=json_list(ids), now=now)
    return SweepResult(bool(ids), len(ids) < _PROMOTE_CHUNK)


def expire_overdue(changes: Transaction, *, skip_locked: bool) -> SweepResult:
    """Fail the waiting tasks whose deadline has passed."""
    session = changes.session
    ids = session.values(_OVERDUE_AND_FREE if skip_locked else _OVERDUE, now=changes.now)
    trees.lock_trees_of(session, ids)
    states = [state for state in changes.load(ids) if not state.final and state.holder is None]
    changes.finalize(states, "Error", execution.deadline_passed())
    return SweepResult(bool(ids), len(ids) < _EXPIRE_CHUNK)
