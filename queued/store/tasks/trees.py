"""Reads and locks trees of tasks."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Select, bindparam, func, select

from queued.domain.checkpoints import UNDO
from queued.domain.new_task import NewTask
from queued.domain.task import Status
from queued.domain.trace_headers import TraceHeaders, stored_headers
from queued.errors import InvalidInput, SerializationFailure
from queued.payloads.values import VERBATIM, dump_object, load_object
from queued.store.expressions import equals_in_order, in_list, json_list, sql_literal, unindexed
from queued.store.session import Session, as_named
from queued.store.statements import IDS, assign
from queued.store.tables import UNFINISHED, q, queue


class Parent(NamedTuple):
    """Holds the columns that a child takes from its parent."""

    id: int
    run_category: str
    priority: int
    root_id: int | None
    place: int | None
    depth: int


_LAST_ID = 2**63 - 1
_TASK = bindparam("task", type_=BigInteger)
# With `=`, PostgreSQL may walk the primary key to get children in order of id.
_IS_CHILD = equals_in_order(q.parent_id, _TASK).as_comparison(1, 2)

# FOR NO KEY UPDATE, in id order.
_LOCK = select(q.id).where(IDS).order_by(q.id).with_for_update(key_share=True)
_PROGRESS = select(q.id, q.executed, q.step, q.finished).where(IDS).order_by(q.id)
_LOCK_PROGRESS = _PROGRESS.with_for_update(key_share=True)
_ROOTS = select(func.coalesce(q.root_id, q.id)).where(IDS)
# From the last child back: they finish from the front, where dead index entries pile up.
_OPEN_CHILD = (
    select(q.id).where(_IS_CHILD, UNFINISHED).order_by(q.parent_id.desc(), q.id.desc()).limit(1)
)
_OPEN_CHILD_BETWEEN = _OPEN_CHILD.where(q.id >= bindparam("first"), q.id <= bindparam("last"))
_OTHER_OPEN_CHILD = _OPEN_CHILD.where(q.id != bindparam("child", type_=BigInteger))
_child = queue.alias("child")
# A column for any query of tasks: one of the task's children, or NULL.
FIRST_CHILD = (
    select(_child.c.id)
    .where(equals_in_order(_child.c.parent_id, q.id).as_comparison(1, 2))
    .order_by(_child.c.parent_id)
    .limit(1)
    .scalar_subquery()
)
_FAILED_CHILD = (
    select(_child.c.id)
    .where(
        equals_in_order(_child.c.parent_id, q.id).as_comparison(1, 2),
        unindexed(
            (_child.c.status == sql_literal("Cancelled"))
            | ((_child.c.status == sql_literal("Error")) & _child.c.run_at.is_(None))
        ),
        unindexed(_child.c.role.is_(None)),
    )
    .order_by(_child.c.parent_id, _child.c.id)
    .limit(1)
    .scalar_subquery()
)
_FAILED_CHILDREN = select(q.id, q.child_failed, _FAILED_CHILD).where(IDS)
# A child from `add_child`. Those of calls and undos belong to their records.
IS_ADDED = unindexed(q.role.is_(None))
_ADDED_CHILD = select(q.id).where(_IS_CHILD, IS_ADDED).limit(1)
_CHILD_COUNTS = select(q.status, func.count()).where(q.parent_id == _TASK).group_by(q.status)
_ADDED_CHILD_COUNTS = _CHILD_COUNTS.where(IS_ADDED)
_PARENTS = select(*(q[name] for name in Parent._fields)).where(IDS)
_PARENT_IDS = select(q.parent_id).where(IDS)
_PARENT = select(q.parent_id, q.meta_data).where(q.id == _TASK)


def descendants(*columns: Any, child: Any = True, with_undos: bool = True) -> Select[Any]:
    """Select from the descendants of the parameter `ids`, through children that meet `child`."""
    first = select(q.id).where(in_list(q.parent_id, "ids"), child)
    if not with_undos:
        first = first.where(~unindexed(q.role == sql_literal(UNDO)))
    found = first.cte("found", recursive=True)
    more = select(_child.c.id).join(found, _child.c.parent_id == found.c.id)
    if not with_undos:
        more = more.where(~unindexed(_child.c.role == sql_literal(UNDO)))
    # UNION rather than UNION ALL: a loop of parents, made by hand, must not hang us.
    found = found.union(more)
    return select(*columns).select_from(found).join(queue, q.id == found.c.id)


_NOT_PASSED = ~unindexed(in_list(q.id, "passing"))
_OPEN_DESCENDANTS = {
    each: descendants(q.id, child=_NOT_PASSED, with_undos=each).where(unindexed(UNFINISHED))
    for each in (False, True)
}


def open_descendants(
    session: Session, ids: Iterable[int], passing: Iterable[int] = (), *, with_undos: bool = False
) -> list[int]:
    """List the unfinished descendants of tasks, but not those under the children in `passing`.

    Undo tasks and their own descendants are left out by default, since no cancel reaches them.
    """
    query = _OPEN_DESCENDANTS[with_undos]
    return session.values(query, ids=json_list(ids), passing=json_list(passing))


def with_ancestors(session: Session, ids: Iterable[int]) -> set[int]:
    found: set[int] = set()
    level = set(ids)
    while level:
        found |= level
        level = set(filter(None, session.values(_PARENT_IDS, ids=json_list(level)))) - found
    return found


def parents(session: Session, ids: Iterable[int]) -> dict[int, Parent]:
    """Read the tasks that are about to get children."""
    return {each.id: each for each in as_named(Parent, session.rows(_PARENTS, ids=json_list(ids)))}


def child_of(parent: Parent, given: NewTask) -> NewTask:
    """Return a new task with the columns that make it a child."""
    child = {"run_category": parent.run_category, "priority": parent.priority, **given}
    child["parent_id"] = parent.id
    child["root_id"] = parent.root_id or parent.id
    child["depth"] = parent.depth + 1
    if child["run_category"] == parent.run_category:
        child["place"] = parent.place or parent.id
    return child


def children_after(*columns: Any) -> Select[Any]:
    """Select from the children of the parameter `task` whose id is above `after`, in order."""
    return select(*columns).where(_IS_CHILD, q.id > bindparam("after")).order_by(q.parent_id, q.id)


def lock_roots(session: Session, root_ids: Iterable[int]) -> None:
    """Lock the roots of trees that are about to change.

    Every writer does so first. Otherwise two last children could finish together, neither would see
    the other's end, and their parent would wait for ever.
    """
    if session.backend.capabilities.row_locks and (ids := set(root_ids)):
        session.post(_LOCK, ids=json_list(ids))


def lock_trees_of(session: Session, ids: Iterable[int]) -> None:
    """Lock the roots of the trees that these tasks are in."""
    if session.backend.capabilities.row_locks:
        lock_roots(session, session.values(_ROOTS, ids=json_list(ids)))


def lock_unfinished(session: Session, ids: Iterable[int]) -> None:
    """Lock every unfinished task in the trees of these tasks.

    In a transaction that reads from a snapshot, this fails if any of them has changed since.
    Locking the roots is not enough there, since it would not see a sibling's end.
    """
    roots = session.values(_ROOTS, ids=json_list(ids))
    wanted = json_list({*roots, *open_descendants(session, set(roots), with_undos=True)})
    seen = session.rows(_PROGRESS, ids=wanted)
    # Some databases fail here by themselves. Others return the latest version of what they lock.
    if session.rows(_LOCK_PROGRESS, ids=wanted) != seen:
        raise SerializationFailure(
            "a task or its tree has changed since this transaction began; roll back, and try again"
        )


def ancestors_ended_by(session: Session, task_id: int) -> list[int]:
    """List the ancestors that wait for nothing but this task, from its parent up."""
    found = []
    for parent_id in reversed(list(lineage(session, task_id))[:-1]):
        if session.value(_OTHER_OPEN_CHILD, task=parent_id, child=task_id) is not None:
            break
        found.append(parent_id)
        task_id = parent_id
    return found


def unfinished_child(
    session: Session, task_id: int, first: int = 0, last: int = _LAST_ID
) -> int | None:
    """Return the last unfinished child among those in a range of ids."""
    child: int | None = session.value(_OPEN_CHILD_BETWEEN, task=task_id, first=first, last=last)
    return child


def failed_child(session: Session, task_id: int) -> int | None:
    """Return the first child from `add_child` that is Cancelled or a final Error."""
    rows = session.rows(_FAILED_CHILDREN, ids=json_list([task_id]))
    return next((child for _, _, child in rows), None)


def correct_child_failed(session: Session, ids: Iterable[int]) -> None:
    """Make `child_failed` of these tasks agree with their children as they are."""
    rows = session.rows(_FAILED_CHILDREN, ids=json_list(ids))
    for stored in False, True:
        wrong = [task for task, flag, child in rows if bool(flag) == stored == (child is None)]
        if wrong:
            assign(session, wrong, child_failed=not stored)


def has_children(session: Session, task_id: int) -> bool:
    """Tell whether a task has a child from `add_child`."""
    return session.value(_ADDED_CHILD, task=task_id) is not None


def child_counts(session: Session, task_id: int, *, only_added: bool = False) -> dict[str, int]:
    query = _ADDED_CHILD_COUNTS if only_added else _CHILD_COUNTS
    counts = dict.fromkeys(Status, 0) | dict(session.rows(query, task=task_id))
    return {str(status): count for status, count in counts.items()}


def lineage(session: Session, task_id: int | None) -> dict[int, str | None]:
    """Return the meta_data of a task and of its ancestors, by id, from the root down."""
    found: dict[int, str | None] = {}
    while task_id is not None and task_id not in found:
        parent_id, found[task_id] = session.row(_PARENT, task=task_id) or (None, None)
        task_id = parent_id
    return dict(reversed(found.items()))


def merged_meta_data(session: Session, task_id: int) -> str | None:
    """Return the meta_data that a task's service sees, without what is invalid or does not fit."""
    merged = None
    for text in reversed(lineage(session, task_id).values()):
        with suppress(InvalidInput):
            if inherited := load_object(text, "meta_data", VERBATIM):
                nearer = load_object(merged, "meta_data", VERBATIM)
                merged = dump_object(inherited | nearer, "meta_data")
    return merged


def trace_headers(session: Session, task_id: int) -> TraceHeaders:
    """Return a task's trace context, or its nearest ancestor's. A deleted task has none."""
    return stored_headers(lineage(session, task_id).values())
