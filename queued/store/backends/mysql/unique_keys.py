"""Keeps unique keys unique without a trigger, which an ordinary user may not create.

As on the other databases, `queue_keys` names the holder of each key. Our own inserts take the key
first, under the lock of its row. Any other INSERT leaves its task *unchecked*: it cannot start
until a processor has either given it the key or cancelled it as a duplicate.

A unique index would be simpler. But it cannot express `unique_for`, and a duplicate in an open
transaction would keep the processors from finishing the holder.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeVar

from sqlalchemy.util import concurrency

from queued.store.backends.base import KeyCheck
from queued.store.backends.mysql import errors
from queued.store.backends.mysql.literals import Sql, literal
from queued.store.backends.mysql.session import MySQLSession
from queued.store.backends.mysql.sql import TO_EPOCH, TO_INSTANT
from queued.store.expressions import json_list

T = TypeVar("T")

_CHUNK = 500

_NOW = TO_EPOCH.format("UTC_TIMESTAMP(6)")
_TASK = f"id IS NOT NULL AND finished IS NULL AND NOT replayed, {TO_EPOCH.format('finished')}"
_UNCHECKED = "FROM %(table:queue)s FORCE INDEX (queue_unchecked_keys) WHERE unchecked_key"
_IN_ORDER = f"ORDER BY unchecked_key, id LIMIT {_CHUNK}"
# One statement, so that a task is seen either before its check or after it.
_CLAIMS = (
    f"(SELECT k.unique_key, task_id, NULL, {TO_EPOCH.format('held_until')}, {_TASK}, {_NOW}"
    " FROM %(table:queue_keys)s AS k FORCE INDEX (PRIMARY)"
    " LEFT JOIN %(table:queue)s FORCE INDEX (PRIMARY) ON id = task_id"
    " WHERE k.unique_key IN %(list:keys)s) UNION ALL"
    f" (SELECT unchecked_key, id, {TO_EPOCH.format('created')},"
    f" {TO_EPOCH.format('created')} + unique_for, {_TASK}, {_NOW}"
    f" {_UNCHECKED} IN %(list:keys)s {_IN_ORDER})"
)
_UNCHECKED_KEYS = f"SELECT unchecked_key {_UNCHECKED} IS NOT NULL {_IN_ORDER}"
_STORE = (
    "INSERT INTO %(table:queue_keys)s (unique_key, task_id, held_until) VALUES %(rows)s"
    " ON DUPLICATE KEY UPDATE "
)
# A new row names task 0, which does not exist, so the key is free.
_LOCK = _STORE + "task_id = task_id"
_GIVE = _STORE + "task_id = VALUES(task_id), held_until = VALUES(held_until)"
_LOCKED_HOLDERS = (
    "SELECT task_id FROM %(table:queue_keys)s FORCE INDEX (PRIMARY)"
    " WHERE unique_key IN %(list:keys)s FOR UPDATE"
)
_TASKS = "SELECT id FROM %(table:queue)s FORCE INDEX (PRIMARY) WHERE id IN %(list:ids)s"
_MARK_CHECKED = (
    "UPDATE %(table:queue)s FORCE INDEX (PRIMARY) SET key_checked = true WHERE id IN %(list:ids)s"
)


class KeyClaim(NamedTuple):
    """Describes a task that holds or held a key, or an unchecked one that wants it."""

    key: str
    task_id: int
    # Set only for an unchecked task.
    created: float | None
    held_until: float | None
    is_unfinished: bool
    finished: float | None
    read_at: float

    def holds_at(self, instant: float) -> bool:
        return bool(self.is_unfinished) or (self.held_until or 0) > instant


def settle(claims: Iterable[KeyClaim]) -> tuple[KeyClaim | None, dict[int, int]]:
    """Decide as a trigger would have, when each unchecked task of one key was inserted.

    Returns the last task to get the key, and for each duplicate the task that had it.
    """
    holder = None
    duplicates = {}
    for claim in sorted(claims, key=lambda each: (each.created is not None, each.task_id)):
        created = claim.created or 0
        if holder and (holder.holds_at(created) or (holder.finished or 0) > created):
            duplicates[claim.task_id] = holder.task_id
        else:
            holder = claim
    return holder, duplicates


def insert_once(
    session: MySQLSession, key: str, unique_for: float | None, insert: Callable[[], int]
) -> tuple[int, bool]:
    """Call `insert` in the session's transaction, unless the key is held.

    Returns the id of the key's holder, and whether that is the new task.
    """
    # A duplicate locks nothing, so an open transaction does not delay other adds of its key.
    if holder := _holder(_latest(session, lambda fresh: _claims(fresh, [key]))):
        return holder, False
    _store(session, _LOCK, [(key, 0, "NULL")])
    if holder := _holder(_claims_under_lock(session, key)):
        return holder, False
    task_id = insert()
    give(session, key, task_id, unique_for)
    return task_id, True


def give(session: MySQLSession, key: str, task_id: int, unique_for: float | None) -> None:
    """Make a task that this transaction has inserted the holder of a key that it has locked."""
    _store(session, _GIVE, [(key, task_id, f"{_NOW} + {literal(unique_for)}")])
    session.execute(_MARK_CHECKED, ids=json_list([task_id]))


def check(session: MySQLSession) -> KeyCheck:
    """Check some unchecked tasks. It passes those that another transaction is in the way of."""
    wanted = sorted({key for (key,) in session.execute(_UNCHECKED_KEYS).fetchall()})
    keys = _lock_available(session, wanted) if wanted else []
    if not keys:
        return KeyCheck(0, {})
    by_key: dict[str, list[KeyClaim]] = defaultdict(list)
    for claim in _claims(session, keys):
        by_key[claim.key].append(claim)
    unchecked = {key: _unchecked_ids(claims) for key, claims in by_key.items()}
    locked = _ids(session, f"{_TASKS} FOR UPDATE SKIP LOCKED", set().union(*unchecked.values()))
    checked: list[int] = []
    holders = []
    duplicates: dict[int, int] = {}
    for key, claims in by_key.items():
        if unchecked[key] and unchecked[key] <= locked:
            holder, found = settle(claims)
            assert holder is not None
            holders.append((key, holder.task_id, literal(holder.held_until)))
            duplicates |= found
            checked += unchecked[key]
    if checked:
        _store(session, _GIVE, holders)
        session.execute(_MARK_CHECKED, ids=json_list(checked))
        session.writes += 1
    return KeyCheck(len(checked), duplicates)


def _lock_available(session: MySQLSession, keys: list[str]) -> list[str]:
    """Lock the keys that no other transaction is taking, and return them."""
    try:
        # SKIP LOCKED could not tell a row that is being inserted from one that does not exist.
        session.execute(f"{_LOCKED_HOLDERS} NOWAIT", keys=json_list(keys))
    except session.backend.driver_error as error:
        if errors.code_of(error) not in errors.LOCKED or _timeout_rolls_back(session):
            raise
        halves = [keys[: len(keys) // 2], keys[len(keys) // 2 :]] if len(keys) > 1 else []
        return [key for half in halves for key in _lock_available(session, half)]
    _store(session, _LOCK, [(key, 0, "NULL") for key in keys])
    return keys


def _timeout_rolls_back(session: MySQLSession) -> bool:
    return bool(session.script("SELECT @@innodb_rollback_on_timeout").fetchone()[0])


def _claims_under_lock(session: MySQLSession, key: str) -> list[KeyClaim]:
    """Read the latest commits together with this transaction's own writes."""
    own = _claims(session, [key])
    if session.outside is None:
        return own
    (current,) = session.execute(_LOCKED_HOLDERS, keys=json_list([key])).fetchone()
    committed = _latest(session, lambda fresh: _claims(fresh, [key]))
    stored = [c for c in (*committed, *own) if c.created is None and c.task_id == current]
    # An unchecked task that no other connection can see is this transaction's own.
    ids = _unchecked_ids(own)
    inserted_here = ids - _latest(session, lambda fresh: _ids(fresh, _TASKS, ids)) if ids else ids
    return [
        *stored[:1],
        *(claim for claim in committed if claim.created is not None),
        *(claim for claim in own if claim.created is not None and claim.task_id in inserted_here),
    ]


def _latest(session: MySQLSession, read: Callable[[MySQLSession], T]) -> T:
    """Read what is committed. An application's transaction may see only an old snapshot."""
    outside = session.outside
    if outside is None:
        return read(session)

    def read_outside() -> T:
        with outside() as fresh:
            assert isinstance(fresh, MySQLSession)
            return read(fresh)

    if concurrency.in_greenlet():  # The application's connection is async.
        return concurrency.await_only(asyncio.to_thread(read_outside))
    return read_outside()


def _holder(claims: list[KeyClaim]) -> int | None:
    holder, _ = settle(claims)
    return holder.task_id if holder and holder.holds_at(holder.read_at) else None


def _claims(session: MySQLSession, keys: Collection[str]) -> list[KeyClaim]:
    return [KeyClaim(*row) for row in session.execute(_CLAIMS, keys=json_list(keys)).fetchall()]


def _unchecked_ids(claims: Iterable[KeyClaim]) -> set[int]:
    return {claim.task_id for claim in claims if claim.created is not None}


def _ids(session: MySQLSession, query: str, ids: Collection[int]) -> set[int]:
    return {task_id for (task_id,) in session.execute(query, ids=json_list(ids)).fetchall()}


def _store(session: MySQLSession, statement: str, rows: Iterable[tuple[str, int, str]]) -> None:
    """Write rows of `queue_keys`: a key, its holder, and SQL for the end of `unique_for`."""
    values = (f"({literal(key)}, {id_}, {TO_INSTANT.format(until)})" for key, id_, until in rows)
    for group in session.in_groups(values):
        session.execute(statement, rows=Sql(", ".join(group)))
