"""Delivers signals to the tasks that wait for them.

A sender only inserts a row, so it may be any program, in any transaction. No signal is missed,
because a wait is committed before its task is suspended, and each side then looks for the other:

- `find` reads a signal, and then the waits. `deliver` wakes the tasks that are suspended by then.
- `has_signal` reads the signals when a task is being suspended. Both hold that task's row lock.

So a wait that `find` did not see began after the signal's commit, and `has_signal` sees that.
A signal is marked once it is delivered, so nothing depends on the order of ids or of commits.
"""

from collections import defaultdict
from collections.abc import Collection, Set
from typing import NamedTuple

from sqlalchemy import Text, bindparam, case, exists, select, update

from queued.errors import InvalidInput
from queued.store.expressions import Instant, in_list, json_list, unindexed
from queued.store.horizons import FirstEntry
from queued.store.session import Session
from queued.store.signals import SIZE, as_received, checked_value, read
from queued.store.statements import INLINE_BYTES, locked_by_others
from queued.store.tables import NOW, checkpoints, signals
from queued.store.tasks import transitions
from queued.store.transaction import Transaction

_SIGNALS_AT_ONCE = 200
_WAITS_AT_ONCE = 2000

_c, _s = checkpoints.c, signals.c
FIRST_NEW = FirstEntry(_s.id, _s.delivered.is_(None), _s.delivered)
_UNDELIVERED = (
    # A small value comes along, which saves a round trip before its task runs again.
    select(_s.id, _s.name, SIZE, case((SIZE <= INLINE_BYTES, _s.value)))
    .where(_s.delivered.is_(None), FIRST_NEW.is_from_first)
    .order_by(_s.delivered, _s.id)
    .limit(_SIGNALS_AT_ONCE)
    .with_for_update(key_share=True, skip_locked=True)
)
_WAITS = (
    select(_s.id, _c.task_id)
    .join_from(signals, checkpoints, _c.awaits == _s.name)
    .where(in_list(_s.id, "ids"), unindexed(_c.finished.is_(None)))
    .limit(_WAITS_AT_ONCE)
)
_END_WAITS = (
    update(checkpoints)
    .where(in_list(_c.task_id, "ids"), _c.awaits == bindparam("signal", type_=Text))
    .values(
        value=bindparam("value", type_=Text),
        finished=bindparam("finished", type_=Instant),
        awaits=bindparam("awaits", type_=Text),
    )
)
_MARK_DELIVERED = update(signals).where(in_list(_s.id, "ids")).values(delivered=NOW)
_STILL_AWAITED = select(_c.awaits).where(
    _c.task_id == bindparam("task", type_=_c.task_id.type),
    _c.finished.is_(None),
    ~exists().where(_s.name == _c.awaits),
)


class Delivery(NamedTuple):
    """Holds a signal that is not delivered yet, and tasks that wait for it."""

    id: int
    name: str
    size: int
    small_value: str | None
    task_ids: list[int]
    # No other task waits for it.
    is_last: bool


def find(session: Session, first: int, skipped: Set[int]) -> list[Delivery]:
    """Lock new signals from the id `first` on, and list their waiting tasks but those `skipped`."""
    new = session.rows(_UNDELIVERED, **FIRST_NEW.starting_at(first))
    waits = session.rows(_WAITS, ids=json_list(row[0] for row in new)) if new else []
    waiting: dict[int, set[int]] = defaultdict(set)
    for signal_id, task_id in waits:
        waiting[signal_id].add(task_id)
    is_whole = len(waits) < _WAITS_AT_ONCE
    return [
        Delivery._make((*row, sorted(tasks - skipped), is_whole and skipped.isdisjoint(tasks)))
        for row in new
        for tasks in [waiting[row[0]]]
    ]


def deliver(transaction: Transaction, deliveries: Collection[Delivery]) -> tuple[list[int], bool]:
    """End the waits, and make their tasks ready. Returns those, and whether there may be more.

    It waits for no lock. A signal stays undelivered while any of its tasks is locked.
    """
    session = transaction.session
    tasks = {task_id for each in deliveries for task_id in each.task_ids}
    locked = locked_by_others(session, tasks)
    for each in deliveries:
        if task_ids := [task_id for task_id in each.task_ids if task_id not in locked]:
            _end_waits(transaction, each.name, task_ids, each.size, each.small_value)
    if woken := list(tasks - locked):
        transitions.wake(transaction.session, woken, transaction.now)
    if done := [d.id for d in deliveries if d.is_last and locked.isdisjoint(d.task_ids)]:
        session.post(_MARK_DELIVERED, ids=json_list(done), now=transaction.now)
    has_more = len(deliveries) == _SIGNALS_AT_ONCE or len(done) < len(deliveries)
    return woken, has_more and bool(woken or done)


def has_signal(session: Session, task_id: int, names: Collection[str]) -> bool:
    """Tell whether any of the signals has come for which this locked task is being suspended."""
    return bool(names) and not set(names) <= set(session.values(_STILL_AWAITED, task=task_id))


def _end_waits(
    transaction: Transaction, name: str, task_ids: list[int], size: int, small_value: str | None
) -> None:
    """Give a signal's value to the waits for it.

    A value that is not JSON is left out. The woken task then finds it, and fails with the cause.
    """
    value: str | None
    try:
        if size <= INLINE_BYTES:
            value = checked_value(name, size, small_value)
        else:
            value, _ = read(transaction.session, name)
    except InvalidInput:
        value = None
    finished = None if value is None else transaction.now
    transaction.session.post(
        _END_WAITS,
        ids=json_list(task_ids),
        signal=name,
        finished=finished,
        **as_received(name, value),
    )
