"""Writes the history of tasks: a row for each start that did not succeed."""

from collections.abc import Mapping

from sqlalchemy import Text, bindparam, case, delete, func, insert, null, select

from queued.domain.execution import CLEANUP, RUN
from queued.store.expressions import in_list, json_list, sql_literal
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
_IDS = select(trials.c.id).where(trials.c.task_id == bindparam("task")).order_by(trials.c.id)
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
        rows = session.values(_IDS, task=task_id) if count > _TRIALS_THAT_FIT else []
        if middle := rows[FIRST_KEPT:-LATEST_KEPT]:
            session.run(_DELETE, ids=json_list(middle))
