"""Adds debounced tasks, without ever waiting for another transaction.

An add replaces the payload of its key's holder if that has not started, and can be locked at once.
Otherwise it inserts a task with a *pending* row in `queue_keys`. That task cannot start until a
processor has let it take the key over: see `takeovers`.

The last payload always runs, whatever races with the start:

- A replacement and a claim write the same row, so one of them comes first. During or after a claim,
  the add makes a new task.
- A cycle reads a ready task without a lock, and claims it afterwards. In between, an add can
  replace the payload and a peer can make the task ready again. So replacing the payload of a ready
  task changes its `revision`, and a claim takes only the revision that it has read.
"""

from collections.abc import Collection
from typing import Any

from sqlalchemy import Double, bindparam, case, false, insert, not_, select, update

from queued.domain.new_task import NewTask
from queued.domain.waiting import DEBOUNCED
from queued.store.backends import portable
from queued.store.expressions import (
    Instant,
    clock,
    in_list,
    json_list,
    sql_literal,
    to_epoch,
    to_instant,
    unindexed,
)
from queued.store.session import Session
from queued.store.statements import NEXT_REVISION, locked_by_others
from queued.store.tables import flag, keys, q, queue

# Concurrent adds read the clock in any order, so a start this much earlier needs no wake-up.
_CLOCK_SLACK = 0.05

# A task that was handed back has no `first_processed`. One that snoozed or will be retried has.
HAS_NOT_STARTED = unindexed(
    (q.status == sql_literal("Pending"))
    & q.first_processed.is_(None)
    & q.finished.is_(None)
    & not_(flag(q.replayed))
)
IS_WAITING_FOR_ADDS = unindexed((q.wait_reason == sql_literal(DEBOUNCED)) & q.run_at.is_not(None))
_AFTER_QUIET = to_epoch(clock()) + bindparam("debounce", type_=Double)
_LATEST = to_epoch(q.created) + bindparam("debounce_max", type_=Double)
_START_AT = case((_LATEST < _AFTER_QUIET, _LATEST), else_=_AFTER_QUIET)
_TASK_ID = bindparam("task", type_=q.id.type)
_REPLACEABLE = select(q.id).where(q.id == _TASK_ID, HAS_NOT_STARTED)
# An application may keep a lock for long. So it takes none that a processor would wait for, and
# none that could keep a task from starting after its `debounce_max`.
_MAY_STAY_LOCKED = _REPLACEABLE.where(IS_WAITING_FOR_ADDS, ~unindexed(to_epoch(clock()) > _LATEST))
# Some databases assign from left to right, so `run_at` is read before it is set.
_REPLACEMENT = update(queue).ordered_values(
    (q.revision, NEXT_REVISION),
    (q.wait_reason, sql_literal(DEBOUNCED)),
    (q.parked, false()),
    (q.run_at, to_instant(_START_AT)),
    (q.due, clock()),
    (q.payload, bindparam("payload")),
    (q.deadline, bindparam("deadline", type_=Instant)),
)
_REPLACE = _REPLACEMENT.where(q.id == _TASK_ID)
_POSTPONABLE = portable.lock_if_free(
    select(q.id).where(
        q.id == portable.KEY_HOLDER.scalar_subquery(),
        HAS_NOT_STARTED,
        unindexed(to_epoch(q.run_at) <= _START_AT + _CLOCK_SLACK),
    )
)
_ADD_PENDING = insert(keys).values(
    unique_key=bindparam("key"),
    model=bindparam("model"),
    slot=_TASK_ID,
    task_id=_TASK_ID,
    pending_id=_TASK_ID,
    debounce_max=bindparam("debounce_max", type_=Double),
)
_PENDING = select(keys.c.pending_id).where(in_list(keys.c.pending_id, "ids"))


def postpone_waiting(session: Session, task: NewTask) -> int | None:
    """Replace the payload of a holder whose wait only gets longer, and return its id.

    This is the usual case, which needs neither a transaction nor a wake-up. If it returns None,
    nothing has changed: call `add`.
    """
    if session.is_callers:
        return None
    return session.backend.update_one_task(session, _REPLACEMENT, _POSTPONABLE, **_given(task))


def add(session: Session, task: NewTask) -> int:
    """Replace the payload of the key's holder, or else insert a task that will take the key over.

    It returns the id of either. The session must be in a transaction.
    """
    backend, given = session.backend, _given(task)
    may_last = session.is_callers and backend.capabilities.row_locks
    replaceable = _MAY_STAY_LOCKED if may_last else _REPLACEABLE
    if holder := backend.lock_task_if_free(session, portable.KEY_HOLDER, replaceable, **given):
        session.run(_REPLACE, task=holder, **given)
        return holder
    columns = dict(task, wait_reason=DEBOUNCED)
    wait = columns.pop("debounce")
    columns["delay"] = min(wait, columns.pop("debounce_max", wait))
    task_id = backend.add_debounced(session, columns)
    session.run(_ADD_PENDING, task=task_id, **given)
    return task_id


def still_being_added(session: Session, ids: Collection[int]) -> set[int]:
    """Return those of the debounced tasks that are pending, or that an open add has locked.

    It locks the others, and waits for nobody.
    """
    if not ids:
        return set()
    pending = set(session.values(_PENDING, ids=json_list(ids)))
    return pending | locked_by_others(session, set(ids) - pending)


def _given(task: NewTask) -> dict[str, Any]:
    names = "model", "payload", "deadline", "debounce", "debounce_max"
    return {"key": task["unique_key"]} | {name: task.get(name) for name in names}
