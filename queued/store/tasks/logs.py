"""Stores and reads the tasks' logs.

A row is a block of consecutive lines of one start, under the number of its last line. So a task
that logs a few lines costs one row, and a reader finds what is new with one range of the key.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import BigInteger, Integer, bindparam, delete, select

from queued.domain.execution import TaskRow
from queued.domain.task_log import LEFT_OUT, STREAMS, Entry
from queued.reports.types import LogLine
from queued.store.expressions import in_list, json_list
from queued.store.session import Row, Session
from queued.store.statements import EXISTING
from queued.store.tables import logs

# As in a task's history.
_FIRST_STARTS, _LAST_STARTS = 10, 90

_c = logs.c
_COLUMNS = tuple(_c)
_OF_TASK = _c.task_id == bindparam("task", type_=BigInteger)
_OF_TASKS = in_list(_c.task_id, "ids")
_LOW, _HIGH = (bindparam(name, type_=BigInteger) for name in ("low", "high"))
_BLOCKS = select(_c.number, _c.start, _c.trial, _c.entries).where(_OF_TASK)
_AFTER = _BLOCKS.where(_c.number > _LOW).order_by(_c.number)
_LAST = _BLOCKS.order_by(_c.number.desc()).limit(bindparam("most", type_=Integer))
_STARTS = select(_c.task_id, _c.start).where(_OF_TASKS).distinct()
_DELETE_RANGE = delete(logs).where(_OF_TASK, _c.number.between(_LOW, _HIGH))
_DELETE_ALL = delete(logs).where(_OF_TASKS)


class Block(NamedTuple):
    """Holds one row, in the order of the table's columns."""

    task_id: int
    last: int
    start: int
    trial: int
    entries: str


@dataclass
class LogChanges:
    """Holds what one transaction changes. It does no harm to make it twice."""

    blocks: list[Block] = field(default_factory=list)
    # Each is a task's id, and the range of its blocks to delete.
    dropped: list[tuple[int, int, int]] = field(default_factory=list)
    # The tasks that may now have the logs of too many starts.
    restarted: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.blocks or self.dropped)


def block(row: TaskRow, start: int, after: int, entries: Sequence[Entry]) -> Block:
    """Return the block whose lines follow the number `after`."""
    count = sum(1 + (data.count(b"\n") if level in STREAMS else 0) for _, level, data in entries)
    texts = [(at, level, data.decode("utf-8", "backslashreplace")) for at, level, data in entries]
    return Block(row.id, after + count, start, row.trial, json.dumps(texts))


def write(session: Session, changes: LogChanges) -> None:
    existing = set(session.values(EXISTING, ids=json_list({b.task_id for b in changes.blocks})))
    if blocks := [each for each in changes.blocks if each.task_id in existing]:
        session.backend.insert_rows(session, _COLUMNS, blocks)
    ranges = [*changes.dropped, *_surplus_starts(session, changes.restarted)]
    session.run_many(_DELETE_RANGE, ({"task": t, "low": a, "high": b} for t, a, b in ranges))


def _surplus_starts(session: Session, ids: list[int]) -> Iterator[tuple[int, int, int]]:
    starts = defaultdict(list)
    for task_id, start in sorted(session.rows(_STARTS, ids=json_list(ids)) if ids else ()):
        starts[task_id].append(start)
    for task_id, own in starts.items():
        if len(own) > _FIRST_STARTS + _LAST_STARTS:
            yield task_id, own[_FIRST_STARTS], own[-_LAST_STARTS]


def drop(session: Session, ids: list[int]) -> None:
    session.run(_DELETE_ALL, ids=json_list(ids))


def read(session: Session, task_id: int, after: int = 0) -> list[LogLine]:
    """List a task's lines after the one with this id."""
    rows = session.rows(_AFTER, task=task_id, low=after)
    return [line for line in _lines(rows, after) if line.id > after]


def last_lines(session: Session, task_id: int, count: int) -> list[LogLine]:
    rows = session.rows(_LAST, task=task_id, most=count)[::-1]
    return list(_lines(rows, 0))[-count:]


def _lines(rows: Iterable[Row], previous: int) -> Iterator[LogLine]:
    """Yield the lines of these blocks, and one for each gap within a start."""
    for last, start, trial, entries in rows:
        found = [
            (datetime.fromtimestamp(at, UTC), level, line.removesuffix("\r"))
            for at, level, text in json.loads(entries)
            for line in (text.split("\n") if level in STREAMS else [text])
        ]
        first = last - len(found) + 1
        if start <= previous < first - 1:
            yield LogLine(first - 1, trial, found[0][0], "info", LEFT_OUT)
        yield from (LogLine(number, trial, *line) for number, line in enumerate(found, first))
        previous = last
