"""Reads and writes the checkpoints, sleeps and waits of tasks.

A task's rows are written only while its row in `queue` is locked. That orders each write against
a takeover, the storing of an outcome, and the delivery of a signal.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Insert, and_, bindparam, delete, select, update

from queued.domain.checkpoints import CHECKPOINT, SIGNAL, Record
from queued.domain.clock import is_future
from queued.domain.requests import (
    Answer,
    CheckpointRequest,
    ReadCheckpoints,
    SaveCheckpoint,
    Verdict,
    Wait,
)
from queued.errors import InvalidInput
from queued.store import signals
from queued.store.backends.base import Backend
from queued.store.expressions import Instant, clock, in_list, json_list, to_epoch, to_instant
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import NOW, checkpoints, q


class Call(NamedTuple):
    """Pairs a request with the start that made it: a processor, and the cycle of its claim."""

    request: CheckpointRequest
    processor_id: int
    cycle: int


_c = checkpoints.c
_KEY = ("task_id", "step", "name", "occurrence")
_OF_TASKS = in_list(_c.task_id, "ids")
_HAS_KEY = and_(*(_c[name] == bindparam(f"key_{name}", type_=_c[name].type) for name in _KEY))
# If SQL has deleted the signal that held its value, a wait is open again, and has not timed out.
_IS_OVER = _c.finished.is_not(None) & (_c.awaits.is_(None) | signals.RECORDED_VALUE.is_not(None))
_RECORD = (_c.kind, _IS_OVER, signals.RECORDED_VALUE, _c.until)

_HOLDERS = select(q.id, q.holder, q.claim, q.stopping, to_epoch(clock())).where(IDS)
_LOCK_HOLDERS = _HOLDERS.with_for_update(key_share=True, skip_locked=True)
_READ = select(*(_c[name] for name in _KEY), *_RECORD).where(_OF_TASKS)
_READ_ONE = select(*_RECORD).where(_HAS_KEY)
_UPDATE_WAIT = (
    update(checkpoints)
    .where(_HAS_KEY)
    .values(
        {name: bindparam(name, type_=_c[name].type) for name in ("finished", "value", "awaits")}
    )
)
_BEGIN_ANEW = (
    update(checkpoints)
    .where(_HAS_KEY, _c.started > NOW)
    .ordered_values(
        (_c.until, to_instant(to_epoch(_c.until) - to_epoch(_c.started) + to_epoch(NOW))),
        (_c.started, NOW),
    )
)
_SKIP = (
    update(checkpoints)
    .where(_OF_TASKS, _c.finished.is_(None), _c.until <= bindparam("limit", type_=Instant))
    .values(until=NOW)
)
_DELETE = delete(checkpoints).where(_OF_TASKS)
# A `run_at` and the `until` that it was made from may be rounded differently.
ROUNDING = 0.002


def writes(calls: Collection[Call]) -> bool:
    return any(type(call.request) is not ReadCheckpoints for call in calls)


def answer(session: Session, calls: Sequence[Call]) -> list[Answer | None]:
    """Carry out the requests of the starts that still hold their tasks, and return the answers.

    If any of them `writes`, it must be called in a transaction. It waits for no lock: a request
    whose task another transaction has locked gets None, and must be made again.
    """
    ids = {call.request.task_id for call in calls}
    held = _holders(session, _LOCK_HOLDERS if writes(calls) else _HOLDERS, ids)
    locked = _holders(session, _HOLDERS, ids - held.keys())
    verdicts = [_verdict(call, held, locked) for call in calls]
    granted = [
        call.request
        for call, verdict in zip(calls, verdicts, strict=True)
        if verdict in (Verdict.GO_ON, Verdict.STOP)
    ]
    now = max((row[-1] for row in held.values()), default=0.0)
    session.run_many(
        _insert(type(session.backend)),
        (_checkpoint_row(each, now) for each in granted if type(each) is SaveCheckpoint),
    )
    records = _read(session, [each.task_id for each in granted if type(each) is ReadCheckpoints])

    def reply(request: CheckpointRequest, verdict: Verdict) -> Answer:
        if type(request) is ReadCheckpoints:
            return verdict.value, records.get(request.task_id, [])
        if type(request) is not Wait or verdict == Verdict.LOST:
            return verdict.value, None
        try:
            return verdict.value, tuple(_wait(session, request, now))
        except InvalidInput as error:
            return Verdict.BAD_SIGNAL.value, str(error)

    return [
        None if verdict is None else reply(call.request, verdict)
        for call, verdict in zip(calls, verdicts, strict=True)
    ]


def skip_waiting(session: Session, ids: Collection[int], until: float, now: float) -> None:
    """Bring forward the tasks' sleeps and timeouts that end by `until`. This is for tests."""
    session.run(_SKIP, ids=json_list(ids), limit=until + ROUNDING, now=now - ROUNDING)


def drop(session: Session, ids: Collection[int]) -> None:
    """Delete all that these locked tasks have recorded."""
    if ids:
        session.run(_DELETE, ids=json_list(ids))


def _holders(session: Session, statement: Any, ids: Collection[int]) -> dict[int, Any]:
    rows = session.rows(statement, ids=json_list(ids)) if ids else []
    return {row[0]: row[1:] for row in rows}


def _verdict(call: Call, held: dict[int, Any], locked: dict[int, Any]) -> Verdict | None:
    task_id = call.request.task_id
    row = held.get(task_id) or locked.get(task_id)
    if row is None or row[:2] != (call.processor_id, call.cycle):
        return Verdict.LOST
    if task_id in locked:
        return None
    return Verdict.STOP if row[2] else Verdict.GO_ON


def _read(session: Session, ids: Collection[int]) -> dict[int, list[tuple[Any, ...]]]:
    """Return each task's records, as the three parts of a Key followed by those of a Record."""
    records = defaultdict(list)
    for row in session.rows(_READ, ids=json_list(ids)) if ids else []:
        records[row[0]].append(row[1:])
    return records


def _wait(session: Session, request: Wait, now: float) -> Record:
    """Begin a sleep or a wait, or look at it again, and end it if it is over.

    A signal that is there wins over the timeout, however late it came.
    """
    key = {f"key_{name}": getattr(request, name) for name in _KEY}
    row = session.row(_READ_ONE, **key)
    until = request.instant if request.seconds is None else now + request.seconds
    record = Record(*row) if row else Record(request.kind, False, None, until)
    if record.is_over:
        return record
    if until and record.until and request.seconds is not None and is_future(record.until, until):
        # Either its length has been changed in the code, or it began while the clock was fast.
        session.run(_BEGIN_ANEW, **key, now=now)
        record = Record(*session.rows(_READ_ONE, **key)[0])
    is_signal = request.kind == SIGNAL
    value = signals.value_of(session, request.name) if is_signal else None
    is_over = value is not None or (record.until is not None and record.until <= now)
    state: dict[str, Any] = {
        "finished": None,
        "value": None,
        "awaits": request.name if is_signal else None,
    }
    if is_over:
        state = {"finished": now, **signals.as_received(request.name, value)}
    if row is None:
        given = {name: getattr(request, name) for name in (*_KEY, "number", "kind")}
        session.post(_insert(type(session.backend)), **given, **state, started=now, until=until)
    else:
        session.post(_UPDATE_WAIT, **key, **state)
    return record._replace(is_over=is_over, value=value)


def _checkpoint_row(request: SaveCheckpoint, now: float) -> dict[str, Any]:
    return {
        "task_id": request.task_id,
        "step": request.step,
        "name": request.name,
        "occurrence": 0,
        "number": request.number,
        "kind": CHECKPOINT,
        "value": request.value,
        "awaits": None,
        "started": now - request.duration,
        "until": None,
        "finished": now,
    }


@cache
def _insert(kind: type[Backend]) -> Insert:
    # The row is there already if the reply to its commit was lost.
    values = {column.name: bindparam(column.name, type_=column.type) for column in _c}
    return kind.insert_if_absent(checkpoints).values(values)
