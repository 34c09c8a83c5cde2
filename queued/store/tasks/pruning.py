"""Deletes finished trees, in steps that are short enough not to hold up the processors."""

from collections.abc import Generator, Iterator
from itertools import islice
from time import monotonic

from sqlalchemy import bindparam, case, delete, exists, false, or_, select

from queued.store.database import Database
from queued.store.expressions import Instant, clock, in_list, json_list, unindexed
from queued.store.statements import IDS
from queued.store.tables import HOLDING, UNFINISHED, keys, q, queue, trials
from queued.store.tasks import trees

# Small enough that a processor hardly notices the wait for SQLite's write lock.
_CHUNK = 1000
# How long one step may spend on finding what to delete.
_SEARCH_SECONDS = 0.02

# The root of each task that is to go. Children come before their parents.
Deletable = dict[int, int]

_CUTOFF = bindparam("cutoff", type_=Instant)
_DELETABLE = unindexed(
    (q.finished < _CUTOFF) & ~UNFINISHED & ~HOLDING & q.step.is_(None) & q.holder.is_(None)
)
_parent = queue.alias("parent")
# Also a task whose parent was deleted by hand, or it would stay for ever.
_IS_ROOT = select(_parent.c.id).where(_parent.c.id == q.parent_id).scalar_subquery().is_(None)
# By id, because an index on `finished` would cost every task a write.
_PAGE = (
    select(
        q.id,
        case((_DELETABLE, _IS_ROOT), else_=false()),
        trees.FIRST_CHILD,
        or_(q.created < _CUTOFF, _DELETABLE),
    )
    .where(q.id > bindparam("cursor"))
    .order_by(q.id)
    .limit(_CHUNK)
)
_CHILDREN = trees.children_after(q.id, _DELETABLE, trees.FIRST_CHILD).limit(_CHUNK)
_LOCK_DELETABLE = select(q.id).where(IDS, _DELETABLE).with_for_update(skip_locked=True)
_DELETE = delete(queue).where(IDS)
_DELETE_HISTORY = delete(trials).where(in_list(trials.c.task_id, "ids"))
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
    in_list(keys.c.unique_key, "keys"), in_list(keys.c.task_id, "ids"), _KEY_IS_FREE
)


def delete_finished(database: Database, cutoff: float, *, dry_run: bool = False) -> Iterator[int]:
    """Delete the trees that finished before `cutoff`, yielding the count after each short step."""
    search = _whole_trees(database, cutoff)
    while (deletable := _gather(search)) is not None:
        yield from (
            [len(deletable)] if dry_run or not deletable else _delete(database, deletable, cutoff)
        )
    if not dry_run:
        yield from _delete_free_keys(database)


def _gather(search: Iterator[Deletable]) -> Deletable | None:
    """Collect what the search finds in one step, so small trees share a commit. None at its end."""
    deletable: Deletable = {}
    step_ends = monotonic() + _SEARCH_SECONDS
    for found in search:
        deletable |= found
        if len(deletable) >= _CHUNK or monotonic() > step_ends:
            return deletable
    return deletable or None


def _whole_trees(database: Database, cutoff: float) -> Iterator[Deletable]:
    """Search for trees that can go whole. It yields after every query, so often with nothing."""
    cursor = 0
    while True:
        with database.session() as session:
            page = session.rows(_PAGE, cursor=cursor, cutoff=cutoff)
        has_children = {id_: child is not None for id_, is_root, child, _ in page if is_root}
        yield {root: root for root in has_children if not has_children[root]}
        for root in filter(has_children.get, has_children):
            members = yield from _members(database, root, cutoff)
            yield dict.fromkeys(reversed(members), root)
        # Ids follow the time of adding, so nothing after a whole page of young tasks is old.
        if len(page) < _CHUNK or not any(is_old for *_, is_old in page):
            return
        cursor = page[-1][0]


def _members(database: Database, root: int, cutoff: float) -> Generator[Deletable, None, list[int]]:
    """Return a tree's ids from its root down, or none if any of it must stay."""
    members = [root]
    unread = [(root, 0)]
    while unread:
        parent, after = unread.pop()
        with database.session() as session:
            page = session.rows(_CHILDREN, task=parent, after=after, cutoff=cutoff)
        if not all(can_go for _, can_go, _ in page):
            return []
        members += (id_ for id_, _, _ in page)
        unread += ((id_, 0) for id_, _, child in page if child is not None)
        if len(page) == _CHUNK:
            unread.append((parent, page[-1][0]))
        yield {}
    return members


def _delete(database: Database, deletable: Deletable, cutoff: float) -> Iterator[int]:
    """Delete in steps. A tree's root goes last, so a run that is cut short can be resumed."""
    kept: set[int] = set()
    remaining = (id_ for id_, root in deletable.items() if root not in kept)
    while chunk := list(islice(remaining, _CHUNK)):
        with database.transaction() as session:
            # Once any of a tree is replayed or locked, the rest stays: no task loses its parent.
            wanted = {*chunk, *(deletable[id_] for id_ in chunk)}
            unchanged = session.values(_LOCK_DELETABLE, ids=json_list(wanted), cutoff=cutoff)
            kept.update(deletable[id_] for id_ in wanted.difference(unchanged))
            ids = json_list(id_ for id_ in chunk if deletable[id_] not in kept)
            deleted = session.run(_DELETE, ids=ids)
            session.run(_DELETE_HISTORY, ids=ids)
        yield deleted


def _delete_free_keys(database: Database) -> Iterator[int]:
    """Delete the unique keys that no task holds any more."""
    cursor = ""
    while True:
        with database.session() as session:
            page = session.rows(_KEY_PAGE, cursor=cursor)
        if free := [(key, task_id) for key, task_id, is_free in page if is_free]:
            names, ids = zip(*free, strict=True)
            with database.transaction() as session:
                session.run(_DELETE_KEYS, keys=json_list(names), ids=json_list(ids))
        if len(page) < _CHUNK:
            return
        cursor = page[-1][0]
        yield 0
