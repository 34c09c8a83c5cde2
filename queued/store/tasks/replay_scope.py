"""Works out which tasks of a tree a retry runs again, and which it must leave to their workflow."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from queued.domain.checkpoints import CALL, FORMER, UNDO
from queued.domain.task import is_final
from queued.store.expressions import json_list
from queued.store.session import Session, as_named
from queued.store.tables import q
from queued.store.tasks import calls, lifecycle, trees, undos
from queued.store.tasks.lifecycle import LockedTask
from queued.store.transaction import Transaction


class _Member(NamedTuple):
    """Describes a descendant of a task that is retried."""

    id: int
    parent_id: int
    status: str
    run_at: float | None
    replayed: bool
    finished: float | None
    role: str | None
    is_workflow: bool | None


_DESCENDANTS = trees.descendants(*(q[name] for name in _Member._fields))


class ReplayScope:
    """Reads the trees below the tasks that were selected for a retry."""

    def __init__(self, session: Session, selected: Sequence[LockedTask]) -> None:
        parents = [task.id for task in selected if task.may_have_children]
        rows = session.rows(_DESCENDANTS, ids=json_list(parents)) if parents else []
        family = as_named(_Member, rows)
        self._parent_of = {each.id: each.parent_id for each in family}
        self._children: dict[int, list[_Member]] = defaultdict(list)
        for member in family:
            self._children[member.parent_id].append(member)
        workflows = {task.id for task in selected if task.is_workflow}
        workflows |= {member.id for member in family if member.is_workflow}
        self._open_calls = _OpenCalls(session, workflows)
        # These have run undos, so they start from the top, without their children.
        self.undone = undos.undone(session, workflows)
        # These have children from `add_child`.
        self.parents = {each.parent_id for each in family if not each.role} - self.undone
        # These have an undo that is unfinished, or a descendant has.
        running = (each for each in family if each.role == UNDO and not is_final(*each[2:4]))
        self.undoing = self._with_ancestors(
            [*undos.due(session, workflows), *(each.parent_id for each in running)]
        )

    def below(self, tasks: Collection[int]) -> set[int]:
        """Return the descendants to run again with these tasks, and the tasks in between."""
        family = list(self._reached_from(tasks))
        ended = {each.id: each.finished for each in family if each.finished is not None}
        failed = [each.id for each in family if each.status != "Complete"]
        # A parent that ended before its child's retry did has not seen that child's result.
        outdated = [
            each.parent_id
            for each in family
            if each.replayed and each.finished and each.finished > ended.get(each.parent_id, inf)
        ]
        return self._with_ancestors([*failed, *outdated]) & {each.id for each in family}

    def _reached_from(self, tasks: Collection[int]) -> Iterator[_Member]:
        unvisited, seen = list(tasks), set(tasks)
        while unvisited:
            parent_id = unvisited.pop()
            for child in self._children[parent_id] if parent_id not in self.undone else ():
                is_awaited = child.role == CALL and self._open_calls.include(parent_id, child.id)
                if child.role is None or (is_awaited and child.status != "Complete"):
                    yield child
                    unvisited += {child.id} - seen
                    seen.add(child.id)

    def _with_ancestors(self, ids: Iterable[int]) -> set[int]:
        found: set[int] = set()
        for task_id in ids:
            while task_id and task_id not in found:
                found.add(task_id)
                task_id = self._parent_of.get(task_id, 0)
        return found


def left_behind(transaction: Transaction, selected: Sequence[LockedTask]) -> set[int]:
    """Return the final tasks whose workflow has acted on their outcome, and may run again.

    Another outcome would send that run down another path.
    """
    session = transaction.session
    called = [task for task in selected if task.role == CALL and task.final]
    ids = {task.parent_id for task in called if task.parent_id}
    parents = lifecycle.load(transaction, ids, lock=False) if ids else []
    may_run = {parent.id for parent in parents if parent.status != "Complete"}
    open_calls = _OpenCalls(session, may_run - undos.undone(session, may_run))
    return {task.id for task in selected if task.role == FORMER and task.final} | {
        task.id
        for task in called
        if task.parent_id in may_run and not open_calls.include(task.parent_id or 0, task.id)
    }


class _OpenCalls:
    """Knows the calls from which some workflows have not gone on."""

    def __init__(self, session: Session, ids: Collection[int]) -> None:
        self._spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for task_id, _, first, last in calls.open_calls(session, ids):
            self._spans[task_id].append((first, last))

    def include(self, parent_id: int, child_id: int) -> bool:
        return any(first <= child_id <= last for first, last in self._spans[parent_id])
