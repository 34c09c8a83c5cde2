"""Delivers signals to the tasks that wait for them.

A sender only inserts a row, so it may be any program, in any transaction. No signal is missed,
because a wait is committed before its task is suspended, and each side then looks for the other:

- `deliver` reads a signal, and then the waits. It wakes the tasks that are suspended by then.
- `has_signal` reads the signals when a task is being suspended. Both hold that task's row lock.

So a wait that `deliver` did not see began after the signal's commit, and `has_signal` sees that.
A signal is marked once it is delivered, so nothing depends on the order of ids or of commits.
"""

from collections import defaultdict
from collections.abc import Collection, Set
from typing import NamedTuple

from sqlalchemy import Text, bindparam, case, exists, null, select, update

from queued.errors import InvalidInput
from queued.store.expressions import Instant, in_list, json_list
from queued.store.session import Session
from queued.store.signals import SIZE, checked_value, value_of
from queued.store.statements import INLINE_BYTES, locked_by_others
from queued.store.tables import NOW, checkpoints, signals
from queued.store.tasks import transitions
from queued.store.transaction import Transaction

_SIGNALS_AT_ONCE = 200
_WAITS_AT_ONCE = 2000

_c, _s = checkpoints.c, signals.c
_UNDELIVERED = (
    # A small value comes along, which saves a round trip before its task runs again.
    select(_s.id, SIZE, case((SIZE <= INLINE_BYTES, _s.value)))
    .where(_s.delivered.is_(None))
    .order_by(_s.delivered, _s.id)
    .limit(_SIGNALS_AT_ONCE)
    .with_for_update(key_share=True, skip_locked=True)
)
_WAITS = (
    select(_s.id, _c.awaits, _c.task_id)
    .join_from(signals, checkpoints, _c.awaits == _s.name)
    .where(in_list(_s.id, "ids"))
    .limit(_WAITS_AT_ONCE)
)
_END_WAITS = (
    update(checkpoints)
    .where(in_list(_c.task_id, "ids"), _c.awaits == bindparam("signal", type_=Text))
    .values(
        value=bindparam("value", type_=Text),
        finished=bindparam("finished", type_=Instant),
        awaits=null(),
    )
)
_MARK_DELIVERED = update(signals).where(in_list(_s.id, "ids")).values(delivered=NOW)
_STILL_AWAITED = select(_c.awaits).where(
    _c.task_id == bindparam("task", type_=_c.task_id.type),
    _c.finished.is_(None),
    ~exists().where(_s.name == _c.awaits),
)


class Delivery(NamedTuple):
    """Says how far one call got with the signals that are not delivered yet."""

    woken: Collection[int] = ()
    # There are more than one call takes; or some of their rows were locked.
    has_more: bool = False
    met_locks: bool = False

    @property
    def woke_any(self) -> bool:
        return bool(self.woken)


def deliver(transaction: Transaction, skipped: Set[int]) -> Delivery:
    """End the waits for new signals, and make their tasks ready. It waits for no lock.

    A signal stays undelivered while any of its tasks is locked, or is among those `skipped`.
    """
    session = transaction.session
    values = {id_: (size, value) for id_, size, value in session.rows(_UNDELIVERED)}
    ids = list(values)
    if not ids:
        return Delivery(met_locks=True)
    waits = session.rows(_WAITS, ids=json_list(ids))
    tasks = {task_id for *_, task_id in waits}
    locked = locked_by_others(session, tasks) | (tasks & skipped)
    waiting: dict[tuple[int, str], list[int]] = defaultdict(list)
    for id_, name, task_id in waits:
        if task_id not in locked:
            waiting[id_, name].append(task_id)
    for (id_, name), task_ids in waiting.items():
        _end_waits(transaction, name, task_ids, *values[id_])
    woken = {each for tasks in waiting.values() for each in tasks}
    if woken:
        transitions.wake(transaction, woken)
    is_cut_short = len(waits) == _WAITS_AT_ONCE
    delivered = set(ids) - {id_ for id_, _, task_id in waits if task_id in locked}
    if delivered and not is_cut_short:
        session.post(_MARK_DELIVERED, ids=json_list(delivered), now=transaction.now)
    has_more = bool(waiting) if is_cut_short else len(ids) == _SIGNALS_AT_ONCE and bool(delivered)
    return Delivery(woken, has_more, bool(locked))


def signalled_tasks(session: Session) -> set[int]:
    """Return the tasks that `deliver` would wake next."""
    ids = session.values(_UNDELIVERED)
    return {task_id for *_, task_id in session.rows(_WAITS, ids=json_list(ids))} if ids else set()


def has_signal(session: Session, task_id: int, names: Collection[str]) -> bool:
    """Tell whether any of the signals has come for which this locked task is being suspended."""
    return bool(names) and not set(names) <= set(session.values(_STILL_AWAITED, task=task_id))


def _end_waits(
    transaction: Transaction, name: str, task_ids: list[int], size: int, small_value: str | None
) -> None:
    """Copy a signal's value into the waits for it, where it outlives the signal.

    A value that is not JSON is left out. The woken task then finds it, and fails with the cause.
    """
    value: str | None
    try:
        if size <= INLINE_BYTES:
            value = checked_value(name, size, small_value)
        else:
            value = value_of(transaction.session, name)
    except InvalidInput:
        value = None
    finished = None if value is None else transaction.now
    transaction.session.post(
        _END_WAITS, ids=json_list(task_ids), signal=name, value=value, finished=finished
    )
