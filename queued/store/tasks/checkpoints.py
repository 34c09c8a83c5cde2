"""Carries out what running tasks ask about their records.

A task's records are written only while its row in `queue` is locked. That orders each write against
a takeover, the storing of an outcome, and the delivery of a signal.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, case, delete, func, null, select, update

from queued.domain.checkpoints import CALL, CANCELLED, SIGNAL, SUSPENDING, UNDO, Note, Record
from queued.domain.clock import is_future
from queued.domain.requests import (
    Answer,
    Call,
    CheckpointRequest,
    Forget,
    ReadCheckpoints,
    Verdict,
    Wait,
)
from queued.errors import InvalidInput
from queued.store import signals
from queued.store.expressions import Instant, clock, json_list, sql_literal, to_epoch, to_instant
from queued.store.session import Row, Session
from queued.store.statements import IDS, assign
from queued.store.tables import NOW, checkpoints, q
from queued.store.tasks import calls, records
from queued.store.tasks.records import HAS_KEY, KEY, OF_TASKS, c, given, key_of


class Asked(NamedTuple):
    """Pairs a request with the start that made it: a processor, and the cycle of its claim."""

    request: CheckpointRequest
    processor_id: int
    cycle: int


# If SQL has deleted the signal that held its value, a wait is open again, and has not timed out.
_IS_OVER = c.finished.is_not(None) & (c.awaits.is_(None) | signals.RECORDED_VALUE.is_not(None))
_IS_NEW_SIGNAL = (c.kind == sql_literal(SIGNAL)) & c.ended.is_(None)
_OVER_AT = func.coalesce(case((_IS_NEW_SIGNAL, signals.SENT_AT)), c.until)
_RECORD = (
    *(c.kind, _IS_OVER, signals.RECORDED_VALUE, c.until, c.number),
    *(c.ended, c.typed, c.error, to_epoch(_OVER_AT)),
)

_HOLDERS = select(q.id, q.holder, q.claim, q.stopping, to_epoch(clock())).where(IDS)
_LOCK_HOLDERS = _HOLDERS.with_for_update(key_share=True, skip_locked=True)
_READ = select(*(c[name] for name in KEY), *_RECORD, c.child_id, c.last_child_id).where(OF_TASKS)
_READ_ONE = select(*_RECORD).where(HAS_KEY)
_CHANGE = update(checkpoints).where(HAS_KEY)
_UPDATE_WAIT = _CHANGE.values(given("finished", "value", "awaits") | {"error": null()})
_END = _CHANGE.values(given("ended") | {"finished": func.coalesce(c.finished, NOW)})
_CANCEL = _CHANGE.values(given("error", "typed") | {"finished": NOW, "awaits": null()})
_REOPEN = _CHANGE.values(ended=null(), error=null(), typed=null(), finished=null())
_DELETE = delete(checkpoints).where(HAS_KEY)
_BEGIN_ANEW = _CHANGE.where(c.started > NOW).ordered_values(
    (c.until, to_instant(to_epoch(c.until) - to_epoch(c.started) + to_epoch(NOW))),
    (c.started, NOW),
)
_SKIP = (
    update(checkpoints)
    .where(OF_TASKS, c.finished.is_(None), c.until <= bindparam("limit", type_=Instant))
    .values(until=NOW)
)
# A `run_at` and the `until` that it was made from may be rounded differently.
ROUNDING = 0.002


def writes(asked: Collection[Asked]) -> bool:
    return any(type(each.request) is not ReadCheckpoints for each in asked)


def answer(session: Session, asked: Sequence[Asked]) -> list[Answer | None]:
    """Carry out the requests of the starts that still hold their tasks, and return the answers.

    If any of them `writes`, it must be called in a transaction. It waits for no lock: a request
    whose task another transaction has locked gets None, and must be made again.
    """
    ids = {each.request.task_id for each in asked}
    held = _holders(session, _LOCK_HOLDERS if writes(asked) else _HOLDERS, ids)
    locked = _holders(session, _HOLDERS, ids - held.keys())
    verdicts = [_verdict(each, held, locked) for each in asked]
    pairs = list(zip((each.request for each in asked), verdicts, strict=True))
    granted = [request for request, verdict in pairs if verdict in (Verdict.GO_ON, Verdict.STOP)]
    now = max((row[-1] for row in held.values()), default=0.0)
    _store_notes(session, granted, now)
    wanted = [request for request, verdict in pairs if verdict == Verdict.GO_ON]
    begun = calls.begin(session, [each for each in wanted if type(each) is Call], now)
    stored = _read(session, [each.task_id for each in wanted if type(each) is ReadCheckpoints])

    def reply(request: CheckpointRequest, verdict: Verdict) -> Answer:
        try:
            value: object = None
            if verdict != Verdict.GO_ON:
                pass
            elif type(request) is ReadCheckpoints:
                value = _with_results(session, request.task_id, stored.get(request.task_id, []))
            elif type(request) is Wait:
                value = tuple(_wait(session, request, now))
            elif type(request) is Call:
                value = tuple(calls.look(session, request, begun))
        except InvalidInput as error:
            return Verdict.UNREADABLE.value, str(error)
        return verdict.value, value

    return [None if verdict is None else reply(request, verdict) for request, verdict in pairs]


def skip_waiting(session: Session, ids: Collection[int], until: float, now: float) -> None:
    """Bring forward the tasks' sleeps and timeouts that end by `until`. This is for tests."""
    session.run(_SKIP, ids=json_list(ids), limit=until + ROUNDING, now=now - ROUNDING)


def _holders(session: Session, statement: Any, ids: Collection[int]) -> dict[int, Any]:
    rows = session.rows(statement, ids=json_list(ids)) if ids else []
    return {row[0]: row[1:] for row in rows}


def _verdict(asked: Asked, held: dict[int, Any], locked: dict[int, Any]) -> Verdict | None:
    task_id = asked.request.task_id
    row = held.get(task_id) or locked.get(task_id)
    if row is None or row[:2] != (asked.processor_id, asked.cycle):
        return Verdict.LOST
    if task_id in locked:
        return None
    return Verdict.STOP if row[2] else Verdict.GO_ON


def _store_notes(session: Session, requests: Sequence[CheckpointRequest], now: float) -> None:
    """Store or take back the notes that the requests carry. Doing so twice changes nothing."""
    new = []
    for request in requests:
        for note in map(Note._make, getattr(request, "notes", ())):
            key = key_of(request.task_id, *note[:3])
            if type(request) is Forget:
                session.post(_REOPEN if note.kind in SUSPENDING else _DELETE, **key)
            elif note.kind not in SUSPENDING:
                times = {"started": now - note.duration, "finished": now}
                new.append({"task_id": request.task_id, **note._asdict(), **times})
            elif note.error == CANCELLED:
                session.post(_CANCEL, **key, error=note.error, typed=note.typed, now=now)
            else:
                session.post(_END, **key, ended=note.ended, now=now)
    records.insert(session, new)
    if with_undos := {row["task_id"] for row in new if row["kind"] == UNDO}:
        assign(session, with_undos, is_workflow=True)


def _read(session: Session, ids: Collection[int]) -> dict[int, list[Row]]:
    found = defaultdict(list)
    for row in session.rows(_READ, ids=json_list(ids)) if ids else []:
        found[row[0]].append(row[1:])
    return found


def _with_results(session: Session, task_id: int, rows: Sequence[Row]) -> list[Row]:
    """Return a task's records, as the three parts of a Key followed by those of a Record."""
    spans = [row[-2:] for row in rows if row[3] == CALL]
    children = calls.Children(session, task_id, spans)
    return [
        (*row[:3], *children.added_to(Record(*row[3:-2]), *row[-2:]))
        if row[3] == CALL
        else row[:-2]
        for row in rows
    ]


def _wait(session: Session, request: Wait, now: float) -> Record:
    """Begin a sleep or a wait, or look at it again, and end it if it is over.

    A signal that is there wins over the timeout, however late it came.
    """
    key = key_of(*request[:4])
    row = session.row(_READ_ONE, **key)
    until = request.instant if request.seconds is None else now + request.seconds
    record = Record(*row) if row else Record(request.kind, False, None, until, request.number)
    if record.is_over and record.error is None:
        return record
    if until and record.until and request.seconds is not None and is_future(record.until, until):
        # Either its length has been changed in the code, or it began while the clock was fast.
        session.run(_BEGIN_ANEW, **key, now=now)
        record = Record(*session.rows(_READ_ONE, **key)[0])
    is_signal = request.kind == SIGNAL
    value, sent_at = signals.read(session, request.name) if is_signal else (None, None)
    is_over = value is not None or (record.until is not None and record.until <= now)
    state: dict[str, Any] = {
        "finished": None,
        "value": None,
        "awaits": request.name if is_signal else None,
    }
    if is_over:
        state = {"finished": now, **signals.as_received(request.name, value)}
    if row is None:
        columns = {name: getattr(request, name) for name in (*KEY, "number", "kind")}
        records.insert(session, [{**columns, **state, "started": now, "until": until}])
    else:
        session.post(_UPDATE_WAIT, **key, **state)
    over_at = sent_at or record.until
    return record._replace(is_over=is_over, value=value, error=None, typed=None, over_at=over_at)
