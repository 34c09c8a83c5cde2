"""Keeps the audit trail. An entry commits with the change that it describes."""

import secrets
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import BigInteger, Integer, Select, bindparam, delete, insert, select, update

from queued.domain.audit import Action
from queued.parsing.patterns import exactly
from queued.payloads.values import MAX_INTEGER
from queued.reports.types import AuditEntry
from queued.store.database import Database
from queued.store.expressions import Instant, in_list, json_list
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import audit, audit_tasks, checkpoints, q

_SHORTEST_KEPT = 365 * 86400.0

_a, _t = audit.c, audit_tasks.c
_ENTRY = bindparam("entry", type_=BigInteger)
_INSERT = insert(audit).values({name: bindparam(name) for name in (*Action._fields, "token")})
_TOKEN = select(_a.token).where(_a.id == _ENTRY)
_ADD_TO_COUNT = (
    update(audit)
    .where(_a.id == _ENTRY)
    .values(tasks=_a.tasks + bindparam("more", type_=BigInteger))
)
_LINKED = select(_t.task_id).where(in_list(_t.task_id, "ids"), _t.entry_id == _ENTRY)
_LINK = insert(audit_tasks).from_select(["task_id", "entry_id"], select(q.id, _ENTRY).where(IDS))
_UNLINK = delete(audit_tasks).where(in_list(_t.task_id, "ids"))
_AWAITING = select(checkpoints.c.task_id).where(checkpoints.c.awaits == bindparam("name"))
_NEWEST = (
    select(_a.id, _a.created, _a.actor, _a.action, _a.subject, _a.reason, _a.tasks)
    .order_by(_a.id.desc())
    .limit(bindparam("most", type_=Integer))
)
_BEFORE = _NEWEST.where(_a.id < bindparam("before", type_=BigInteger))
_ENTRIES_OF = select(_t.entry_id).where(in_list(_t.task_id, "ids")).distinct()
_WITH_IDS = _NEWEST.where(in_list(_a.id, "ids"))
_ABOUT = _NEWEST.where(in_list(_a.category, "patterns"))
_OLDEST = select(_a.created).order_by(_a.id).limit(1)
_DELETE_OLD = delete(audit).where(_a.created < bindparam("cutoff", type_=Instant))


class Recorder:
    """Writes the one entry of an action, which may take several transactions."""

    def __init__(self, action: Action | None) -> None:
        self._action = action
        self._token = secrets.token_hex(8)
        self._id: int | None = None

    def note(self, session: Session, task_ids: Collection[int] = ()) -> None:
        """Record that the action has changed something, in the transaction that does so."""
        if self._action is None:
            return
        # The transaction that wrote the entry may have been rolled back, to be tried again.
        if self._id is None or session.value(_TOKEN, entry=self._id) != self._token:
            values = self._action._asdict() | {"token": self._token}
            self._id = session.backend.insert_row(session, _INSERT, None, **values)
        linked = session.values(_LINKED, ids=json_list(task_ids), entry=self._id)
        if new := set(task_ids).difference(linked):
            session.run(_ADD_TO_COUNT, entry=self._id, more=len(new))
            session.run(_LINK, ids=json_list(new), entry=self._id)

    def note_signal(self, session: Session, name: str) -> None:
        """Record a signal, with the tasks that wait for it."""
        self.note(session, session.values(_AWAITING, name=name))


def newest(session: Session, most: int, before: int | None = None) -> list[AuditEntry]:
    return _entries(session, _BEFORE, most=most, before=before or 2**63 - 1)


def of_tasks(
    session: Session, task_ids: Collection[int], most: int = MAX_INTEGER, before: int | None = None
) -> list[AuditEntry]:
    """List the entries about any of these tasks, the newest first."""
    ids = session.values(_ENTRIES_OF, ids=json_list(task_ids))
    ids = [each for each in ids if before is None or each < before]
    return _entries(session, _WITH_IDS, most=most, ids=json_list(ids)) if ids else []


def of_category(session: Session, name: str, most: int) -> list[AuditEntry]:
    """List the entries about a category as a whole, or about a prefix of it, the newest first."""
    prefixes = (f"{exactly(name[:length])}*" for length in range(len(name) + 1))
    return _entries(session, _ABOUT, most=most, patterns=json_list([exactly(name), *prefixes]))


def unlink(session: Session, task_ids: list[int]) -> None:
    """Forget which entries were about tasks that are being deleted. The entries stay."""
    session.run(_UNLINK, ids=json_list(task_ids))


def delete_old(database: Database, cutoff: float) -> None:
    """Delete the entries from before `cutoff`, but keep each for a year."""
    with database.session() as session:
        cutoff = min(cutoff, session.now() - _SHORTEST_KEPT)
        oldest = session.value(_OLDEST)
    if oldest is not None and oldest < cutoff:
        database.write(lambda session: session.run(_DELETE_OLD, cutoff=cutoff))


def _entries(session: Session, query: Select[Any], **parameters: Any) -> list[AuditEntry]:
    return [
        AuditEntry(entry_id, datetime.fromtimestamp(at, UTC), *rest)
        for entry_id, at, *rest in session.rows(query, **parameters)
    ]
