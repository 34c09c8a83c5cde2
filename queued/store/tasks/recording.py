"""Storing what workers report."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

from sqlalchemy import Integer, bindparam, case, null, select, update

from queued.model import execution
from queued.model.batch import LaneResult, MetaUpdate, StatusChange, TaskUpdate
from queued.model.errors import InvalidInput
from queued.model.execution import CLEANUP, Outcome, OutcomeKind, TaskRow
from queued.model.values import dump_object, load_object
from queued.store.expressions import Instant, json_list
from queued.store.outbox import Event
from queued.store.session import Session
from queued.store.statements import COMPLETE, HELD_BY_PROCESSOR, IDS, assign
from queued.store.tables import q, queue
from queued.store.tasks import trees
from queued.store.tasks.lifecycle import Transaction

Finished = tuple[TaskRow, Outcome]

_COMPLETE = update(queue).where(IDS, HELD_BY_PROCESSOR).values({**COMPLETE, "result": null()})
_COMPLETE_EACH = update(queue).where(HELD_BY_PROCESSOR).values(COMPLETE)
_LAST_PROCESSED = bindparam("last_processed", type_=Instant)
_HAND_BACK = (
    update(queue)
    .where(IDS, HELD_BY_PROCESSOR)
    .values(
        holder=null(),
        status=bindparam("status"),
        step=bindparam("step"),
        number_of_trials=q.number_of_trials - bindparam("counted", type_=Integer),
        processor_id=bindparam("processor_id"),
        last_processed=_LAST_PROCESSED,
        first_processed=case((_LAST_PROCESSED.is_not(None), q.first_processed)),
    )
    .returning(q.id, q.stopping)
)
_HAND_BACK_CLEANUP = (
    update(queue)
    .where(IDS, HELD_BY_PROCESSOR)
    .values(holder=null(), cleanup_starts=q.cleanup_starts - 1)
)
_EXISTING = select(q.id).where(IDS)
_LOCK_FREE = _EXISTING.with_for_update(key_share=True, skip_locked=True)
_META = select(q.meta_data).where(IDS).with_for_update(key_share=True)


def record(
    changes: Transaction, me: int, reports: Sequence[LaneResult], notes: Sequence[TaskUpdate] = ()
) -> list[Finished]:
    """Returns the plain successes. All other endings are in `changes.endings`.

    Where no other task depends on them, the successes are written at `session.catch_up`.
    """
    plain: list[Finished] = []
    others: list[tuple[TaskRow, Outcome, int]] = []
    unstarted: list[TaskRow] = []
    hooked = {
        name
        for name, options in changes.rules.services.items()
        if options.get("has_completed")
        or options.get("has_cleanup")
        or options.get("transactional")
    }
    for report in reports:
        unstarted += report.unstarted
        for pair in zip(report.started, report.outcomes, strict=True):
            head, outcome = pair
            if (
                outcome.kind == OutcomeKind.RETURNED
                and not (outcome.effects or head.step or head.executed or head.holds)
                and head.model not in hooked
            ):
                plain.append(pair)
            else:
                others.append((head, outcome, report.claim.cycle))

    firsts = [report.claim.rows[0] for report in reports]
    roots = {head.root_id or head.parent_id for head in firsts} - {None}
    roots |= {head.root_id or head.id for head, _, _ in others}
    trees.lock_roots(changes.session, filter(None, roots))
    write_notes(changes.session, notes)
    # Successes first: one that was reported wins over a cancel that a failure brings about.
    _complete(changes, me, plain, is_urgent=bool(roots))
    _hand_back(changes, me, unstarted)
    for head, outcome, claim in sorted(
        others, key=lambda other: other[1].kind != OutcomeKind.RETURNED
    ):
        if outcome.stored:
            about = head.id, head.model, head.run_category, head.trial, head.phase
            # With children or a hook to come, it is still Processing.
            changes.endings += [
                StatusChange(*about, s.status, outcome) for s in changes.load([head.id])
            ]
        else:
            close(changes, me, claim, head, outcome)
    return plain


def close(changes: Transaction, me: int, claim: int, head: TaskRow, outcome: Outcome) -> bool:
    """End that very start. False if it is no longer open."""
    states = [s for s in changes.load([head.id]) if s.holder == me and s.claim == claim]
    if states:
        changes.close(states, outcome, counted=head.is_trial)
    return bool(states)


def touched(report: LaneResult) -> set[int]:
    """The tasks that storing it must lock."""
    heads = [*report.started, *report.unstarted]
    return {id_ for head in heads for id_ in (head.id, head.parent_id, head.root_id) if id_}


def locked_by_others(
    session: Session, reports: Iterable[LaneResult], notes: Iterable[TaskUpdate]
) -> set[int]:
    ids = {note.task_id for note in notes}.union(*map(touched, reports))
    if ids := ids and ids.difference(session.values(_LOCK_FREE, ids=json_list(ids))):
        return set(session.values(_EXISTING, ids=json_list(ids)))
    return set()


def write_notes(session: Session, notes: Iterable[TaskUpdate]) -> None:
    meta: dict[int, dict[str, object]] = defaultdict(dict)
    progress = {}
    for note in notes:
        if isinstance(note, MetaUpdate):
            meta[note.task_id][note.key] = json.loads(note.value)
        else:
            progress[note.task_id] = note
    for task_id in sorted(meta):
        try:
            stored = load_object(session.value(_META, ids=json_list([task_id])), "meta_data")
            assign(session, [task_id], meta_data=dump_object(stored | meta[task_id], "meta_data"))
        except InvalidInput as error:
            logging.getLogger("queued").warning(
                "update_meta of task %d dropped: %s", task_id, error
            )
    for task_id, done, total in progress.values():
        assign(session, [task_id], progress_done=done, progress_total=total)


def _complete(changes: Transaction, me: int, plain: list[Finished], *, is_urgent: bool) -> None:
    if ids := [head.id for head, outcome in plain if outcome.result is None]:
        write = changes.session.post if is_urgent else changes.session.postpone
        write(_COMPLETE, ids=json_list(ids), me=me, now=changes.now)
    if results := {head.id: end.result for head, end in plain if end.result is not None}:
        changes.backend.update_each(
            changes.session, _COMPLETE_EACH, q.result, results, me=me, now=changes.now
        )
    changes.emit(
        Event(head.id, head.model, head.run_category, "Complete", head.trial, True, None)
        for head, _ in plain
    )
    if is_urgent:
        changes.children_ended({head.parent_id: head.id for head, _ in plain}, failed=False)


def _hand_back(changes: Transaction, me: int, heads: Iterable[TaskRow]) -> None:
    """Put claimed tasks back as they were, uncounted."""
    groups: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for head in heads:
        if head.phase == CLEANUP:
            changes.session.run(_HAND_BACK_CLEANUP, ids=json_list([head.id]), me=me)
        else:
            before = head.status, head.step, head.is_trial, head.processor_id, head.last_processed
            groups[before].append(head.id)
    for (status, step, is_trial, processor_id, last_processed), ids in groups.items():
        rows = changes.session.rows(
            _HAND_BACK,
            ids=json_list(ids),
            me=me,
            status=status,
            step=step,
            counted=1 if is_trial else 0,
            processor_id=processor_id,
            last_processed=last_processed,
        )
        if stopping := [task_id for task_id, is_stopping in rows if is_stopping]:
            changes.finalize(changes.load(stopping), "Cancelled", execution.cancelled())
