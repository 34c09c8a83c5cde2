"""Replaces the payloads of tasks that are not running, and keeps the old ones.

It works out every new payload first, into a temporary file, so that a bad one changes nothing and
no lock is held while a caller's function runs. It then stores them in short transactions.

A cycle reads a ready task without a lock, and claims it afterwards. So an edit changes the task's
`revision`, as debouncing does, and the claim of the old payload fails.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from sqlalchemy import bindparam, delete, insert, or_, select, update

from queued.domain.selection import Selection
from queued.errors import DatabaseError, InvalidInput, TaskNotFound
from queued.formatting import counted
from queued.parsing.times import from_epoch
from queued.payloads.keys import UnreadablePayload
from queued.payloads.values import as_text, load_object
from queued.reports.types import Edits, OldPayload
from queued.store.audit import Recorder
from queued.store.database import Database
from queued.store.expressions import byte_length, clock, in_list, json_list, sql_literal, unindexed
from queued.store.queries import scanning, search
from queued.store.session import Session
from queued.store.spool import Spool
from queued.store.statements import IDS, NEXT_REVISION
from queued.store.tables import edits, q, queue

# Given a stored payload, it returns the new one, or None to leave it.
Rewrite = Callable[[str | None], str | None]

STATUSES = ("Pending", "Error", "Cancelled")
_CHUNK_BYTES = 2 * 1024 * 1024

# A task in Error or Cancelled has a holder while its cleanup runs.
_EDITABLE = unindexed(
    or_(*(q.status == sql_literal(status) for status in STATUSES)) & q.holder.is_(None)
)
_SIZES = select(q.id, byte_length(q.payload)).where(IDS).order_by(q.id)
_PAYLOADS = select(q.id, q.payload).where(IDS).order_by(q.id)
_LOCK_EDITABLE = _PAYLOADS.where(_EDITABLE).with_for_update(key_share=True)
_KEEP_OLD = insert(edits).from_select(
    ["task_id", "edited", "payload"], select(q.id, clock(), q.payload).where(IDS)
)
_REPLACE = update(queue).values(revision=NEXT_REVISION)
_OLD_PAYLOADS = (
    select(edits.c.edited, edits.c.payload)
    .where(edits.c.task_id == bindparam("task"))
    .order_by(edits.c.id)
)
_DELETE_OLD = delete(edits).where(in_list(edits.c.task_id, "ids"))


class _Replacement(NamedTuple):
    """Holds a task's new payload, and the checksum of the one that it was made from."""

    checksum: str
    payload: str


_Chunk = dict[int, _Replacement]


def apply(
    database: Database,
    selection: Selection,
    rewrite: Rewrite,
    *,
    dry_run: bool,
    recorder: Recorder,
    within: Session | None = None,
) -> Edits:
    """Edit the selected tasks. `within` is a session in the caller's transaction."""
    result = Edits()
    with Spool[_Chunk]() as spool:
        with nullcontext(within) if within else database.session() as session:
            if unknown := selection.ids and search.missing(session, selection.ids):
                raise TaskNotFound(unknown[0])
            for chunk in _plan(session, selection, rewrite, result):
                spool.append(chunk)
        for chunk in spool:
            if dry_run:
                result.ids += chunk
                continue
            store = partial(_store, chunk=chunk, recorder=recorder)
            stored = store(within) if within else _commit(database, store, result)
            result.ids += stored
            result.skipped += sorted(chunk.keys() - stored)
    return result


def checksum(stored: str | bytes | None) -> str:
    """Return a short text that changes when a stored payload does."""
    return hashlib.sha256((as_text(stored) or "").encode(errors="backslashreplace")).hexdigest()


def old_payloads(session: Session, task_id: int) -> list[OldPayload]:
    """List the payloads that a task had before each of its edits, oldest first."""
    found = []
    for edited, stored in session.rows(_OLD_PAYLOADS, task=task_id):
        try:
            payload: object = load_object(as_text(stored), "payload")
        except InvalidInput:
            payload = as_text(stored)
        found.append(OldPayload(from_epoch(edited), payload))
    return found


def drop(session: Session, ids: list[int]) -> None:
    """Delete the old payloads of tasks that are being deleted."""
    if ids:
        session.run(_DELETE_OLD, ids=json_list(ids))


def _plan(
    session: Session, selection: Selection, rewrite: Rewrite, result: Edits
) -> Iterator[_Chunk]:
    """Work out the new payloads, and note in `result` the tasks that get none."""
    for step in scanning.steps(session, selection, _EDITABLE):
        chunk: _Chunk = {}
        size = 0
        for task_id, stored in _read_payloads(session, step.ids):
            if (payload := _new_payload(task_id, stored, rewrite, result)) is None:
                continue
            if chunk and size + len(payload) + len(stored or "") > _CHUNK_BYTES:
                yield chunk
                chunk = {}
                size = 0
            session.backend.check_sizes([{"payload": payload}])
            chunk[task_id] = _Replacement(checksum(stored), payload)
            size += len(payload) + len(stored or "")
        if chunk:
            yield chunk


def _new_payload(task_id: int, stored: str | None, rewrite: Rewrite, result: Edits) -> str | None:
    try:
        payload = rewrite(stored)
    except UnreadablePayload:
        result.unreadable.append(task_id)
        return None
    except InvalidInput as error:
        raise InvalidInput(f"cannot edit task {task_id}, so nothing has changed: {error}") from None
    except Exception as error:
        error.add_note(f"while editing task {task_id}; nothing has changed")
        raise
    result.unchanged += payload is None
    return payload


def _read_payloads(session: Session, ids: list[int]) -> Iterator[tuple[int, str | None]]:
    """Read tasks' payloads, a few megabytes at a time."""
    groups: list[list[int]] = []
    room = 0
    for task_id, size in session.rows(_SIZES, ids=json_list(ids)) if ids else ():
        if room <= 0:
            groups.append([])
            room = _CHUNK_BYTES
        groups[-1].append(task_id)
        room -= size or 0
    for group in groups:
        for task_id, stored in session.rows(_PAYLOADS, ids=json_list(group)):
            yield task_id, as_text(stored)


def _commit(database: Database, store: Callable[[Session], list[int]], so_far: Edits) -> list[int]:
    try:
        stored = database.write(store)
    except DatabaseError as error:
        if so_far.ids:
            done = f"{counted(len(so_far.ids), 'task')} up to id {so_far.ids[-1]}"
            raise type(error)(f"{error}; the edit of {done} has been stored") from None
        raise
    database.yield_write_lock()
    return stored


def _store(session: Session, chunk: _Chunk, recorder: Recorder) -> list[int]:
    """Store the new payloads of the tasks that are as they were, and return their ids."""
    rows = session.rows(_LOCK_EDITABLE, ids=json_list(chunk))
    new = {id_: chunk[id_].payload for id_, old in rows if checksum(old) == chunk[id_].checksum}
    if new:
        session.run(_KEEP_OLD, ids=json_list(new))
        session.backend.update_each(session, _REPLACE, q.payload, new)
        recorder.note(session, new)
    return list(new)
