"""What a running task can ask about itself. The answers are plain data, to cross a pipe."""

from typing import Any

from sqlalchemy import Text, bindparam, or_, select

from queued.model.task import PUBLIC_COLUMNS
from queued.store import trees
from queued.store.constructs import unindexed
from queued.store.session import Session
from queued.store.tables import q

_PAGE = 200
_STATUS = bindparam("status", type_=Text)
_TASK = bindparam("task", type_=q.id.type)

RECORD = select(*(q[name] for name in PUBLIC_COLUMNS))
_ONE = RECORD.where(q.id == _TASK)
_CHILDREN = (
    RECORD.where(q.parent_id == _TASK, q.id > bindparam("after"))
    .where(unindexed(or_(_STATUS.is_(None), q.status == _STATUS)))
    .order_by(q.id)
    .limit(_PAGE)
)


def task(session: Session, task_id: int) -> dict[str, Any] | None:
    return next(iter(session.mappings(_ONE, task=task_id)), None)


def children(
    session: Session, task_id: int, status: str | None, after: int
) -> list[dict[str, Any]]:
    return session.mappings(_CHILDREN, task=task_id, status=status, after=after)


def answer(session: Session, question: str, *arguments: Any) -> Any:
    answers: dict[str, Any] = {
        "task": task,
        "children": children,
        "child_counts": trees.child_counts,
    }
    return answers[question](session, *arguments)
