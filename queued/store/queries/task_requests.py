"""Answers what a running task asks about itself and its children."""

from itertools import accumulate
from typing import Any

from sqlalchemy import Text, bindparam, func, or_

from queued.domain.requests import Answer, CountChildren, ReadChildren, ReadTask, Request, Verdict
from queued.payloads.values import MAX_JSON_BYTES
from queued.store.expressions import byte_length, json_list, unindexed
from queued.store.queries import search
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import q
from queued.store.tasks import trees

_PAGE = 200
_STATUS = bindparam("status", type_=Text)

_SEVERAL = search.RECORD.where(IDS).order_by(q.id)
_SIZE = sum(func.coalesce(byte_length(text), 0) for text in (q.payload, q.meta_data, q.result))
_CHILD_SIZES = (
    trees.children_after(q.id, _SIZE)
    .where(unindexed(or_(_STATUS.is_(None), q.status == _STATUS)), trees.IS_ADDED)
    .limit(_PAGE)
)


def children(
    session: Session, task_id: int, status: str | None, after: int
) -> list[dict[str, Any]]:
    """Return the next page, which is shorter if the children are large, and empty at the end."""
    sizes: dict[int, int] = dict(
        session.rows(_CHILD_SIZES, task=task_id, status=status, after=after)
    )
    bytes_before = accumulate(sizes.values(), initial=0)
    ids = [id_ for id_, before in zip(sizes, bytes_before, strict=False) if before < MAX_JSON_BYTES]
    return session.mappings(_SEVERAL, ids=json_list(ids)) if ids else []


def answer(session: Session, request: Request) -> Answer:
    """Return the answer as built-in types, so that it can be sent to a worker."""
    return Verdict.GO_ON.value, _read(session, request)


def _read(session: Session, request: Request) -> Any:
    match request:
        case ReadTask():
            return search.task_columns(session, request.task_id)
        case ReadChildren():
            return children(session, request.task_id, request.status, request.after)
        case CountChildren():
            return trees.child_counts(session, request.task_id, only_added=True)
