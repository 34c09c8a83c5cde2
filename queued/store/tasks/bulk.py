"""Retries or cancels the tasks that an operator has selected, a few hundred at a time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, and_, select

from queued.domain.execution import WAITING
from queued.domain.rules import Rules
from queued.domain.selection import Selection
from queued.errors import StillUndoing, TaskNotFound
from queued.reports.types import Changes
from queued.store.audit import Recorder
from queued.store.categories import fronts
from queued.store.database import Database
from queued.store.expressions import in_list, json_list, sql_literal, unindexed
from queued.store.queries import scanning, search
from queued.store.session import Session
from queued.store.statements import IDS, assign
from queued.store.tables import HOLDING, UNFINISHED, flag, q
from queued.store.tasks import calls, lifecycle, stuck_parents, transitions, trees
from queued.store.tasks.lifecycle import LockedTask
from queued.store.tasks.replay_scope import ReplayScope, left_behind
from queued.store.transaction import Transaction

# Transactions stay short, so that processors hardly notice a replay of a million tasks.
_CHUNK = 500

_IS_ERROR = q.status == sql_literal("Error")
_HOLDERS = select(q.id, q.run_category).where(in_list(q.run_category, "categories"), HOLDING)
_OPEN_OR_HOLDING = trees.descendants(q.id, with_undos=False).where(
    unindexed(UNFINISHED | flag(q.holds))
)


class BulkResult(NamedTuple):
    """Says what one transaction changed, of the selected tasks and their descendants alike."""

    ids: list[int]
    # Running tasks that were asked to stop, and held categories that move again.
    stopping: list[int]
    released: set[str]
    # As in `Changes`.
    repeated: Collection[int] = ()
    final_parents: Collection[int] = ()
    failed_ancestors: Collection[int] = ()
    relatives: Collection[int] = ()
    skipped: Collection[int] = ()
    replaced: Collection[int] = ()
    undoing: Collection[int] = ()
    left_behind: Collection[int] = ()


class BulkOperation(NamedTuple):
    """Describes one thing that can be done to many tasks."""

    applies_to: ColumnElement[bool]
    # Its last argument is False for a dry run, which neither locks nor writes.
    carry_out: Callable[[Transaction, Sequence[LockedTask], bool], BulkResult]


def apply(
    database: Database,
    rules: Rules,
    operation: BulkOperation,
    selection: Selection,
    *,
    dry_run: bool,
    recorder: Recorder,
    within: Session | None = None,
) -> Changes:
    """Carry out an operation on the selected tasks, and return what it changed.

    `within` is a session in the caller's transaction, which then takes all of the changes.
    """
    # The tasks are chosen once: one that is added or fails again meanwhile is left alone.
    with nullcontext(within) if within else database.session() as session:
        unknown = search.missing(session, selection.ids) if selection.ids else []
        if unknown:
            raise TaskNotFound(unknown[0])
        resolved = scanning.without_payload(session, selection, operation.applies_to)
        matching = select(q.id).where(operation.applies_to, *search.conditions(resolved))
        chosen = sorted(session.values(matching))
    conditions = search.conditions(replace(selection, ids=None, payload=None))
    still_matching = select(q.id).where(IDS, unindexed(and_(operation.applies_to, *conditions)))

    def change(ids: list[int], session: Session) -> BulkResult:
        transaction = Transaction(session, database.backend, rules, session.now())
        if not dry_run:
            trees.lock_trees_of(session, ids)
            if (within or database.is_borrowed) and database.backend.reads_snapshot(session):
                trees.lock_unfinished(session, ids)
            database.notify(session)
        tasks = lifecycle.load(transaction, ids, lock=not dry_run)
        unchanged = set(session.values(still_matching, ids=json_list(ids)))
        if selection.payload:
            chunk = Selection(ids=tuple(ids), payload=selection.payload)
            unchanged.intersection_update(scanning.matching_ids(session, chunk))
        selected = [task for task in tasks if task.id in unchanged]
        result = operation.carry_out(transaction, selected, not dry_run)
        if (affected := [*result.ids, *result.replaced]) and not dry_run:
            recorder.note(session, affected)
        return result

    totals: dict[str, set[Any]] = defaultdict(set)
    changed = totals["ids"]
    # A parent has a lower id than its children, so it goes first and takes them along.
    remaining = (task_id for task_id in chosen if task_id not in changed)
    while ids := list(islice(remaining, _CHUNK)):
        if within:
            result = change(ids, within)
        else:
            result = (database.read if dry_run else database.write)(partial(change, ids))
        for name, members in result._asdict().items():
            totals[name].update(members)
        if not dry_run and not within:
            database.yield_write_lock()
    ids = [task_id for task_id in chosen if task_id in changed]
    if selection.ids and totals["undoing"] and not changed:
        raise StillUndoing(
            f"task {min(totals['undoing'])} cannot be retried until its undo tasks have ended; "
            "`queue show` lists them, and `queue cancel` gives one up"
        )
    return Changes(
        ids,
        descendants=len(changed) - len(ids),
        stopping=sorted(totals["stopping"]),
        released=sorted(totals["released"]),
        repeated=sorted(totals["repeated"]),
        final_parents=sorted(totals["final_parents"] - changed),
        skipped=sorted(totals["skipped"]),
        replaced=sorted(totals["replaced"]),
        undoing=sorted(totals["undoing"]),
        left_behind=sorted(totals["left_behind"]),
        failed_ancestors=sorted(totals["failed_ancestors"] - changed),
        relatives=len(totals["relatives"] - totals["failed_ancestors"] - changed),
    )


def _cancel(transaction: Transaction, selected: Sequence[LockedTask], write: bool) -> BulkResult:
    """Cancel tasks, with those of their descendants that are unfinished or hold a category."""
    session = transaction.session
    parents = [task.id for task in selected if task.may_have_children]
    below = session.values(_OPEN_OR_HOLDING, ids=json_list(parents)) if parents else []
    tasks = {task.id: task for task in (*selected, *lifecycle.load(transaction, below, lock=write))}
    held = {task.run_category for task in tasks.values() if task.holds}
    holders = session.rows(_HOLDERS, categories=json_list(held))
    still_held = {category for task_id, category in holders if task_id not in tasks}
    failing = _ancestors_that_fail(transaction, tasks)
    relatives = trees.open_descendants(session, failing) if failing else []
    if write:
        lifecycle.cancel(transaction, list(tasks.values()), "cancelled on request")
    running = [task.id for task in tasks.values() if task.running and not task.final]
    return BulkResult(
        list(tasks), running, held - still_held, failed_ancestors=failing, relatives=relatives
    )


def _ancestors_that_fail(transaction: Transaction, cancelled: dict[int, LockedTask]) -> set[int]:
    """Return the ancestors that `break_on_child_fail` will fail when these tasks end."""
    found: set[int] = set()
    ending = [task for task in cancelled.values() if not task.final]
    while (
        ids := {t.parent_id for t in ending if t.parent_id and not t.role}
        - cancelled.keys()
        - found
    ):
        parents = lifecycle.load(transaction, ids, lock=False)
        ending = [t for t in parents if t.break_on_child_fail and not t.final and t.holder is None]
        found.update(task.id for task in ending)
    return found


def _replay(
    transaction: Transaction,
    selected: Sequence[LockedTask],
    write: bool,
    *,
    from_start: bool,
    repeat_complete: bool,
) -> BulkResult:
    """Give tasks a fresh set of trials, with those of their descendants that did not succeed."""
    session = transaction.session
    scope = ReplayScope(session, selected)
    undoing = scope.undoing.intersection(task.id for task in selected)
    passed = left_behind(transaction, selected) - undoing
    selected = [task for task in selected if task.id not in undoing and task.id not in passed]
    complete = {task.id for task in selected if task.status == "Complete"}
    skipped = set() if repeat_complete else complete - scope.parents
    replaced = [task for task in selected if task.is_replaced and task.id not in skipped]
    if write:
        lifecycle.cancel_replaced(transaction, replaced)
    selected = [task for task in selected if task.id not in skipped and not task.is_replaced]
    # What a workflow has called is of no use to it once its records are gone.
    going_on = [t.id for t in selected if t.executed or not from_start]
    below = lifecycle.load(transaction, scope.below(going_on), lock=write)
    tasks = {t.id: t for t in (*selected, *below) if t.final or t.status == "Error"}
    parents = {task.parent_id for task in tasks.values() if task.parent_id is not None}
    above = lifecycle.load(transaction, parents - tasks.keys(), lock=False) if parents else []
    stuck = [
        task.id
        for task in selected
        if task.id not in tasks
        and task.id not in parents
        and trees.unfinished_child(session, task.id) is None
    ]
    if write and tasks:
        _keep_ahead_of_retries(transaction, tasks.values())
        transitions.replay(transaction, tasks)
        afresh = [task.id for task in tasks.values() if from_start or task.status == "Complete"]
        calls.forget(session, afresh)
        if undone := scope.undone.intersection(tasks):
            calls.forget(session, undone, all_children=True)
            assign(session, undone, executed=False, result=None)
        flagged = {task.id for task in (*tasks.values(), *above) if task.child_failed}
        if flagged:
            trees.correct_child_failed(session, flagged)
        others = (task for task in tasks.values() if task.id not in undone)
        _resume_executed(transaction, others, scope.parents)
    if write:
        for task_id in stuck:
            stuck_parents.move_on(transaction, task_id)
    return BulkResult(
        [*tasks, *stuck],
        [],
        {task.run_category for task in tasks.values() if task.holds},
        repeated=complete - skipped,
        skipped=skipped,
        replaced=[task.id for task in replaced],
        undoing=undoing,
        left_behind=passed,
        final_parents=[task.id for task in above if task.final],
    )


def _keep_ahead_of_retries(transaction: Transaction, tasks: Collection[LockedTask]) -> None:
    """Let replayed tasks hold their category too, if it waits for the retry of a later task.

    Holders run in their order, so an old change cannot land on top of the newer one.
    """
    rules = transaction.rules
    waiting = {task.run_category for task in tasks if rules.on_error(task.run_category) == "wait"}
    holders = fronts.holders_of(transaction.session, rules, waiting)
    first = {name: holder.row.id for name, holder in holders.items()}
    if earlier := [task.id for task in tasks if task.id < first.get(task.run_category, 0)]:
        assign(transaction.session, earlier, holds=True)


def _resume_executed(
    transaction: Transaction, tasks: Iterable[LockedTask], parents: set[int]
) -> None:
    """Decide where replayed tasks go on whose main code has succeeded.

    That code is repeated only if there are neither children to wait for nor a hook to run.
    """
    session = transaction.session
    again, waiting = [], []
    for task in (task for task in tasks if task.executed):
        if task.id not in parents:
            if task.status == "Complete" or not task.has_completed:
                again.append(task.id)
        elif task.holder is None and trees.unfinished_child(session, task.id) is not None:
            waiting.append(task)
    assign(session, again, executed=False, result=None, typed_result=None)
    transitions.wait_for_children(transaction, [task.id for task in waiting])
    lifecycle.unblock_categories(transaction, waiting)


def replay(*, from_start: bool, repeat_complete: bool) -> BulkOperation:
    """Describe a retry. Unless `repeat_complete`, it skips Complete tasks without children."""
    applies_to = ~UNFINISHED | _IS_ERROR | (q.step == sql_literal(WAITING))
    carry_out = partial(_replay, from_start=from_start, repeat_complete=repeat_complete)
    return BulkOperation(applies_to, carry_out)


CANCEL = BulkOperation(UNFINISHED | _IS_ERROR, _cancel)
