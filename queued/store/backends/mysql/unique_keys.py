"""Keeps unique keys unique without a trigger, which an ordinary user may not create.

As on the other databases, `queue_keys` names the holder of each key. Our own inserts take the key
first, under the lock of its row. Any other INSERT leaves its task *unchecked*: it cannot start
until a processor has either given it the key or cancelled it as a duplicate.

A unique index would be simpler. But it cannot express `unique_for`, and a duplicate in an open
transaction would keep the processors from finishing the holder.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Select
from sqlalchemy.util import concurrency

from queued.store.backends.base import TransactionOptions
from queued.store.backends.mysql import errors
from queued.store.backends.mysql.literals import Sql, literal
from queued.store.backends.mysql.session import MySQLSession
from queued.store.backends.mysql.sql import TO_EPOCH, TO_INSTANT
from queued.store.expressions import json_list

T = TypeVar("T")
# A unique_key and a model.
Key = tuple[str, str]

_CHUNK = 500

_NOW = TO_EPOCH.format("UTC_TIMESTAMP(6)")
_TASK = f"id IS NOT NULL AND finished IS NULL AND NOT replayed, {TO_EPOCH.format('finished')}"
_UNCHECKED = "FROM %(table:queue)s FORCE INDEX (queue_unchecked_keys) WHERE unchecked_key"
_IN_ORDER = f"ORDER BY unchecked_key, id LIMIT {_CHUNK}"
# One statement, so that a task is seen either before its check or after it.
_CLAIMS = (
    f"(SELECT k.unique_key, k.model, task_id, NULL, {TO_EPOCH.format('held_until')},"
    f" {_TASK}, {_NOW}"
    " FROM %(table:queue_keys)s AS k FORCE INDEX (PRIMARY)"
    " LEFT JOIN %(table:queue)s FORCE INDEX (PRIMARY) ON id = task_id"
    " WHERE k.unique_key IN %(list:keys)s) UNION ALL"
    f" (SELECT unchecked_key, model, id, {TO_EPOCH.format('created')},"
    f" {TO_EPOCH.format('created')} + unique_for, {_TASK}, {_NOW}"
    f" {_UNCHECKED} IN %(list:keys)s {_IN_ORDER})"
)
_UNCHECKED_KEYS = f"SELECT unchecked_key, model {_UNCHECKED} IS NOT NULL {_IN_ORDER}"
_STORE = (
    "INSERT INTO %(table:queue_keys)s (unique_key, model, task_id, held_until) VALUES %(rows)s"
    " ON DUPLICATE KEY UPDATE "
)
# A new row names task 0, which does not exist, so the key is free.
_LOCK = _STORE + "task_id = task_id"
_GIVE = _STORE + "task_id = VALUES(task_id), held_until = VALUES(held_until)"
_ROWS = "SELECT unique_key, model FROM %(table:queue_keys)s FORCE INDEX (PRIMARY) WHERE %(keys)s"
# At SERIALIZABLE every read waits for locks, and with that option a failed NOWAIT rolls back.
_CAN_TRY_LOCKS = (
    "SELECT NOT @@innodb_rollback_on_timeout"
    " AND /*!80000 @@transaction_isolation */ /*M! @@tx_isolation */ <> 'SERIALIZABLE'"
)
_TASKS = "SELECT id FROM %(table:queue)s FORCE INDEX (PRIMARY) WHERE id IN %(list:ids)s"
_MARK_CHECKED = (
    "UPDATE %(table:queue)s FORCE INDEX (PRIMARY) SET key_checked = true WHERE id IN %(list:ids)s"
)


class KeyClaim(NamedTuple):
    """Describes a task that holds or held a key, or an unchecked one that wants it."""

    key: str
    model: str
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
        created = claim.created
        if holder and created and (holder.holds_at(created) or (holder.finished or 0) > created):
            duplicates[claim.task_id] = holder.task_id
        else:
            holder = claim
    return holder, duplicates


def insert_once(
    session: MySQLSession, key: Key, unique_for: float | None, insert: Callable[[], int]
) -> tuple[int, bool]:
    """Call `insert` in the session's transaction, unless the key is held.

    Returns the id of the key's holder, and whether that is the new task.
    """
    if holder := lock_free(session, [key]).get(key) or _holder(_claims_under_lock(session, key)):
        return holder, False
    task_id = insert()
    _store(session, _GIVE, [(key, task_id, f"{_NOW} + {literal(unique_for)}")])
    mark_checked(session, [task_id])
    return task_id, True


def mark_checked(session: MySQLSession, ids: Collection[int]) -> None:
    """Let tasks start, as far as their unique keys go."""
    session.execute(_MARK_CHECKED, ids=json_list(ids))


def lock_free(session: MySQLSession, keys: Sequence[Key]) -> dict[Key, int]:
    """Lock the keys that are free, in the order given, and return the holders of the others.

    A duplicate locks nothing, so an open transaction does not delay other adds of its key.
    """

    def read_holders(fresh: MySQLSession, some: Sequence[Key]) -> dict[Key, int]:
        found = {key: _holder(claims) for key, claims in _claims(fresh, some).items()}
        if fresh is not session:
            _commit_rows(fresh, [key for key in some if not found[key]])
        return {key: holder for key, holder in found.items() if holder}

    holders: dict[Key, int] = {}
    for start in range(0, len(keys), _CHUNK):
        holders |= _latest(session, partial(read_holders, some=keys[start : start + _CHUNK]))
    _lock(session, [key for key in keys if key not in holders])
    return holders


def _commit_rows(fresh: MySQLSession, keys: Sequence[Key]) -> None:
    """Create the keys' rows in a transaction of ours, before an application's locks them.

    If a transaction inserts a row and rolls back, those that were waiting for it deadlock.
    """
    existing = set(fresh.execute(_ROWS, keys=_first_slots(keys)).fetchall()) if keys else set()
    if missing := [key for key in keys if key not in existing]:
        # The server cannot see a deadlock that passes through here, so the wait is short.
        fresh.backend.begin(fresh, TransactionOptions(lock_wait=1))
        try:
            _lock(fresh, missing)
        except fresh.backend.driver_error as error:
            if errors.code_of(error) not in (*errors.LOCKED, errors.DEADLOCK):
                raise
        fresh.script("COMMIT")


def lock_task_if_free(
    session: MySQLSession, chosen: Select[Any], query: Select[Any], given: Mapping[str, Any]
) -> int | None:
    """Carry out `Backend.lock_task_if_free` in an application's transaction.

    At REPEATABLE READ, SKIP LOCKED locks the gap after a row that it skips, which can block every
    INSERT. A row that fails the condition stays locked too, so this reads before it locks.
    """

    def read(each: MySQLSession) -> tuple[int, bool]:
        task_id = each.value(chosen, **given) or 0
        return task_id, bool(task_id and each.value(query, task=task_id, **given))

    if not session.script(_CAN_TRY_LOCKS).fetchone()[0]:
        return None
    # Of equal ids, it takes the first.
    task_id, is_fit = max(_latest(session, read), read(session), key=lambda found: found[0])
    if not is_fit:
        return None
    try:
        locked = session.script(f"{session.render(query, task=task_id, **given)} FOR UPDATE NOWAIT")
    except Exception as error:  # An application's connection may be of any driver.
        if errors.code_of(error) not in errors.LOCKED:
            raise
        return None
    return task_id if locked.fetchall() else None


def check(session: MySQLSession) -> dict[int, int | None]:
    """Check some unchecked tasks. It passes those that another transaction is in the way of."""
    wanted = sorted(set(session.execute(_UNCHECKED_KEYS).fetchall()))
    keys = _lock_available(session, wanted) if wanted else []
    if not keys:
        return {}
    by_key = _claims(session, keys)
    unchecked = {key: _unchecked_ids(claims) for key, claims in by_key.items()}
    locked = _ids(session, f"{_TASKS} FOR UPDATE SKIP LOCKED", set().union(*unchecked.values()))
    checked: list[int] = []
    holders = []
    duplicates: dict[int, int] = {}
    for key, claims in by_key.items():
        if unchecked[key] and unchecked[key] <= locked:
            holder, found = settle(claims)
            if holder and holder.task_id in unchecked[key]:
                holders.append((key, holder.task_id, literal(holder.held_until)))
            duplicates |= found
            checked += unchecked[key]
    if checked:
        _store(session, _GIVE, holders)
        mark_checked(session, checked)
        session.writes += 1
    return {task_id: duplicates.get(task_id) for task_id in checked}


def _lock_available(session: MySQLSession, keys: list[Key]) -> list[Key]:
    """Lock the keys that no other transaction is taking, and return them."""
    try:
        # SKIP LOCKED could not tell a row that is being inserted from one that does not exist.
        session.execute(f"{_ROWS} FOR UPDATE NOWAIT", keys=_first_slots(keys))
    except session.backend.driver_error as error:
        if errors.code_of(error) not in errors.LOCKED or _timeout_rolls_back(session):
            raise
        halves = [keys[: len(keys) // 2], keys[len(keys) // 2 :]] if len(keys) > 1 else []
        return [key for half in halves for key in _lock_available(session, half)]
    _lock(session, keys)
    return keys


def _timeout_rolls_back(session: MySQLSession) -> bool:
    return bool(session.script("SELECT @@innodb_rollback_on_timeout").fetchone()[0])


def _claims_under_lock(session: MySQLSession, key: Key) -> list[KeyClaim]:
    """Read the latest commits together with this transaction's own writes."""
    own = _claims(session, [key])[key]
    if session.outside is None:
        return own
    ids = {claim.task_id for claim in own if claim.task_id}
    committed, visible = _latest(
        session, lambda fresh: (_claims(fresh, [key])[key], _ids(fresh, _TASKS, ids))
    )
    # A task that no other connection can see is this transaction's own, unless it was deleted.
    inserted_here = _ids(session, f"{_TASKS} FOR UPDATE", ids - visible)
    return committed + [claim for claim in own if claim.task_id in inserted_here]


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


def _claims(session: MySQLSession, keys: Collection[Key]) -> dict[Key, list[KeyClaim]]:
    rows = session.execute(_CLAIMS, keys=json_list({name for name, _ in keys})).fetchall()
    found = defaultdict(list)
    for row in rows:
        found[row[:2]].append(KeyClaim(*row))
    return {(name, model): found[name, model] + found[name, ""] for name, model in keys}


def _unchecked_ids(claims: Iterable[KeyClaim]) -> set[int]:
    return {claim.task_id for claim in claims if claim.created is not None}


def _ids(session: MySQLSession, query: str, ids: Collection[int]) -> set[int]:
    rows = session.execute(query, ids=json_list(ids)).fetchall() if ids else []
    return {task_id for (task_id,) in rows}


def _first_slots(keys: Iterable[Key]) -> Sql:
    """Spell the condition for the rows of `queue_keys` that unique adds of these keys lock."""
    tests = (f"unique_key = {literal(k)} AND model = {literal(m)} AND slot = 0" for k, m in keys)
    return Sql(" OR ".join(tests))


def _lock(session: MySQLSession, keys: Iterable[Key]) -> None:
    _store(session, _LOCK, [(key, 0, "NULL") for key in keys])


def _store(session: MySQLSession, statement: str, rows: Iterable[tuple[Key, int, str]]) -> None:
    """Write rows of `queue_keys`: a key, its holder, and SQL for the end of `unique_for`."""
    values = (
        f"({literal(name)}, {literal(model)}, {task_id}, {TO_INSTANT.format(until)})"
        for (name, model), task_id, until in rows
    )
    for group in session.in_groups(values):
        session.execute(statement, rows=Sql(", ".join(group)))
