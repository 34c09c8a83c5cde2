"""Reads one task with its history and a part of its tree, for `queue show`."""

from collections import deque

from sqlalchemy import Integer, bindparam, select

from queued.domain.rules import Rules
from queued.domain.task import TaskRecord
from queued.formatting import replace_invalid
from queued.reports.types import MOST_BLOCKED, Progress, TaskDetails, TreeNode
from queued.store import audit
from queued.store.expressions import unindexed
from queued.store.queries import search, timeline, wait_reason
from queued.store.session import Row, Session
from queued.store.tables import HOLDING, READY, flag, imports, q
from queued.store.tasks import editing, logs, trees

_CHILDREN_SHOWN = 20
_NODES_SHOWN = 200
_LINES_SHOWN = 100
_ENTRIES_SHOWN = 50

_TASK = bindparam("task", type_=q.id.type)
_NODE = select(q.id, q.model, q.status, q.run_category, q.progress_done, q.progress_total)
_ONE = _NODE.where(q.id == _TASK)
_CHILDREN = (
    # A range rather than `=`, or the planner may walk the primary key for that order.
    _NODE.where(q.parent_id.between(_TASK, _TASK), unindexed(q.status == bindparam("status")))
    .order_by(q.parent_id, q.id)
    .limit(bindparam("count", type_=Integer))
)
_FLAGS = select(
    unindexed(flag(q.stopping) & q.holder.is_not(None)), unindexed(HOLDING), q.run_alone
).where(q.id == _TASK)
_ORIGIN = select(imports.c.source, imports.c.old_id).where(imports.c.task_id == _TASK)
_OTHERS = select(q.id).where(q.run_category == bindparam("category"), unindexed(q.id != _TASK))
_BEHIND = [_OTHERS.where(each).limit(MOST_BLOCKED) for each in (READY, flag(q.parked))]
# Of many children, those that an operator came to see.
_BY_INTEREST = ("Error", "Processing", "Pending", "Cancelled", "Complete")


def details(session: Session, rules: Rules, task_id: int) -> TaskDetails | None:
    task = search.task(session, task_id)
    row = session.row(_ONE, task=task_id)
    if task is None or row is None:
        return None
    tree = _tree(session, row)
    is_stopping, holds, run_alone = session.row(_FLAGS, task=task_id) or (False, False, False)
    is_shared = rules.policy_in(task.model, task.run_category).shared
    origin = session.row(_ORIGIN, task=task_id)
    return TaskDetails(
        task=task,
        history=search.history(session, task_id),
        progress=tree.progress,
        waiting_for=wait_reason.waiting_for(session, rules, task_id),
        ancestors=list(trees.lineage(session, task.parent_id)),
        tree=tree,
        shared=is_shared and not run_alone,
        crashed_while_shared=is_shared and bool(run_alone),
        checkpoints=timeline.read(session, task_id),
        old_payloads=editing.old_payloads(session, task_id),
        stopping=bool(is_stopping) and not task.final,
        blocks=_blocked_by(session, rules, task) if holds else None,
        log=logs.last_lines(session, task_id, _LINES_SHOWN),
        audit=audit.of_tasks(session, [task_id], _ENTRIES_SHOWN)[::-1],
        on_error=rules.on_error(replace_invalid(task.run_category)),
        imported_from=origin[0] if origin else None,
        old_id=origin[1] if origin else None,
    )


def _blocked_by(session: Session, rules: Rules, task: TaskRecord) -> int | None:
    """Count the tasks that are due behind one that is marked as holding its category."""
    name = replace_invalid(task.run_category)
    run_at = task.run_at.timestamp() if task.run_at else None
    if not rules.is_blocked_by(name, task.status, run_at):
        return None
    found = sum(len(session.values(each, category=name, task=task.id)) for each in _BEHIND)
    return min(found, MOST_BLOCKED)


def _tree(session: Session, row: Row) -> TreeNode:
    """Read the tree below a task, breadth first, until there is no room to show more."""
    top = _node(session, row)
    unvisited = deque([top])
    room = _NODES_SHOWN
    while unvisited and room:
        parent = unvisited.popleft()
        rows: list[Row] = []
        for status in _BY_INTEREST:
            count = min(parent.child_counts[status], min(room, _CHILDREN_SHOWN) - len(rows))
            if count:
                rows += session.rows(_CHILDREN, task=parent.id, status=status, count=count)
        parent.children.extend(_node(session, child) for child in sorted(rows))
        unvisited.extend(parent.children)
        room -= len(rows)
    return top


def _node(session: Session, row: Row) -> TreeNode:
    task_id, model, status, category, done, total = row
    progress = None if done is None else Progress(done, total)
    counts = trees.child_counts(session, task_id)
    return TreeNode(task_id, model, status, category, progress, counts, [])
