"""Writes the history of tasks: a row for each start that did not succeed."""

from collections.abc import Mapping

from sqlalchemy import Text, bindparam, case, delete, func, insert, literal, null, select

from queued.domain.execution import CLEANUP, RUN, SHARED_CRASH
from queued.store.expressions import in_list, json_list, position, sql_literal
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import NOW, processors, q, trials
from queued.store.transaction import Transaction

FIRST_KEPT = 10
LATEST_KEPT = 90
# A trial adds at most two rows: its own and its cleanup's.
_TRIALS_THAT_FIT = (FIRST_KEPT + LATEST_KEPT) // 2

_HOLDER_NAME = select(processors.c.name).where(processors.c.id == q.holder).scalar_subquery()
_INSERT = insert(trials).from_select(
    ["task_id", "trial", "step", "processor_id", "started", "ended", "error_type", "error"],
    select(
        q.id,
        q.number_of_trials,
        func.coalesce(q.step, sql_literal(RUN)),
        # A cleanup leaves `processor_id` and `last_processed` as the task's last start set them.
        func.coalesce(_HOLDER_NAME, q.processor_id),
        case((q.step == sql_literal(CLEANUP), null()), else_=q.last_processed),
        NOW,
        bindparam("error_type", type_=Text),
        bindparam("error", type_=Text),
    ).where(IDS),
)
IS_SHARED_CRASH = (trials.c.error_type == "Interrupted") & (
    position(trials.c.error, literal(SHARED_CRASH)) == 1
)
_ROWS = (
    select(trials.c.id, IS_SHARED_CRASH)
    .where(trials.c.task_id == bindparam("task"))
    .order_by(trials.c.id)
)
_DELETE = delete(trials).where(in_list(trials.c.id, "ids"))


def add(
    transaction: Transaction,
    trials_by_task: Mapping[int, int],
    error_type: str | None,
    error: str | None,
) -> None:
    """Add a row for the open start of each task, and shorten the histories that are too long."""
    if transaction.fallback.skips_history:
        return
    session, ids = transaction.session, json_list(trials_by_task)
    session.run(_INSERT, ids=ids, now=transaction.now, error_type=error_type, error=error)
    for task_id, count in trials_by_task.items():
        if count > _TRIALS_THAT_FIT:
            _shorten(session, task_id)


def _shorten(session: Session, task_id: int) -> None:
    """Delete the middle of a history, but not its last crash in a shared worker.

    That row is what keeps the task out of shared workers.
    """
    rows = session.rows(_ROWS, task=task_id)
    last_crash = max((id_ for id_, is_crash in rows if is_crash), default=None)
    if surplus := [id_ for id_, _ in rows[FIRST_KEPT:-LATEST_KEPT] if id_ != last_crash]:
        session.run(_DELETE, ids=json_list(surplus))
