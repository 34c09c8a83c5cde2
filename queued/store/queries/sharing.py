"""Tells the reports which kind of worker a task needs."""

from enum import Enum, auto

from sqlalchemy import bindparam, select

from queued.domain.rules import Rules
from queued.store.session import Session
from queued.store.tables import q
from queued.store.tasks import claiming

_TASK = select(q.model, q.run_category, q.trials_before).where(
    q.id == bindparam("task", type_=q.id.type)
)


class Sharing(Enum):
    """Says whether a task runs in a shared worker."""

    NO = auto()
    YES = auto()
    # Its settings say so, but a shared worker ended while running it.
    CRASHED = auto()


def sharing_of(session: Session, rules: Rules, task_id: int) -> Sharing:
    row = session.row(_TASK, task=task_id) if rules.has_shared else None
    if row is None:
        return Sharing.NO
    model, category, trials_before = row
    if not rules.policy_in(model, category).shared:
        return Sharing.NO
    has_crashed = claiming.crashed_while_shared(session, {task_id: trials_before or 0})
    return Sharing.CRASHED if has_crashed else Sharing.YES
