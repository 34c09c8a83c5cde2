"""Adds the children that workflows call, reads their results, and wakes their callers.

A call's record names its first and last child. They are added while their parent is locked, so
none of its other children has an id in between. The results stay in the children's own rows.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from sqlalchemy import bindparam, case, func, null, select, update

from queued.domain.checkpoints import CALL, CANCELLED, FORMER, MAX_RECORDED_BYTES, Record
from queued.domain.execution import UNSTORABLE_RESULT
from queued.domain.requests import Call
from queued.errors import InvalidInput
from queued.payloads.values import as_text
from queued.store.expressions import byte_length, in_list, json_list, sql_literal, unindexed
from queued.store.queries import search
from queued.store.session import Row, Session
from queued.store.statements import IDS, INLINE_BYTES, assign
from queued.store.tables import UNFINISHED, checkpoints, q
from queued.store.tasks import adding, records, transitions, trees
from queued.store.tasks.records import HAS_KEY, OF_TASKS, c, key_of
from queued.store.transaction import Transaction

# The ids of a call's first and last child.
Span = tuple[int, int]
# By task, step and name, the calls that were stored before, each with its `error` and its span.
Begun = Mapping[tuple[int, str, str], Row]

_IS_CALL = unindexed(c.kind == sql_literal(CALL))
_BY_NAME = select(
    c.task_id, c.step, c.name, c.number, c.value, c.error, c.child_id, c.last_child_id
).where(OF_TASKS, in_list(c.name, "names"), _IS_CALL)
# Those whose outcome the workflow has yet to act on.
_OPEN = select(c.task_id, c.name, c.child_id, c.last_child_id).where(
    OF_TASKS, _IS_CALL, unindexed(c.ended.is_(None) & c.error.is_(None))
)
_ROLES = select(q.id, q.role).where(in_list(q.parent_id, "ids"))
_RESUME = update(checkpoints).where(HAS_KEY).values(error=null(), typed=null(), finished=null())

_HAS_SUCCEEDED = (q.status == sql_literal("Complete")) & (
    func.coalesce(q.error_type, sql_literal("")) != sql_literal(UNSTORABLE_RESULT)
)


def _size_of(*columns: Any) -> Any:
    return sum(func.coalesce(byte_length(each), 0) for each in columns)


_SIZE = case(
    (_HAS_SUCCEEDED, _size_of(q.result, q.typed_result)),
    else_=_size_of(q.payload, q.meta_data, q.error),
)
_IS_SMALL = _HAS_SUCCEEDED & (_SIZE <= INLINE_BYTES)
_CHILDREN = trees.children_after(
    q.id,
    unindexed(UNFINISHED),
    q.finished,
    _SIZE,
    unindexed(_IS_SMALL),
    case((_IS_SMALL, q.result)),
    case((_IS_SMALL, q.typed_result)),
).where(q.id <= bindparam("last"))
_WHOLE = search.RECORD.add_columns(q.typed_result).where(IDS)


def begin(session: Session, requests: Sequence[Call], now: float) -> Begun:
    """Add the children of the calls that are new, and return the other calls."""
    if not requests:
        return {}
    named = {
        "ids": json_list(each.task_id for each in requests),
        "names": json_list({each.name for each in requests}),
    }
    begun = {row[:3]: row[3:] for row in session.rows(_BY_NAME, **named)}
    if new := [each for each in requests if each[:3] not in begun]:
        parents = trees.parents(session, {each.task_id for each in new})
        children = (
            trees.child_of(parents[each.task_id], child | {"role": CALL})
            for each in new
            for child in each.children
        )
        ids = iter(adding.add_all(session, children))
        records.insert(session, [_row(e, list(islice(ids, len(e.children))), now) for e in new])
        assign(session, parents, is_workflow=True)
    return begun


def look(session: Session, request: Call, begun: Begun) -> Record:
    """Say how a call stands. Raises InvalidInput if its results cannot be given."""
    if request[:3] not in begun:
        return Record(CALL, False, str(len(request.children)), number=request.number)
    number, count, error, *span = begun[request[:3]]
    if error == CANCELLED:
        session.post(_RESUME, **key_of(*request[:3], 0))
    record = Record(CALL, False, count, number=number)
    if trees.unfinished_child(session, request.task_id, *span) is not None:
        return record
    return Children(session, request.task_id, [(span[0], span[1])]).added_to(record, *span)


def open_calls(session: Session, ids: Collection[int]) -> list[tuple[int, str, int, int]]:
    """List the task, name and span of each call whose workflow has not gone on from it."""
    return session.rows(_OPEN, ids=json_list(ids)) if ids else []


def any_over(session: Session, task_id: int, names: Collection[str]) -> bool:
    """Tell whether any of the calls is over for which this locked task is being suspended."""
    waiting = open_calls(session, [task_id] if names else [])
    return any(_is_over(session, call) for call in waiting if call[1] in names)


def wake_callers(transaction: Transaction, ids: Collection[int]) -> None:
    """Make those of these locked and suspended tasks ready that have a call that is over."""
    session = transaction.session
    if woken := {call[0] for call in open_calls(session, ids) if _is_over(session, call)}:
        transitions.wake(transaction.session, woken, transaction.now)


def forget(session: Session, ids: Collection[int], *, all_children: bool = False) -> None:
    """Make locked tasks start without records. What they have called or undone no longer counts."""
    records.drop(session, ids)
    children = session.rows(_ROLES, ids=json_list(ids)) if ids else []
    if former := [task_id for task_id, role in children if role or all_children]:
        assign(session, former, role=FORMER)
    if ids:
        assign(session, ids, typed_result=None)


class Children:
    """Reads the outcomes of the children that one task has called."""

    def __init__(self, session: Session, task_id: int, spans: Iterable[Span]) -> None:
        ids = [each for span in spans for each in span]
        given = {"task": task_id, "after": min(ids) - 1, "last": max(ids)} if ids else {}
        self._session = session
        self._rows = session.rows(_CHILDREN, **given) if ids else []
        self._ids = [row[0] for row in self._rows]
        self._bytes = 0

    def added_to(self, record: Record, first: int, last: int) -> Record:
        """Return a call's record with its children's results, if all are final."""
        rows = self._rows[bisect_left(self._ids, first) : bisect_right(self._ids, last)]
        if any(is_unfinished for _, is_unfinished, *_ in rows):
            return record._replace(is_over=False)
        self._bytes += sum(row[3] for row in rows)
        if self._bytes > MAX_RECORDED_BYTES:
            raise InvalidInput(
                "the results of a task's calls are together larger than the limit of "
                f"{MAX_RECORDED_BYTES >> 20} MiB; store the data elsewhere and return its name"
            )
        large = [row[0] for row in rows if not row[4]]
        found = self._session.mappings(_WHOLE, ids=json_list(large)) if large else []
        whole = {row["id"]: _outcome(row) for row in found}
        results = [whole.get(row[0]) or (as_text(row[5]), row[6]) for row in rows]
        over_at = max((row[2] or 0 for row in rows), default=0)
        return record._replace(is_over=True, results=results, over_at=over_at)


def _outcome(row: dict[str, Any]) -> Any:
    has_result = row["status"] == "Complete" and row["error_type"] != UNSTORABLE_RESULT
    return (as_text(row["result"]), row["typed_result"]) if has_result else row


def _is_over(session: Session, call: tuple[int, str, int, int]) -> bool:
    task_id, _, first, last = call
    return trees.unfinished_child(session, task_id, first, last) is None


def _row(request: Call, ids: list[int], now: float) -> dict[str, Any]:
    columns = {name: getattr(request, name) for name in ("task_id", "step", "name", "number")}
    children = {"child_id": ids[0], "last_child_id": ids[-1], "value": str(len(ids))}
    return columns | children | {"occurrence": 0, "kind": CALL, "started": now}
