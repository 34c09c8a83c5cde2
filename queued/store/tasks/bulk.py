"""What `retry` and `cancel` share: finding the tasks, and changing them a few at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from sqlalchemy import ColumnElement, and_, case, exists, false, null, select, true, update

from queued.model.errors import TaskNotFound
from queued.model.execution import WAITING
from queued.model.reports import Changes
from queued.model.rules import Rules
from queued.model.selection import Selection
from queued.store.database import Database
from queued.store.expressions import in_list, json_list, sql_literal, unindexed
from queued.store.queries import search
from queued.store.session import Session
from queued.store.statements import IDS, assign
from queued.store.tables import HOLDING, NOW, UNFINISHED, flag, q, queue
from queued.store.tasks import trees
from queued.store.tasks.lifecycle import LockedTask, Transaction

# Short transactions, so that processors hardly notice a replay of a million tasks.
_CHUNK = 500

_STATES = select(*(q[name] for name in LockedTask._fields)).where(IDS).order_by(q.id)


@dataclass
class BulkResult:
    """What one transaction changed: the selected tasks and their descendants alike."""

    ids: list[int] = field(default_factory=list)
    stopping: list[int] = field(default_factory=list)
    released: set[str] = field(default_factory=set)


class DryRun(Transaction):
    """For a dry run: it reads without locks, and nothing is written through it."""

    def load(self, ids: Iterable[int]) -> list[LockedTask]:
        return [LockedTask(*row) for row in self.session.rows(_STATES, ids=json_list(ids))]


class BulkOperation(NamedTuple):
    applies_to: ColumnElement[bool]
    # Its last argument says whether to write.
    carry_out: Callable[[Transaction, Sequence[LockedTask], bool], BulkResult]


def apply(
    database: Database, rules: Rules, action: BulkOperation, selection: Selection, *, dry_run: bool
) -> Changes:
    # The tasks are chosen once: one that is added or fails again meanwhile is left alone.
    with database.session() as session:
        if selection.ids and (unknown := search.missing(session, selection.ids)):
            raise TaskNotFound(unknown[0])
        matching = select(q.id).where(action.applies_to, *search.conditions(selection))
        chosen = sorted(session.values(matching))
    conditions = search.conditions(replace(selection, ids=None))
    still_matching = select(q.id).where(IDS, unindexed(and_(action.applies_to, *conditions)))

    def change(ids: list[int], session: Session) -> BulkResult:
        kind = DryRun if dry_run else Transaction
        changes = kind(session, database.backend, rules, session.now())
        if not dry_run:
            trees.lock_trees_of(session, ids)
            database.notify(session)
        states = changes.load(ids)
        unchanged = set(session.values(still_matching, ids=json_list(ids)))
        return action.carry_out(changes, [s for s in states if s.id in unchanged], not dry_run)

    changed: set[int] = set()
    stopping: set[int] = set()
    released: set[str] = set()
    # A parent has a lower id than its children, so it goes first and takes them along.
    remaining = (task_id for task_id in chosen if task_id not in changed)
    while ids := list(islice(remaining, _CHUNK)):
        effect = (database.read if dry_run else database.write)(partial(change, ids))
        changed.update(effect.ids)
        stopping.update(effect.stopping)
        released |= effect.released
        if not dry_run:
            database.give_way()
    ids = [task_id for task_id in chosen if task_id in changed]
    return Changes(ids, len(changed) - len(ids), sorted(stopping), sorted(released))


_HOLDERS = select(q.id, q.run_category).where(in_list(q.run_category, "categories"), HOLDING)


def _cancel(changes: Transaction, selected: Sequence[LockedTask], write: bool) -> BulkResult:
    states = {s.id: s for s in (*selected, *changes.open_descendants(selected, holding=True))}
    held = {state.run_category for state in states.values() if state.holds}
    holders = changes.session.rows(_HOLDERS, categories=json_list(held))
    still_held = {category for task_id, category in holders if task_id not in states}
    if write:
        changes.cancel(list(states.values()), "cancelled on request")
    running = [state.id for state in states.values() if state.running and not state.final]
    return BulkResult(list(states), running, held - still_held)


CANCEL = BulkOperation(UNFINISHED | (q.status == sql_literal("Error")), _cancel)


_DESCENDANTS = trees.descendants(q.id, q.parent_id, q.status)
_REPLAY = (
    update(queue)
    .where(IDS)
    .values(
        status=sql_literal("Pending"),
        run_at=null(),
        finished=null(),
        due=NOW,
        deadline=case((q.deadline > NOW, q.deadline)),
        trials_before=q.number_of_trials,
        # One that only waited for its next trial has never let go of its unique_key.
        replayed=case((UNFINISHED, q.replayed), else_=true()),
        # A cleanup that is under way ends first.
        step=case((q.holder.is_not(None), q.step)),
    )
)
_child = queue.alias("child")
_HAS_FAILED_CHILD = exists().where(
    _child.c.parent_id == q.id,
    unindexed(
        (_child.c.status == sql_literal("Cancelled"))
        | ((_child.c.status == sql_literal("Error")) & _child.c.run_at.is_(None))
    ),
)
_FORGIVE = (
    update(queue)
    .where(IDS, unindexed(flag(q.child_failed) & UNFINISHED), ~_HAS_FAILED_CHILD)
    .values(child_failed=false())
)


def _replay(changes: Transaction, selected: Sequence[LockedTask], write: bool) -> BulkResult:
    session = changes.session
    executed = [state.id for state in selected if state.executed]
    family = session.rows(_DESCENDANTS, ids=json_list(executed)) if executed else []
    parent_of = {task_id: parent_id for task_id, parent_id, _ in family}
    unsuccessful = (task_id for task_id, _, status in family if status != "Complete")
    below = changes.load(_with_ancestors(unsuccessful, parent_of))
    states = {s.id: s for s in (*selected, *below) if s.final or s.status == "Error"}
    if write and states:
        session.run(_REPLAY, ids=json_list(states), now=changes.now)
        parents = {state.parent_id for state in states.values() if state.parent_id is not None}
        session.run(_FORGIVE, ids=json_list(parents))
        _resume_executed(changes, states.values(), set(parent_of.values()))
    return BulkResult(list(states), released={s.run_category for s in states.values() if s.holds})


def _with_ancestors(ids: Iterable[int], parent_of: dict[int, int]) -> set[int]:
    """A Complete task between a replayed parent and a failed descendant has to wait again."""
    found: set[int] = set()
    for task_id in ids:
        while task_id in parent_of and task_id not in found:
            found.add(task_id)
            task_id = parent_of[task_id]
    return found


def _resume_executed(changes: Transaction, states: Iterable[LockedTask], parents: set[int]) -> None:
    """Main code that has succeeded is repeated only if nothing else is left to do."""
    session = changes.session
    again, waiting = [], []
    for state in (state for state in states if state.executed):
        if state.id not in parents:
            if state.status == "Complete" or not state.has_completed:
                again.append(state.id)
        elif state.holder is None and trees.unfinished_child(session, state.id) is not None:
            waiting.append(state)
    assign(session, again, executed=False, result=None)
    assign(session, [s.id for s in waiting], status="Processing", step=WAITING, holds=False)
    changes.release(waiting)


REPLAY = BulkOperation(
    ~UNFINISHED | (q.status == sql_literal("Error")) | (q.step == sql_literal(WAITING)), _replay
)
