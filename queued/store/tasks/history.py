"""Writes the history of tasks: a row for each start that did not succeed."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Text, bindparam, case, delete, func, insert, null, select

from queued.domain.execution import CLEANUP, RUN, Outcome
from queued.payloads.values import storable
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


class Error(NamedTuple):
    """Holds the two columns that say why a start did not succeed."""

    error_type: str | None
    error: str | None


def add(transaction: Transaction, starts: Iterable[tuple[int, int, Error]]) -> None:
    """Add a row for each open start: a task's id, its number of trials, and the error."""
    if transaction.fallback.skips_history:
        return
    session = transaction.session
    alike: dict[Error, list[int]] = defaultdict(list)
    too_long = []
    for task_id, count, error in starts:
        alike[error].append(task_id)
        too_long += [task_id] if count > _TRIALS_THAT_FIT else []
    for error, ids in alike.items():
        session.post(_INSERT, ids=json_list(ids), now=transaction.now, **error._asdict())
    for task_id in too_long:
        if middle := session.values(_IDS, task=task_id)[FIRST_KEPT:-LATEST_KEPT]:
            session.run(_DELETE, ids=json_list(middle))


def error_of(outcome: Outcome) -> Error:
    """Return an outcome's error as it can be stored."""
    if outcome.error_type is None:
        return Error(None, None)
    return Error(storable(outcome.error_type), storable(outcome.error or ""))
