"""Marking tasks as started."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sqlalchemy import Integer, bindparam, func, null, select, update

from queued.model.batch import LaneClaim
from queued.model.errors import Conflict
from queued.model.execution import CHILDREN_HOOK, CLEANUP, RUN, WAITING, TaskRow
from queued.store.expressions import json_list, sql_literal, statement_time, unindexed
from queued.store.session import Session
from queued.store.statements import IDS, INLINE_BYTES, ME, assign
from queued.store.tables import STARTABLE, q, queue
from queued.store.tasks import trees
from queued.store.tasks.lifecycle import Transaction

_STILL_STARTABLE = (IDS, unindexed(STARTABLE))
_TAKE = {"holder": ME, "claim": bindparam("claim")}
_CLAIM = (
    update(queue)
    .where(*_STILL_STARTABLE)
    .values(
        **_TAKE,
        status=sql_literal("Processing"),
        step=bindparam("step"),
        number_of_trials=q.number_of_trials + bindparam("counted", type_=Integer),
        has_cleanup=bindparam("has_cleanup"),
        processor_id=bindparam("name"),
        first_processed=func.coalesce(q.first_processed, statement_time()),
        last_processed=statement_time(),
    )
)
_CLAIM_CLEANUP = (
    update(queue)
    .where(*_STILL_STARTABLE, q.status != sql_literal("Pending"))
    .values(**_TAKE, cleanup_starts=func.coalesce(q.cleanup_starts, 0) + 1)
)
_LOCK = select(q.id).where(*_STILL_STARTABLE).with_for_update(key_share=True, skip_locked=True)
_DOCUMENTS = select(q.payload, q.meta_data).where(IDS)
_REVIVE = (
    update(queue)
    .where(IDS)
    .values(finished=null(), replayed=bindparam("replayed"), trials_before=bindparam("before"))
)


def claim(
    changes: Transaction, me: int, name: str, number: int, parts: Iterable[LaneClaim]
) -> None:
    """Raises Conflict if a task has changed since it was read."""
    session, services = changes.session, changes.rules.services
    with_cleanup = {model for model, options in services.items() if options.get("has_cleanup")}
    groups: dict[tuple[str, bool, bool], list[int]] = defaultdict(list)
    for part in parts:
        if (parent_id := part.rows[0].parent_id) is not None:
            part.inherited[:] = [
                meta or "{}" for meta in trees.lineage(session, parent_id).values()
            ]
        for index, head in enumerate(part.rows):
            if head.step or head.executed:
                groups[head.phase, head.is_trial, head.model in with_cleanup].append(head.id)
            else:
                groups[RUN, True, head.model in with_cleanup].append(head.id)
            if head.size > INLINE_BYTES:
                payload, meta_data = session.row(_DOCUMENTS, ids=json_list([head.id])) or (
                    None,
                    None,
                )
                part.rows[index] = head._replace(payload=payload, meta_data=meta_data)
    # A task with a cleanup is the last of its part, so it must get the later start time.
    for (step, is_trial, has_cleanup), ids in sorted(groups.items()):
        claimed = session.run(
            _CLAIM_CLEANUP if step == CLEANUP else _CLAIM,
            ids=json_list(ids),
            me=me,
            name=name,
            claim=number,
            step=CHILDREN_HOOK if step == CHILDREN_HOOK else None,
            counted=int(is_trial),
            has_cleanup=has_cleanup,
        )
        if claimed != len(ids):
            raise Conflict("a task changed while it was being claimed")


def lock_available(session: Session, heads: Sequence[TaskRow]) -> set[int]:
    """The ids of those that nobody else has locked or changed."""
    return set(session.values(_LOCK, ids=json_list(head.id for head in heads)))


def prepare(changes: Transaction, head: TaskRow) -> TaskRow | None:
    """See to a task that was replayed or is past its main code. None if it cannot start yet."""
    if head.phase == CLEANUP:
        return head
    session = changes.session
    trees.lock_roots(session, [head.root_id or head.id])
    for state in changes.load([head.id]):
        if state.status != head.status or state.holder is not None:
            break
        if head.finished is not None:
            # Replayed by a plain UPDATE, which grants one more trial.
            allowed = changes.policy(state).max_executions
            before = head.number_of_trials + 1 - allowed if allowed else head.number_of_trials
            session.run(_REVIVE, ids=json_list([head.id]), replayed=True, before=before)
            head = head._replace(finished=None, trials_before=before)
            if (
                state.executed
                and not state.has_completed
                and not trees.has_children(session, head.id)
            ):
                assign(session, [head.id], executed=False)
                head = head._replace(executed=False)
        if head.executed and trees.unfinished_child(session, head.id) is not None:
            assign(session, [head.id], status="Processing", step=WAITING, holds=False)
            changes.release([state])
            break
        return head
    return None
