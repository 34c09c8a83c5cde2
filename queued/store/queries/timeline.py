"""Reads a task's checkpoints, sleeps, waits, calls and undos, for `queue show`."""

import contextlib
import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import bindparam, case, select

from queued.domain.checkpoints import CALL, CANCELLED, SIGNAL, UNDO
from queued.errors import InvalidInput
from queued.formatting import first_line
from queued.parsing.times import from_epoch
from queued.payloads.values import load_json
from queued.reports.types import Checkpoint
from queued.store.expressions import byte_length, sql_literal, unindexed
from queued.store.session import Row, Session
from queued.store.signals import RECORDED_VALUE
from queued.store.tables import q
from queued.store.tasks import trees
from queued.store.tasks.records import c

_LARGEST_SHOWN = 64 * 1024

_SIZE = byte_length(RECORDED_VALUE)
_ALL = (
    select(
        *(c[name] for name in ("name", "kind", "step", "started", "finished", "until", "error")),
        _SIZE,
        case(((_SIZE <= _LARGEST_SHOWN) | (c.kind == sql_literal(UNDO)), RECORDED_VALUE)),
        c.child_id,
        c.last_child_id,
    )
    .where(c.task_id == bindparam("task", type_=c.task_id.type))
    .order_by(c.number, c.started, c.name)
)
_CHILDREN = trees.children_after(q.id, q.model, q.status).where(unindexed(q.role.is_not(None)))


def read(session: Session, task_id: int) -> list[Checkpoint]:
    """List what a task has recorded, oldest first."""
    rows = session.rows(_ALL, task=task_id)
    has_children = any(row[-1] for row in rows)
    children = session.rows(_CHILDREN, task=task_id, after=0) if has_children else []
    return [_with_children(_checkpoint(row[:-2]), children, *row[-2:]) for row in rows]


def _checkpoint(row: Row) -> Checkpoint:
    name, kind, step, started, finished, until, error, size, value = row
    began = from_epoch(started)
    assert began
    times = began, from_epoch(finished), from_epoch(until)
    if error and error != CANCELLED:
        raised = json.loads(error)
        error = f"{raised['classes'][0][1].rpartition('.')[2]}: {first_line(raised['message'])}"
    if error or kind in (CALL, UNDO):
        model = json.loads(value)["model"] if kind == UNDO else None
        return Checkpoint(name, kind, step, *times, None, False, False, error, model)
    if value is not None:
        with contextlib.suppress(InvalidInput):
            value = load_json(value, "the value")
    timed_out = kind == SIGNAL and finished is not None and size is None
    return Checkpoint(name, kind, step, *times, value, (size or 0) > _LARGEST_SHOWN, timed_out)


def _with_children(
    record: Checkpoint, children: Sequence[Row], first: int | None, last: int | None
) -> Checkpoint:
    if first is None:
        return record
    own = children[bisect_left(children, (first,)) : bisect_right(children, ((last or 0) + 1,))]
    counts = dict(Counter(status for _, _, status in own))
    return replace(record, model=own[0][1] if own else None, child_id=first, child_counts=counts)
