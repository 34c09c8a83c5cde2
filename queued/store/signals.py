"""Stores signals, reads their values, and deletes old ones. `tasks/waking.py` delivers them."""

from functools import cache

from sqlalchemy import Insert, Text, bindparam, case, delete, exists, func, select

from queued.errors import InvalidInput
from queued.payloads.values import MAX_JSON_BYTES, as_text, load_json
from queued.store.backends.base import Backend
from queued.store.expressions import Instant, byte_length, in_list, json_list
from queued.store.session import Session
from queued.store.statements import INLINE_BYTES
from queued.store.tables import checkpoints, signals

_CHUNK = 1000

_s = signals.c
SIZE = func.coalesce(byte_length(_s.value), 0)
_VALUE = select(SIZE, case((SIZE <= MAX_JSON_BYTES, _s.value)), _s.created).where(
    _s.name == bindparam("name", type_=Text)
)
# A wait that is over has a copy of a small value. For a large one, it goes on naming the signal.
_RECEIVED = select(_s.value).where(_s.name == checkpoints.c.awaits).scalar_subquery()
RECORDED_VALUE = case(
    (checkpoints.c.awaits.is_(None), checkpoints.c.value),
    (checkpoints.c.finished.is_not(None), _RECEIVED),
)
SENT_AT = select(_s.created).where(_s.name == checkpoints.c.name).scalar_subquery()
_PAGE = (
    select(
        _s.id,
        _s.created < bindparam("cutoff", type_=Instant),
        exists().where(checkpoints.c.awaits == _s.name),
    )
    .where(_s.id > bindparam("cursor"))
    .order_by(_s.id)
    .limit(_CHUNK)
)
_DELETE = delete(signals).where(in_list(_s.id, "ids"))


def add(session: Session, name: str, value: str, channel: str | None) -> bool:
    """Store a signal, and notify `channel`, if given. Returns False if the name is taken."""
    backend = session.backend
    with backend.inserting_once(session, f"signal {name}"):
        added = backend.insert_row(session, _insert(type(backend)), channel, name=name, value=value)
    return bool(added)


def read(session: Session, name: str) -> tuple[str | None, float | None]:
    """Return a signal's value as JSON and when it was sent, or None twice if there is none.

    Raises InvalidInput if another program has stored something else.
    """
    row = session.row(_VALUE, name=name)
    try:
        return (checked_value(name, *row[:2]), row[2]) if row else (None, None)
    except InvalidInput as error:
        remedy = "correct its row in queue_signals, and retry the task"
        raise InvalidInput(f"{error}; {remedy}") from None


def checked_value(name: str, size: int, stored: str | bytes | None) -> str:
    """Return a stored value of so many bytes as JSON, or raise InvalidInput."""
    what = f'the value of the signal "{name}"'
    if size > MAX_JSON_BYTES:
        raise InvalidInput(f"{what} is larger than the limit of 8 MiB")
    text = as_text(stored)
    if text is None:
        return "null"
    load_json(text, what)
    return text


def as_received(name: str, value: str | None) -> dict[str, str | None]:
    """Return the columns `value` and `awaits` of a wait that has ended with this value."""
    is_large = value is not None and len(value) > INLINE_BYTES
    return {"value": None, "awaits": name} if is_large else {"value": value, "awaits": None}


def has_old(session: Session, cutoff: float) -> bool:
    """Tell whether the first page has a signal that was sent before `cutoff`."""
    return any(is_old for _, is_old, _ in session.rows(_PAGE, cutoff=cutoff, cursor=0))


def delete_old(session: Session, cutoff: float, cursor: int) -> int | None:
    """Delete a page of the signals sent before `cutoff`. Returns the next page's cursor, if any.

    One that a wait still names stays: it has yet to be delivered, or it holds a large value.
    """
    page = session.rows(_PAGE, cutoff=cutoff, cursor=cursor)
    if ids := [id_ for id_, is_old, is_awaited in page if is_old and not is_awaited]:
        session.run(_DELETE, ids=json_list(ids))
    # Ids follow the time of sending, so nothing after a whole page of young signals is old.
    has_more = len(page) == _CHUNK and any(is_old for _, is_old, _ in page)
    return page[-1][0] if has_more else None


@cache
def _insert(kind: type[Backend]) -> Insert:
    values = {name: bindparam(name, type_=Text) for name in ("name", "value")}
    return kind.insert_if_absent(signals).values(values)
