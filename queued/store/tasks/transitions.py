"""Writes the `status` of tasks. No other module does, and each function is one arrow here:

    Pending ──start──► Processing ──complete_plain, finalize──► Complete, Error, Cancelled
       ▲                 │  │  ▲                                      │
       │                 │  └──┘ wait_for_children, queue_hook        │
       ├──hand_back──────┤                                            │
       ├──postpone───────┤ snoozed, suspended or interrupted          │
       │                 ▼ postpone: failed, with trials left         │
       ├──promote──── Error with a run_at                             │
       └──replay──────────────────────────────────────────────────────┘

`finalize` also ends a task that is not running, and `cancel_failed` turns a final Error into
Cancelled. `wake` promotes a suspended task early. These functions only write: `lifecycle` decides
which one applies, and what follows.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from sqlalchemy import (
    Integer,
    Text,
    bindparam,
    case,
    false,
    func,
    literal_column,
    null,
    true,
    update,
)

from queued.domain.execution import CHILDREN_HOOK, CLEANUP, UNSTORABLE_RESULT, WAITING, TaskRow
from queued.domain.retry import RetryDecision
from queued.store.expressions import Instant, json_list, sql_literal, statement_time, unindexed
from queued.store.session import Session
from queued.store.statements import (
    HELD_BY_PROCESSOR,
    IDS,
    PROCESSOR,
    SAME_REVISION,
    assign,
    update_all,
)
from queued.store.tables import NOW, STARTABLE, UNFINISHED, flag, q, queue
from queued.store.transaction import Transaction

_COUNTED = bindparam("counted", type_=Integer)
_LAST_PROCESSED = bindparam("last_processed", type_=Instant)

_START = (
    update(queue)
    .where(IDS, unindexed(STARTABLE), SAME_REVISION)
    .values(
        status=sql_literal("Processing"),
        holder=PROCESSOR,
        claim=bindparam("cycle"),
        step=bindparam("step"),
        number_of_trials=q.number_of_trials + _COUNTED,
        has_cleanup=bindparam("has_cleanup"),
        parked=false(),
        wait_reason=null(),
        processor_id=bindparam("name"),
        first_processed=func.coalesce(q.first_processed, statement_time()),
        last_processed=statement_time(),
        # A trial begins without the progress of the one before.
        progress_done=case((literal_column("0") == _COUNTED, q.progress_done)),
    )
)
_HAND_BACK = (
    update(queue)
    .where(IDS, HELD_BY_PROCESSOR)
    .values(
        status=bindparam("status"),
        holder=null(),
        step=bindparam("step"),
        number_of_trials=q.number_of_trials - _COUNTED,
        processor_id=bindparam("processor_id"),
        last_processed=_LAST_PROCESSED,
        first_processed=case((_LAST_PROCESSED.is_not(None), q.first_processed)),
    )
)
_UNSTORABLE = sql_literal(UNSTORABLE_RESULT)
_COMPLETE_EACH = (
    update(queue)
    .where(HELD_BY_PROCESSOR)
    .values(
        status=sql_literal("Complete"),
        executed=true(),
        finished=NOW,
        holder=null(),
        stopping=false(),
        # After a replay, the loss of the earlier result no longer applies. This holds in any order.
        error_type=func.nullif(q.error_type, _UNSTORABLE),
        error=case((q.error_type != _UNSTORABLE, q.error)),
    )
)
_COMPLETE = _COMPLETE_EACH.where(IDS).values(result=null())
_FINALIZE = (
    update(queue)
    .where(IDS)
    .values(
        status=bindparam("status"),
        # Outcomes that are stored together share one time, so that none seems to overtake.
        # Only a task that is younger than that time needs a later one.
        finished=case((q.created > NOW, statement_time()), else_=NOW),
        run_at=null(),
        holder=null(),
        stopping=false(),
        parked=false(),
        holds=false(),
        wait_reason=null(),
        step=case((flag(q.has_cleanup) & q.first_processed.is_not(None), sql_literal(CLEANUP))),
        cleanup_starts=null(),
        error_type=func.coalesce(bindparam("error_type", type_=Text), q.error_type),
        error=func.coalesce(bindparam("error", type_=Text), q.error),
    )
)
# Some databases assign from left to right, so these two read each column before they set it.
_PROMOTE = (
    update(queue)
    .where(IDS, unindexed(q.run_at <= NOW))
    .ordered_values(
        (
            q.status,
            case((q.status == sql_literal("Error"), sql_literal("Pending")), else_=q.status),
        ),
        (q.due, case((q.run_at > q.created, q.run_at))),
        (q.run_at, null()),
    )
)
_WAKE = (
    update(queue)
    .where(IDS, unindexed((q.status == sql_literal("Pending")) & q.run_at.is_not(None)))
    .values(run_at=null(), due=NOW)
)
_REPLAY = (
    update(queue)
    .where(IDS)
    .ordered_values(
        # A task that only waited for its next trial has never given up its unique_key.
        (q.replayed, case((UNFINISHED, q.replayed), else_=true())),
        (q.status, sql_literal("Pending")),
        (q.run_at, null()),
        (q.finished, null()),
        (q.due, NOW),
        (q.progress_done, null()),
        (q.wait_reason, null()),
        (q.run_alone, null()),
        (q.chunk_limit, null()),
        (q.deadline, case((q.deadline > NOW, q.deadline))),
        (q.trials_before, q.number_of_trials),
        # A cleanup that is under way ends first.
        (q.step, case((q.holder.is_not(None), q.step))),
    )
)


def start(
    transaction: Transaction,
    ids: Collection[int],
    *,
    processor_id: int,
    processor_name: str,
    cycle: int,
    phase: str,
    is_trial: bool,
    has_cleanup: bool,
    revision: int,
    check_now: bool,
) -> bool:
    """Mark ready tasks as Processing. See `update_all` for what follows if one is not ready."""
    return update_all(
        transaction.session,
        _START,
        ids,
        check_now=check_now,
        processor=processor_id,
        name=processor_name,
        cycle=cycle,
        step=CHILDREN_HOOK if phase == CHILDREN_HOOK else None,
        counted=int(is_trial),
        has_cleanup=has_cleanup,
        revision=revision,
    )


def hand_back(transaction: Transaction, processor_id: int, rows: Iterable[TaskRow]) -> None:
    """Undo `start` for tasks that never ran, so that no trial is used."""
    alike: dict[tuple[Any, ...], list[int]] = {}
    for row in rows:
        before = row.status, row.step, row.is_trial, row.processor_id, row.last_processed
        alike.setdefault(before, []).append(row.id)
    for (status, step, is_trial, processor_name, last_processed), ids in alike.items():
        transaction.session.post(
            _HAND_BACK,
            ids=json_list(ids),
            processor=processor_id,
            status=status,
            step=step,
            counted=int(is_trial),
            processor_id=processor_name,
            last_processed=last_processed,
        )


def complete_plain(
    transaction: Transaction, processor_id: int, results: Mapping[int, str | None]
) -> None:
    """Mark plain tasks as Complete, each with its result. This is how most tasks end."""
    session = transaction.session
    parameters = {"processor": processor_id, "now": transaction.now}
    with_result = {task_id: text for task_id, text in results.items() if text is not None}
    if len(with_result) < len(results):
        ids = [task_id for task_id, text in results.items() if text is None]
        session.post(_COMPLETE, ids=json_list(ids), **parameters)
    if with_result:
        transaction.backend.update_each(
            session, _COMPLETE_EACH, q.result, with_result, **parameters
        )


def wait_for_children(transaction: Transaction, ids: Collection[int]) -> None:
    """Keep tasks whose main code has succeeded in Processing, until their children are final."""
    _continue(transaction, ids, WAITING)


def queue_hook(transaction: Transaction, ids: Collection[int]) -> None:
    """Keep tasks in Processing, and make their `child_tasks_completed` hook ready to start."""
    _continue(transaction, ids, CHILDREN_HOOK)


def _continue(transaction: Transaction, ids: Collection[int], step: str) -> None:
    assign(transaction.session, ids, status="Processing", step=step, holder=None, holds=False)


def postpone(
    transaction: Transaction, ids: Collection[int], decision: RetryDecision, **columns: Any
) -> None:
    """End the start of tasks that will run again, and set `columns` too."""
    run_at = None if decision.delay is None else transaction.now + decision.delay
    columns |= {"status": decision.status, "run_at": run_at, "holder": None}
    assign(transaction.session, ids, **columns, **{"due": transaction.now} if run_at else {})


def promote(transaction: Transaction, ids: Collection[int], until: float) -> None:
    """Make those of the tasks ready whose `run_at` is no later than `until`."""
    transaction.session.post(_PROMOTE, ids=json_list(ids), now=until)


def wake(session: Session, ids: Collection[int], now: float) -> None:
    """Make those of the tasks ready that are suspended. One that awaits a retry keeps its time."""
    session.post(_WAKE, ids=json_list(ids), now=now)


def finalize(
    transaction: Transaction,
    ids: Collection[int],
    status: str,
    error_type: str | None,
    error: str | None,
) -> None:
    """Give tasks a final status, and make the cleanup ready of each that has one."""
    transaction.session.post(
        _FINALIZE,
        ids=json_list(ids),
        status=status,
        now=transaction.now,
        error_type=error_type,
        error=error,
    )


def cancel_failed(transaction: Transaction, ids: Collection[int]) -> None:
    """Turn a final Error into Cancelled. The error stays, and no cleanup is repeated."""
    assign(transaction.session, ids, status="Cancelled", holds=False)


def replay(transaction: Transaction, ids: Collection[int]) -> None:
    """Make tasks Pending again, with a fresh set of trials."""
    transaction.session.run(_REPLAY, ids=json_list(ids), now=transaction.now)
