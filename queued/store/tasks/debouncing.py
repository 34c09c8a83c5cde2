"""Adds debounced tasks: an add replaces the payload of its key's holder, until that starts.

The last payload always runs, whatever races with the start:

- An add and a claim write the same row, so one of them comes first. After a claim, the add finds
  the holder started and makes a new task, even if the claim is handed back later.
- A cycle reads a ready task without a lock, and claims it afterwards. In between, an add can
  replace the payload and a peer can make the task ready again. So replacing the payload of a ready
  task changes its `REVISION`, and a claim takes only the revision that it has read.
- A key changes hands under the lock of its row in `queue_keys`, which is taken before the task's.
"""

from typing import Any

from sqlalchemy import Double, bindparam, case, not_, null, select, update

from queued.model.new_task import NewTask
from queued.store.backends.portable import KEY_HOLDER, Upsert
from queued.store.expressions import Instant, clock, sql_literal, to_epoch, to_instant, unindexed
from queued.store.session import Session
from queued.store.statements import FIRST_REVISION, NEXT_REVISION
from queued.store.tables import flag, keys, q, queue

_NO_TASK = 0
# Concurrent adds read the clock in any order, so a start this much earlier needs no wake-up.
_CLOCK_SLACK = 0.05

_TASK = q.id == bindparam("task", type_=q.id.type)
# A task that was handed back has no `first_processed`. One that snoozed or will be retried has.
_HAS_NOT_STARTED = unindexed(
    (q.status == sql_literal("Pending"))
    & q.first_processed.is_(None)
    & q.finished.is_(None)
    & not_(flag(q.replayed))
)
_AFTER_QUIET = to_epoch(clock()) + bindparam("debounce", type_=Double)
_LATEST = to_epoch(q.created) + bindparam("debounce_max", type_=Double)
_START_AT = case((_LATEST < _AFTER_QUIET, _LATEST), else_=_AFTER_QUIET)
# Some databases assign from left to right, so `run_at` is read before it is set.
_REPLACEMENT = update(queue).ordered_values(
    (q.claim, NEXT_REVISION),
    (q.run_at, to_instant(_START_AT)),
    (q.model, bindparam("model")),
    (q.payload, bindparam("payload")),
    (q.deadline, bindparam("deadline", type_=Instant)),
)
_REPLACE = _REPLACEMENT.where(_TASK)
_POSTPONE = _REPLACEMENT.where(
    _HAS_NOT_STARTED, unindexed(to_epoch(q.run_at) <= _START_AT + _CLOCK_SLACK)
)
_HAS_STARTED = select(q.first_processed.is_not(None)).where(_TASK)
_LOCK_UNSTARTED = select(q.id).where(_TASK, _HAS_NOT_STARTED).with_for_update(key_share=True)
_CREATE_KEY = Upsert(
    keys, {"unique_key": bindparam("key"), "task_id": _NO_TASK, "held_until": null()}
)
_LOCK_KEY = KEY_HOLDER.with_for_update()


def postpone_waiting(session: Session, task: NewTask) -> int | None:
    """Replace the payload of a holder whose wait only gets longer, and return its id.

    This is the usual case, which needs neither a transaction nor a wake-up. If it returns None,
    nothing has changed: call `add`.
    """
    return session.backend.update_one_task(
        session, _POSTPONE, KEY_HOLDER, key=task["unique_key"], **_replacement(task)
    )


def add(session: Session, task: NewTask) -> int:
    """Replace the payload of the key's holder, or else insert a task that takes the key over.

    It returns the id of either. The session must be in a transaction.
    """
    holder = _lock_key(session, task["unique_key"])
    if holder != _NO_TASK and _lock_if_unstarted(session, holder):
        session.run(_REPLACE, task=holder, **_replacement(task))
        return holder
    columns = dict(task, claim=FIRST_REVISION)
    wait = columns.pop("debounce")
    columns["delay"] = min(wait, columns.pop("debounce_max", wait))
    return session.backend.add_taking_key(session, columns)


def _lock_key(session: Session, key: str) -> int:
    """Lock a key until the transaction ends, and return the id of its latest holder."""
    while True:
        session.backend.upsert(session, _CREATE_KEY, key=key)
        # A cleanup can delete a free key between the two statements.
        if (holder := session.value(_LOCK_KEY, key=key)) is not None:
            return int(holder)


def _lock_if_unstarted(session: Session, task_id: int) -> bool:
    # It reads first, because some databases keep the lock on a row that fails the condition. The
    # caller's open transaction would then keep a running task from being finished.
    if session.value(_HAS_STARTED, task=task_id):
        return False
    return session.value(_LOCK_UNSTARTED, task=task_id) is not None


def _replacement(task: NewTask) -> dict[str, Any]:
    names = "model", "payload", "deadline", "debounce", "debounce_max"
    return {name: task.get(name) for name in names}
