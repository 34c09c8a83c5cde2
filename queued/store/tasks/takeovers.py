"""Lets the tasks that debounced adds have inserted take their keys over from the former holders.

A former holder that has not succeeded gets `replaced_by`. If it has not started, it is merged into
the new one. If it waits to start again, it is cancelled. If it is running, asleep or final, that is
left to whatever would start it again.

A pending task cannot start before its takeover, and those of one key take over in order of id. So
the task that remains starts after every add that it replaces has committed.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from itertools import takewhile
from math import inf
from typing import NamedTuple

from sqlalchemy import select

from queued.domain.batch import StatusChange
from queued.domain.checkpoints import SUSPENDING
from queued.store.expressions import in_list, json_list, sql_literal, unindexed
from queued.store.horizons import FirstEntry
from queued.store.session import Session, as_named
from queued.store.statements import IDS, assign, locked_by_others
from queued.store.tables import PLACE, keys, q
from queued.store.tasks import key_rows, lifecycle, trees
from queued.store.tasks.debouncing import HAS_NOT_STARTED
from queued.store.tasks.key_rows import KeyRow
from queued.store.transaction import Transaction

PAGE = 500


class _Holder(NamedTuple):
    """Describes the task that a row of `queue_keys` names."""

    id: int
    run_category: str
    place: int
    created: float
    run_at: float | None
    executed: bool
    is_unstarted: bool
    has_started: bool
    is_suspended: bool


_k = keys.c
FIRST_PENDING = FirstEntry(_k.pending_id, _k.pending_id.is_not(None))
_PENDING = FIRST_PENDING.query.where(FIRST_PENDING.is_from_first).limit(10 * PAGE)
_KEYS_OF = select(_k.unique_key, _k.model).where(in_list(_k.pending_id, "ids"))
_HOLDERS = select(
    q.id,
    q.run_category,
    PLACE,
    q.created,
    q.run_at,
    q.executed,
    HAS_NOT_STARTED,
    q.first_processed.is_not(None),
    unindexed(q.wait_reason.in_(list(map(sql_literal, SUSPENDING)))),
).where(IDS)


def pending(session: Session, first: int) -> list[int]:
    """Return the first tasks that have yet to take their keys over, given the lowest such id."""
    return session.values(_PENDING, **FIRST_PENDING.starting_at(first))


def take_over(transaction: Transaction, ids: Sequence[int]) -> tuple[list[int], list[StatusChange]]:
    """Settle the keys of about PAGE of these pending tasks. Returns those, and the changes.

    It passes the tasks that a lock is in the way of.
    """
    settled: list[int] = []
    changes: list[StatusChange] = []
    for start in range(0, len(ids), PAGE):
        if len(settled) < PAGE:
            settled += _take_over_page(transaction, ids[start : start + PAGE], changes)
    return settled, changes


def _take_over_page(
    transaction: Transaction, ids: Collection[int], changes: list[StatusChange]
) -> list[int]:
    session = transaction.session
    groups = _lock_keys(session, ids)
    task_ids = {row.task_id for rows in groups for row in rows}
    busy = locked_by_others(session, task_ids)
    found = session.rows(_HOLDERS, ids=json_list(task_ids - busy)) if groups else []
    holders = {holder.id: holder for holder in as_named(_Holder, found)}
    settled: list[int] = []
    kept: list[KeyRow] = []
    dropped: list[KeyRow] = []
    for rows in groups:
        # An open add has locked the newest task at most, so the older ones need not wait for it.
        rows = list(takewhile(lambda row: row.task_id not in busy, rows))
        new = [row for row in rows if row.pending_id]
        settled += (row.task_id for row in new)
        tasks = [holders[row.task_id] for row in rows if row.task_id in holders]
        if winner := _winner(tasks, {row.task_id for row in new}):
            (own,) = (row for row in rows if row.task_id == winner.id)
            kept.append(own)
            dropped += (row for row in rows if row is not own)
            losers = [task for task in tasks if task is not winner and not task.executed]
            _continue_burst(session, winner, losers, own.debounce_max)
            changes += _replace(transaction, losers, winner.id)
        else:
            dropped += new
    key_rows.end_pending(session, kept)
    key_rows.drop(session, dropped)
    return settled


def _lock_keys(session: Session, ids: Collection[int]) -> list[list[KeyRow]]:
    """Lock the rows of each task's key, unless someone else has one. Pending ones come last."""
    wanted = set(session.rows(_KEYS_OF, ids=json_list(ids)))
    names = {key for key, _ in wanted}
    seen = key_rows.read(session, names)
    locked = key_rows.lock_available(session, names)
    missed = {row[:3] for row in seen} - {row[:3] for row in locked}
    wanted -= {row[:2] for row in missed}
    groups = defaultdict(list)
    for row in sorted(locked, key=lambda row: (row.pending_id or 0, row.task_id)):
        if row[:2] in wanted:
            groups[row[:2]].append(row)
    return list(groups.values())


def _winner(tasks: Sequence[_Holder], new: Set[int]) -> _Holder | None:
    """Choose the task that gets a key, or None if the new ones were all cancelled or deleted.

    One that was committed late wins over a higher id that has started without seeing that commit.
    """
    if not any(task.is_unstarted for task in tasks if task.id in new):
        return None
    return max((task for task in tasks if task.is_unstarted), key=lambda task: task.id)


def _continue_burst(
    session: Session, winner: _Holder, losers: Sequence[_Holder], debounce_max: float | None
) -> None:
    """Give the winner the age and the place in line of the tasks that are merged into it.

    Otherwise steady adds could postpone it for ever, in spite of `debounce_max`.
    """
    merged = [task for task in losers if task.is_unstarted]
    if not merged or winner.run_at is None:
        return
    created = min(task.created for task in (winner, *merged))
    latest = inf if debounce_max is None else created + debounce_max
    place = min(t.place for t in (winner, *merged) if t.run_category == winner.run_category)
    assign(session, [winner.id], created=created, run_at=min(winner.run_at, latest), place=place)


def _replace(transaction: Transaction, losers: Sequence[_Holder], by: int) -> list[StatusChange]:
    """Mark locked tasks as replaced, and cancel those that wait for a start or hold a category."""
    if not losers:
        return []
    ids = [task.id for task in losers]
    trees.lock_trees_of(transaction.session, ids)
    assign(transaction.session, ids, replaced_by=by)
    # One that was cancelled and then replayed before its first start is a request of its own.
    ending = [t.id for t in losers if t.is_unstarted or (t.has_started and not t.is_suspended)]
    tasks = lifecycle.load(transaction, ending)
    waiting = [task for task in tasks if not task.running and (task.holds or not task.final)]
    return lifecycle.cancel_replaced(transaction, waiting)
