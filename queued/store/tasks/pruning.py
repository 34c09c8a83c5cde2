"""Deletes finished trees, in steps that are short enough not to hold up the processors."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from functools import partial
from time import monotonic

from sqlalchemy import bindparam, case, delete, exists, false, or_, select

from queued.errors import Refused
from queued.store import audit, schedule_successes, signals
from queued.store.backends.base import TransactionOptions
from queued.store.database import Database
from queued.store.expressions import Instant, clock, in_list, json_list, unindexed
from queued.store.session import Session
from queued.store.statements import IDS
from queued.store.tables import HOLDING, UNFINISHED, keys, q, queue, trials
from queued.store.tasks import editing, key_rows, logs, records, trees

# Small enough that a processor hardly notices the wait for SQLite's write lock.
_CHUNK = 1000
# How long one step may spend on finding what to delete.
_SEARCH_SECONDS = 0.02

# The root of each task that is to go. Children come before their parents.
Deletable = dict[int, int]
# The ids of one tree, children before their parents, and so the root last.
Tree = list[int]
# Ranges of ids in order: the id before each, its last, and when its first task can have finished.
Pages = list[tuple[int, int, float]]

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
        q.finished,
    )
    .where(q.id > bindparam("cursor"))
    .order_by(q.id)
    .limit(_CHUNK)
)
_AGES = (
    select(q.id, q.created, unindexed(UNFINISHED))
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


def delete_finished(
    database: Database,
    cutoff: float,
    *,
    dry_run: bool = False,
    refused: dict[int, Refused] | None = None,
    signals_before: float | None = None,
    known: Pages | None = None,
) -> Iterator[int]:
    """Delete the trees that finished before `cutoff`, yielding the count after each short step.

    A tree that the database refuses to delete stays whole, and its root is added to `refused`.
    Those that are in there already are not tried. Signals go by `cutoff` too, unless
    `signals_before` is given. Given the same `known`, a later call passes pages that are young.
    """
    refused = {} if refused is None else refused
    if not dry_run:
        schedule_successes.note_before(database, cutoff)
    search = _whole_trees(database, cutoff, [] if known is None else known)
    while (deletable := _gather(search)) is not None:
        if dry_run or not deletable:
            yield len(deletable)
            continue
        members: dict[int, list[int]] = defaultdict(list)
        for id_, root in deletable.items():
            members[root].append(id_)
        wanted = [tree for root, tree in members.items() if root not in refused]
        yield from _delete_small([t for t in wanted if len(t) <= _CHUNK], database, cutoff, refused)
        for tree in wanted:
            if len(tree) > _CHUNK:
                yield from _delete_large(tree, database, cutoff, refused)
    if not dry_run:
        audit.delete_old(database, cutoff)
        yield from _delete_free_keys(database)
        yield from _delete_signals(database, cutoff if signals_before is None else signals_before)


def _gather(search: Iterator[Deletable]) -> Deletable | None:
    """Collect what the search finds in one step, so small trees share a commit. None at its end."""
    deletable: Deletable = {}
    step_ends = monotonic() + _SEARCH_SECONDS
    for found in search:
        deletable |= found
        if len(deletable) >= _CHUNK or monotonic() > step_ends:
            return deletable
    return deletable or None


def _whole_trees(database: Database, cutoff: float, known: Pages) -> Iterator[Deletable]:
    """Search for trees that can go whole. It yields after every query, so often with nothing."""
    cursor, young = 0, deque(each for each in known if each[2] >= cutoff)
    known.clear()
    while True:
        while young and young[0][0] <= cursor:
            known.append(young.popleft())
            cursor = max(cursor, known[-1][1])
        with database.session() as session:
            now = session.now()
            page = session.rows(_PAGE, cursor=cursor, cutoff=cutoff)
        # Under an old snapshot, passing the ids that were deleted is as slow as reading them.
        if page and page[0][0] - cursor > _CHUNK:
            known.append((cursor, page[0][0] - 1, now))
            cursor = page[0][0] - 1
        has_children = {id_: child is not None for id_, is_root, child, _, _ in page if is_root}
        yield {root: root for root in has_children if not has_children[root]}
        for root in filter(has_children.get, has_children):
            members = yield from _members(database, root, cutoff)
            yield dict.fromkeys(reversed(members), root)
        # Ids follow the time of adding, so nothing after a whole page of young tasks is old.
        if len(page) < _CHUNK or not any(is_old for *_, is_old, _ in page):
            return
        known.append((cursor, page[-1][0], min(finished or now for *_, finished in page)))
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


def _delete_small(
    group: list[Tree], database: Database, cutoff: float, refused: dict[int, Refused]
) -> Iterator[int]:
    """Delete trees together. If they are too many for one step, or are refused, halve them."""
    chunk = {id_: tree[-1] for tree in group for id_ in tree}
    if len(chunk) <= _CHUNK:
        result = _delete(database, chunk, cutoff) if chunk else 0
        if not isinstance(result, Refused):
            yield result
            return
        yield 0
        if len(group) == 1:
            refused[group[0][-1]] = result
            return
    half = len(group) // 2
    yield from _delete_small(group[:half], database, cutoff, refused)
    yield from _delete_small(group[half:], database, cutoff, refused)


def _delete_large(
    tree: Tree, database: Database, cutoff: float, refused: dict[int, Refused]
) -> Iterator[int]:
    """Delete a tree in steps. Its root goes last, so a run that is cut short can be resumed.

    Each step is first tried and rolled back, so that a refusal does not leave half a tree.
    """
    root = tree[-1]
    chunks = [dict.fromkeys(tree[at : at + _CHUNK], root) for at in range(0, len(tree), _CHUNK)]
    for commit in False, True:
        for chunk in chunks:
            result = _delete(database, chunk, cutoff, commit=commit)
            if isinstance(result, Refused):
                refused[root] = result
                return
            yield result if commit else 0
            if not result:
                return


def _delete(
    database: Database, chunk: Deletable, cutoff: float, *, commit: bool = True
) -> int | Refused:
    """Delete tasks in one transaction. Return how many, or the database's refusal."""
    backend = database.backend
    result: int | Refused
    with database.session() as session:
        backend.enforce_foreign_keys(session, True)
        try:
            with database.errors():
                backend.begin(session, TransactionOptions())
                result = _delete_unchanged(session, chunk, cutoff)
                backend.check_deferred(session)
                session.script("COMMIT" if commit else "ROLLBACK")
        except Refused as error:
            result = error
            # Some refusals have ended the transaction already.
            with contextlib.suppress(Refused), database.errors():
                session.script("ROLLBACK")
        backend.enforce_foreign_keys(session, False)
    return result


def _delete_unchanged(session: Session, chunk: Deletable, cutoff: float) -> int:
    # Once any of a tree is replayed or locked, the rest stays: no task loses its parent.
    wanted = {*chunk, *chunk.values()}
    unchanged = session.values(_LOCK_DELETABLE, ids=json_list(wanted), cutoff=cutoff)
    kept = {chunk.get(id_, id_) for id_ in wanted.difference(unchanged)}
    deletable = [id_ for id_, root in chunk.items() if root not in kept]
    ids = json_list(deletable)
    deleted = session.run(_DELETE, ids=ids)
    session.run(_DELETE_HISTORY, ids=ids)
    records.drop(session, deletable)
    editing.drop(session, deletable)
    logs.drop(session, deletable)
    audit.unlink(session, deletable)
    return deleted


def _delete_free_keys(database: Database) -> Iterator[int]:
    """Delete the unique keys that no task holds any more."""
    cursor = ""
    while True:
        with database.session() as session:
            page = session.rows(_KEY_PAGE, cursor=cursor)
        if free := {(key, task_id) for key, task_id, is_free in page if is_free}:
            with database.transaction() as session:
                # An open transaction may be taking a key, and adds would queue up behind our wait.
                locked = key_rows.lock_available(session, {key for key, _ in free})
                key_rows.drop(session, (r for r in locked if (r.unique_key, r.task_id) in free))
        if len(page) < _CHUNK:
            return
        cursor = page[-1][0]
        yield 0


def _oldest_unfinished(database: Database, cutoff: float) -> Generator[int, None, float]:
    """Return when the oldest unfinished task was added, or `cutoff` if that is earlier."""
    cursor = 0
    while True:
        with database.session() as session:
            page = session.rows(_AGES, cursor=cursor)
        added = [created for _, created, is_unfinished in page if is_unfinished]
        if added or len(page) < _CHUNK or all(created >= cutoff for _, created, _ in page):
            return min([cutoff, *added])
        cursor = page[-1][0]
        yield 0


def _delete_signals(database: Database, cutoff: float) -> Iterator[int]:
    """Delete the old signals, except those that an unfinished task may have yet to read."""
    with database.session() as session:
        if not signals.has_old(session, cutoff):
            return
    cutoff = yield from _oldest_unfinished(database, cutoff)
    cursor: int | None = 0
    while cursor is not None:
        cursor = database.write(partial(signals.delete_old, cutoff=cutoff, cursor=cursor))
        if cursor is not None:
            yield 0
