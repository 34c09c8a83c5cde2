"""Stores what workers report: outcomes, tasks that were not started, and updates."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, null, select, update

from queued.domain import execution
from queued.domain.batch import LaneResult, MetaUpdate, StatusChange, TaskUpdate
from queued.domain.chunks import passed_by_failure
from queued.domain.execution import CLEANUP, RETURNED, Outcome, TaskRow
from queued.errors import InvalidInput
from queued.payloads.values import VERBATIM, dump_object, load_object
from queued.store.expressions import clock, json_list, unindexed
from queued.store.outbox import Event
from queued.store.session import Session
from queued.store.statements import EXISTING, HELD_BY_PROCESSOR, IDS, assign
from queued.store.tables import flag, q, queue
from queued.store.tasks import announcing, lifecycle, transitions, trees
from queued.store.transaction import Transaction

_HAND_BACK_CLEANUP = (
    update(queue)
    .where(IDS, HELD_BY_PROCESSOR)
    .values(holder=null(), cleanup_starts=q.cleanup_starts - 1)
)
_OPEN_STARTS = select(q.id, q.claim).where(IDS, HELD_BY_PROCESSOR)
_LOCK_STARTS = (
    select(clock())
    .where(IDS, HELD_BY_PROCESSOR, unindexed(q.claim == bindparam("cycle")))
    .order_by(q.id)
    .with_for_update(key_share=True)
)
_NOT_TO_START = EXISTING.where(
    unindexed((flag(q.stopping) | q.replaced_by.is_not(None)) & q.holder.is_(None))
)
_META = select(q.meta_data).where(IDS).with_for_update(key_share=True)


class Recorded(NamedTuple):
    """Says what storing some results has changed."""

    # The plain tasks that became Complete. They are many, so each stays as it was reported.
    completed: list[tuple[TaskRow, Outcome]]
    # Every other change, those of parents and descendants included.
    changes: list[StatusChange]


class _Start(NamedTuple):
    """Pairs a started task with its outcome, and the cycle that claimed it."""

    row: TaskRow
    outcome: Outcome
    cycle: int


def record(
    transaction: Transaction,
    processor_id: int,
    results: Collection[LaneResult],
    updates: Iterable[TaskUpdate],
) -> Recorded:
    """Store the results and updates of a processor's tasks, with a few reads for them all."""
    plain, others = _split_off_plain(transaction, results)
    roots = {result.claim.rows[0].root_id or result.claim.rows[0].parent_id for result in results}
    roots |= {start.row.root_id or start.row.id for start in others}
    trees.lock_roots(transaction.session, filter(None, roots))
    write_updates(transaction.session, updates)
    # Successes go first: one that was reported wins over a cancel that a failure brings about.
    changes = _complete(transaction, processor_id, [each for each in plain if not each[1].stored])
    unstarted = [row for result in results for row in result.unstarted]
    changes += _hand_back(transaction, processor_id, unstarted)
    if ahead := [id_ for each in results if each.claim.leader for id_ in passed_by_failure(each)]:
        assign(transaction.session, ahead, holds=True)
    for is_success in True, False:
        starts = [each for each in others if (each.outcome.kind == RETURNED) == is_success]
        changes += _end_starts(transaction, processor_id, starts) if starts else []
    return Recorded(plain, changes)


def hold_starts(
    session: Session, processor_id: int, cycle: int, rows: Sequence[TaskRow]
) -> float | None:
    """Lock tasks, and return the time. None if a start that this cycle claimed has ended."""
    trees.lock_roots(session, filter(None, (row.root_id for row in rows)))
    ids = json_list(row.id for row in rows)
    times: list[float] = session.values(_LOCK_STARTS, ids=ids, processor=processor_id, cycle=cycle)
    return max(times) if len(times) == len(rows) else None


def _end_starts(
    transaction: Transaction, processor_id: int, starts: Sequence[_Start]
) -> list[StatusChange]:
    """Store the outcomes of those of the starts that are still open."""
    tasks = {task.id: task for task in lifecycle.load(transaction, (s.row.id for s in starts))}
    changes, endings = [], []
    for row, outcome, cycle in starts:
        if (task := tasks.get(row.id)) and outcome.stored:
            # With children or a hook to come, the task is still Processing.
            changes.append(completion(row, outcome)._replace(status=task.status))
        elif task and task.holder == processor_id and task.claim == cycle:
            endings.append(lifecycle.Ending(task, outcome, row.is_trial))
    # The end of one that was asked to stop can cancel its relatives, so the others go first.
    endings.sort(key=lambda ending: ending.task.stopping)
    return changes + lifecycle.end_starts(transaction, endings)


def write_updates(session: Session, updates: Iterable[TaskUpdate]) -> None:
    """Store changes of meta_data and progress."""
    new_keys: dict[int, dict[str, object]] = defaultdict(dict)
    for each in updates:
        if isinstance(each, MetaUpdate):
            new_keys[each.task_id][each.key] = VERBATIM.decode(each.value)
        else:
            assign(session, [each.task_id], progress_done=each.done, progress_total=each.total)
    for task_id, keys in sorted(new_keys.items()):
        try:
            text = session.value(_META, ids=json_list([task_id]))
            stored = load_object(text, "meta_data", VERBATIM)
            assign(session, [task_id], meta_data=dump_object(stored | keys, "meta_data"))
        except InvalidInput as error:
            logging.getLogger("queued").warning(
                "update_meta of task %d dropped: %s", task_id, error
            )


def open_starts(session: Session, processor_id: int, ids: Iterable[int]) -> set[tuple[int, int]]:
    """Return those of the tasks that the processor still holds, each with its claim's cycle."""
    return set(session.rows(_OPEN_STARTS, ids=json_list(ids), processor=processor_id))


def completion(row: TaskRow, outcome: Outcome) -> StatusChange:
    """Describe an entry of `Recorded.completed` as any other change."""
    about = row.id, row.model, row.run_category, row.trial, row.phase
    return StatusChange(*about, "Complete", outcome)


def rows_to_lock(result: LaneResult) -> set[int]:
    """Return the ids of the tasks that storing a result must lock."""
    rows = [*result.started, *result.unstarted]
    return {each for row in rows for each in (row.id, row.parent_id, row.root_id) if each}


def _split_off_plain(
    transaction: Transaction, results: Iterable[LaneResult]
) -> tuple[list[tuple[TaskRow, Outcome]], list[_Start]]:
    """Separate the plain successes of plain tasks from the starts that need more work."""
    rules = transaction.rules
    plain, others = [], []
    for claim, started, outcomes, _, _ in results:
        # A claim of several tasks holds only plain ones, so the first stands for them all.
        first = claim.rows[0]
        is_plain = first.is_plain(rules.policy_for(first))
        for row, outcome in zip(started, outcomes):  # noqa: B905 (a keyword makes zip slow)
            if is_plain and outcome.is_plain_success:
                plain.append((row, outcome))
            else:
                others.append(_Start(row, outcome, claim.cycle))
    return plain, others


def _complete(
    transaction: Transaction, processor_id: int, plain: Sequence[tuple[TaskRow, Outcome]]
) -> list[StatusChange]:
    """Mark plain tasks as Complete, and return what that changes for their parents."""
    results = {row.id: outcome.result for row, outcome in plain}
    transitions.complete_plain(transaction, processor_id, results)
    announcing.store_events(
        transaction,
        (Event(r.id, r.model, r.run_category, "Complete", r.trial, True, None) for r, _ in plain),
    )
    child_by_parent = {row.parent_id: row.id for row, _ in plain if row.parent_id is not None}
    return lifecycle.update_parents(transaction, child_by_parent, failed=False)


def _hand_back(
    transaction: Transaction, processor_id: int, rows: Sequence[TaskRow]
) -> list[StatusChange]:
    """Put claimed tasks back as they were. One that was cancelled or replaced ends here."""
    session = transaction.session
    cleanups = [row.id for row in rows if row.phase == CLEANUP]
    if cleanups:
        session.run(_HAND_BACK_CLEANUP, ids=json_list(cleanups), processor=processor_id)
    rows = [row for row in rows if row.phase != CLEANUP]
    if not rows:
        return []
    transitions.hand_back(transaction, processor_id, rows)
    ids = session.values(_NOT_TO_START, ids=json_list(row.id for row in rows))
    tasks = lifecycle.load(transaction, ids) if ids else []
    stopping = [task for task in tasks if task.stopping]
    changes = lifecycle.finalize(transaction, stopping, "Cancelled", execution.cancelled())
    replaced = [task for task in tasks if task.is_replaced and not task.stopping]
    return changes + lifecycle.cancel_replaced(transaction, replaced)
