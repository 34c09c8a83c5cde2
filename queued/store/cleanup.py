"""Deleting finished trees."""

from collections.abc import Iterator
from itertools import islice

from sqlalchemy import bindparam, delete, exists, or_, select

from queued.store import trees
from queued.store.constructs import Instant, among, clock, listed, unindexed
from queued.store.database import Database
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import HOLDING, UNFINISHED, keys, q, queue, trials

# Small enough that a processor hardly notices the wait for SQLite's write lock.
_CHUNK = 1000

_CUTOFF = bindparam("cutoff", type_=Instant)
_DELETABLE = unindexed(
    (q.finished < _CUTOFF) & ~UNFINISHED & ~HOLDING & q.step.is_(None) & q.holder.is_(None)
)
# By id, because an index on `finished` would cost every task a write.
_PAGE = (
    select(q.id, q.parent_id, q.created < _CUTOFF, _DELETABLE)
    .where(q.id > bindparam("cursor"))
    .order_by(q.id)
    .limit(_CHUNK)
)
_LOCK_DELETABLE = select(q.id).where(IDS, _DELETABLE).with_for_update(skip_locked=True)
_MEMBERS = trees.descendants(q.id, q.root_id, _DELETABLE)
_DELETE = delete(queue).where(IDS)
_DELETE_HISTORY = delete(trials).where(among(trials.c.task_id, "ids"))
_KEY_IS_FREE = or_(keys.c.held_until.is_(None), keys.c.held_until < clock()) & ~exists().where(
    q.id == keys.c.task_id
)
_KEY_PAGE = (
    select(keys.c.unique_key, keys.c.task_id, _KEY_IS_FREE)
    .where(keys.c.unique_key > bindparam("cursor"))
    .order_by(keys.c.unique_key)
    .limit(_CHUNK)
)
_DELETE_KEYS = delete(keys).where(
    among(keys.c.unique_key, "keys"), among(keys.c.task_id, "ids"), _KEY_IS_FREE
)


def delete_finished(database: Database, cutoff: float, *, dry_run: bool = False) -> Iterator[int]:
    """Delete the trees that finished before `cutoff`, yielding the count after each short step."""
    cursor = 0
    while True:
        with database.session() as session:
            page = session.rows(_PAGE, cursor=cursor, cutoff=cutoff)
            roots = [id_ for id_, parent_id, _, deletable in page if deletable and not parent_id]
            doomed = _whole_trees(session, roots, cutoff)
        yield from [len(doomed)] if dry_run or not doomed else _delete(database, doomed, cutoff)
        # Ids follow the time of adding, so nothing after a whole page of young tasks is old.
        if len(page) < _CHUNK or not any(is_old for _, _, is_old, _ in page):
            break
        cursor = page[-1][0]
    if not dry_run:
        yield from _delete_free_keys(database)


def _whole_trees(session: Session, roots: list[int], cutoff: float) -> dict[int, int]:
    """Each task's root, in the trees that can go whole. Children come before their parents."""
    members = session.rows(_MEMBERS, ids=listed(roots), cutoff=cutoff) if roots else []
    kept = {root_id for _, root_id, deletable in members if not deletable}
    root_of = {id_: root_id for id_, root_id, _ in members} | {root: root for root in roots}
    order = sorted(root_of, key=lambda id_: (root_of[id_] or id_, -id_))
    return {id_: root_of[id_] or id_ for id_ in order if root_of[id_] not in kept}


def _delete(database: Database, doomed: dict[int, int], cutoff: float) -> Iterator[int]:
    """A large tree takes several steps. Its root goes last, so a run that is cut short resumes."""
    kept: set[int] = set()
    remaining = (id_ for id_, root in doomed.items() if root not in kept)
    while chunk := list(islice(remaining, _CHUNK)):
        with database.transaction() as session:
            # Once any of a tree is replayed or locked, the rest stays: no task loses its parent.
            wanted = {*chunk, *(doomed[id_] for id_ in chunk)}
            unchanged = session.values(_LOCK_DELETABLE, ids=listed(wanted), cutoff=cutoff)
            kept.update(doomed[id_] for id_ in wanted.difference(unchanged))
            ids = listed(id_ for id_ in chunk if doomed[id_] not in kept)
            deleted = session.run(_DELETE, ids=ids)
            session.run(_DELETE_HISTORY, ids=ids)
        yield deleted


def _delete_free_keys(database: Database) -> Iterator[int]:
    cursor = ""
    while True:
        with database.session() as session:
            page = session.rows(_KEY_PAGE, cursor=cursor)
        if free := [(key, task_id) for key, task_id, is_free in page if is_free]:
            names, ids = zip(*free, strict=True)
            with database.transaction() as session:
                session.run(_DELETE_KEYS, keys=listed(names), ids=listed(ids))
        if len(page) < _CHUNK:
            return
        cursor = page[-1][0]
        yield 0
