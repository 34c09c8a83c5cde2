"""Claims ready tasks for a processor, which is what counts their start."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby, starmap
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import bindparam, false, func, select, update

from queued.domain import chunks
from queued.domain.batch import ORDINARY, Batch, Lane, LaneClaim, WorkerKind
from queued.domain.execution import CLEANUP, RUN, TaskRow, new_tuple
from queued.errors import Conflict, Refused
from queued.store.backends.base import ROWS_CHANGED
from queued.store.expressions import json_list, sql_literal, unindexed
from queued.store.session import Session, as_named
from queued.store.statements import (
    IDS,
    INLINE_BYTES,
    PROCESSOR,
    READY_ROWS,
    SAME_REVISION,
    TASK_ROW,
    assign,
    update_all,
)
from queued.store.tables import STARTABLE, q, queue
from queued.store.tasks import adoption, calls, lifecycle, transitions, trees
from queued.store.transaction import Transaction

# The tasks chosen for one batch: each lane, with the rows to run in it.
Chosen = list[tuple[Lane, list[TaskRow]]]

_START_CLEANUP = (
    update(queue)
    .where(IDS, unindexed(STARTABLE), q.status != sql_literal("Pending"), SAME_REVISION)
    .values(
        holder=PROCESSOR,
        claim=bindparam("cycle"),
        parked=false(),
        cleanup_starts=func.coalesce(q.cleanup_starts, 0) + 1,
    )
)
_STILL_STARTABLE = select(q.id).where(IDS, unindexed(STARTABLE))
_UNCHANGED = _STILL_STARTABLE.where(SAME_REVISION)
_LOCK_AVAILABLE = _STILL_STARTABLE.with_for_update(key_share=True, skip_locked=True)
_STARTABLE_ROWS = TASK_ROW.where(IDS, unindexed(STARTABLE)).order_by(q.id)
_READY_IDS = READY_ROWS.with_only_columns(q.id)
_DOCUMENTS = select(q.payload, q.meta_data).where(IDS)
_ID = attrgetter("id")
_CLAIM_FIELDS = attrgetter("model", "status", "step", "executed", "revision")


class Claimant(NamedTuple):
    """Names the processor that claims tasks, and the cycle in which it does."""

    processor_id: int
    name: str
    cycle: int


def claim(
    transaction: Transaction,
    claimant: Claimant,
    chosen: Mapping[WorkerKind, Sequence[Chosen]],
    check_now: bool = True,
) -> dict[WorkerKind, list[Batch]]:
    """Mark the chosen tasks as started, and return them with all that a worker needs.

    Raises Conflict if a task has changed since it was read. Without `check_now` that may come from
    a later statement, which saves a round trip, and a trigger's veto is taken for a conflict too.
    """
    for (phase, is_trial, has_cleanup, revision), ids in _alike(transaction, chosen).items():
        if phase == CLEANUP:
            holder = {
                "processor": claimant.processor_id,
                "cycle": claimant.cycle,
                "revision": revision,
            }
            is_whole = update_all(
                transaction.session, _START_CLEANUP, ids, check_now=check_now, **holder
            )
        else:
            is_whole = transitions.start(
                transaction,
                ids,
                processor_id=claimant.processor_id,
                processor_name=claimant.name,
                cycle=claimant.cycle,
                phase=phase,
                is_trial=is_trial,
                has_cleanup=has_cleanup,
                revision=revision,
                check_now=check_now,
            )
        if not is_whole:
            if transaction.session.values(_UNCHANGED, ids=json_list(ids), revision=revision):
                raise Refused("the database: a trigger on queue discarded the update")
            raise Conflict(ROWS_CHANGED)
    # Siblings share one copy, since an ancestor's meta_data may be large.
    inherited: dict[int | None, list[str]] = {None: []}
    as_claim = partial(_lane_claim, transaction, claimant.cycle, inherited)

    def as_batch(lanes: Chosen) -> Batch:
        claims, first = list(starmap(as_claim, lanes)), lanes[0][1][0]
        is_chunk = chunks.is_chunked(first, transaction.rules.policy_for(first))
        return [chunks.as_one_claim(claims)] if is_chunk else claims

    return {kind: [as_batch(each) for each in chosen[kind] if each] for kind in chosen}


def _alike(
    transaction: Transaction, chosen: Mapping[WorkerKind, Sequence[Chosen]]
) -> dict[tuple[str, bool, bool, int], list[int]]:
    """Group ids by what a claim depends on: phase, is_trial, has_cleanup and revision."""
    alike: dict[tuple[str, bool, bool, int], list[int]] = defaultdict(list)
    every_row = (
        row for each in chosen.values() for batch in each for _, rows in batch for row in rows
    )
    for _, run in groupby(every_row, _CLAIM_FIELDS):
        rows = list(run)
        first = rows[0]
        # Only a service declares a cleanup, so the category makes no difference.
        has_cleanup = transaction.rules.policy_for(first).has_cleanup
        alike[first.phase, first.is_trial, has_cleanup, first.revision or 0] += map(_ID, rows)
    return alike


def claim_by_id(transaction: Transaction, ids: Sequence[int], claimant: Claimant | None) -> None:
    """Read, prepare and claim tasks as a cycle would, to see whether the database refuses that.

    Without a claimant, it stops before the claim.
    """
    rows = as_named(TaskRow, transaction.session.rows(_STARTABLE_ROWS, ids=json_list(ids)))
    prepared = filter(None, (prepare(transaction, row) for row in rows))
    chosen: Chosen = [((row.run_category, 0), [row]) for row in prepared]
    if claimant:
        claim(transaction, claimant, {ORDINARY: [chosen]})


def first_ready(session: Session, categories: Iterable[str], depth: int) -> list[int]:
    """Return the ids of the first ready tasks of each category."""
    found = (session.values(_READY_IDS, category=name, depth=depth) for name in categories)
    return [task_id for ids in found for task_id in ids]


def lock_available(session: Session, ids: Iterable[int]) -> set[int]:
    """Lock those of the tasks that nobody else has locked or changed, and return their ids."""
    return set(session.values(_LOCK_AVAILABLE, ids=json_list(ids)))


def prepare(transaction: Transaction, row: TaskRow) -> TaskRow | None:
    """Prepare a task that SQL has replayed or given a parent, or whose main code has succeeded.

    Returns None if it cannot start: it has changed, waits for children again, or fails for one.
    """
    if row.needs_adopting:
        return adoption.adopt_or_fail(transaction, row)
    if row.phase == CLEANUP or (row.phase == RUN and row.finished is None):
        return row
    trees.lock_roots(transaction.session, [row.root_id or row.id])
    task = next(iter(lifecycle.load(transaction, [row.id])), None)
    if task is None or task.status != row.status or task.holder is not None:
        return None
    if task.is_replaced:
        lifecycle.cancel_replaced(transaction, [task])
        return None
    if row.finished is not None:
        row = _grant_one_trial(transaction, row, task)
    if row.executed and trees.unfinished_child(transaction.session, row.id) is not None:
        transitions.wait_for_children(transaction, [row.id])
        lifecycle.unblock_categories(transaction, [task])
        return None
    if row.executed and lifecycle.fail_for_child(transaction, task):
        return None
    return row


def _grant_one_trial(transaction: Transaction, row: TaskRow, task: lifecycle.LockedTask) -> TaskRow:
    """Finish the replay that a plain UPDATE of the status has begun."""
    session = transaction.session
    allowed = lifecycle.policy_of(transaction, task).max_executions
    before = row.number_of_trials + 1 - allowed if allowed else row.number_of_trials
    # Main code that has succeeded is repeated only if nothing else is left to do.
    executed = bool(task.executed and (task.has_completed or trees.has_children(session, row.id)))
    if task.executed and not executed:
        calls.forget(session, [row.id])
    assign(session, [row.id], finished=None, replayed=True, trials_before=before, executed=executed)
    return row._replace(finished=None, trials_before=before, executed=executed)


def _lane_claim(
    transaction: Transaction,
    cycle: int,
    by_parent: dict[int | None, list[str]],
    lane: Lane,
    rows: list[TaskRow],
) -> LaneClaim:
    session, parent_id = transaction.session, rows[0].parent_id
    if parent_id not in by_parent:
        by_parent[parent_id] = [text or "{}" for text in trees.lineage(session, parent_id).values()]
    whole = [_with_documents(session, row) if row.size > INLINE_BYTES else row for row in rows]
    kinds = transaction.rules.goes_on_after(rows[0]) if len(rows) > 1 else ()
    values = lane, whole, cycle, transaction.now, by_parent[parent_id], kinds, (), None
    return new_tuple(LaneClaim, values)


def _with_documents(session: Session, row: TaskRow) -> TaskRow:
    """Read a large payload and meta_data, which the search for work leaves out."""
    payload, meta_data = session.row(_DOCUMENTS, ids=json_list([row.id])) or (None, None)
    return row._replace(payload=payload, meta_data=meta_data)
