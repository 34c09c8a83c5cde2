"""Reads a task's checkpoints, sleeps and waits, for `queue show`."""

import contextlib

from sqlalchemy import bindparam, case, select

from queued.domain.checkpoints import SIGNAL
from queued.errors import InvalidInput
from queued.parsing.times import from_epoch
from queued.payloads.values import load_json
from queued.reports.types import Checkpoint
from queued.store.expressions import byte_length
from queued.store.session import Row, Session
from queued.store.signals import RECORDED_VALUE
from queued.store.tables import checkpoints

_LARGEST_SHOWN = 64 * 1024

_c = checkpoints.c
_SIZE = byte_length(RECORDED_VALUE)
_ALL = (
    select(
        *(_c[name] for name in ("name", "kind", "step", "started", "finished", "until")),
        _SIZE,
        case((_SIZE <= _LARGEST_SHOWN, RECORDED_VALUE)),
    )
    .where(_c.task_id == bindparam("task", type_=_c.task_id.type))
    .order_by(_c.number, _c.started, _c.name)
)


def read(session: Session, task_id: int) -> list[Checkpoint]:
    """List what a task has recorded, oldest first."""
    rows = session.rows(_ALL, task=task_id)
    return [_checkpoint(row) for row in rows]


def _checkpoint(row: Row) -> Checkpoint:
    name, kind, step, started, finished, until, size, value = row
    if value is not None:
        with contextlib.suppress(InvalidInput):
            value = load_json(value, "the value")
    began = from_epoch(started)
    assert began
    timed_out = kind == SIGNAL and finished is not None and size is None
    ends = from_epoch(finished), from_epoch(until)
    is_left_out = (size or 0) > _LARGEST_SHOWN
    return Checkpoint(name, kind, step, began, *ends, value, is_left_out, timed_out)
