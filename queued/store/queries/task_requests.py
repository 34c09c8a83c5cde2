"""What a running task can ask about itself. The answers are plain data, to cross a pipe."""

from itertools import accumulate
from typing import Any

from sqlalchemy import Text, bindparam, func, or_, select

from queued.model.task import PUBLIC_COLUMNS
from queued.model.values import MAX_JSON_BYTES
from queued.store.expressions import byte_length, json_list, unindexed
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import q
from queued.store.tasks import trees

_PAGE = 200
_STATUS = bindparam("status", type_=Text)
_TASK = bindparam("task", type_=q.id.type)

RECORD = select(*(q[name] for name in PUBLIC_COLUMNS))
_ONE = RECORD.where(q.id == _TASK)
_SEVERAL = RECORD.where(IDS).order_by(q.id)
_SIZE = sum(func.coalesce(byte_length(text), 0) for text in (q.payload, q.meta_data, q.result))
_CHILD_SIZES = (
    trees.children_after(q.id, _SIZE)
    .where(unindexed(or_(_STATUS.is_(None), q.status == _STATUS)))
    .limit(_PAGE)
)


def task(session: Session, task_id: int) -> dict[str, Any] | None:
    return next(iter(session.mappings(_ONE, task=task_id)), None)


def children(
    session: Session, task_id: int, status: str | None, after: int
) -> list[dict[str, Any]]:
    """The next page, which is shorter where the children are large. Empty after the last."""
    sizes: dict[int, int] = dict(
        session.rows(_CHILD_SIZES, task=task_id, status=status, after=after)
    )
    bytes_before = accumulate(sizes.values(), initial=0)
    ids = [id_ for id_, before in zip(sizes, bytes_before, strict=False) if before < MAX_JSON_BYTES]
    return session.mappings(_SEVERAL, ids=json_list(ids)) if ids else []


def answer(session: Session, question: str, *arguments: Any) -> Any:
    answers: dict[str, Any] = {
        "task": task,
        "children": children,
        "child_counts": trees.child_counts,
    }
    return answers[question](session, *arguments)
