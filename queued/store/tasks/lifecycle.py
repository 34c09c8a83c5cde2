"""Decides which status a task gets next, and stores all that follows for its tree and category.

Each function returns the changes that it made. Callers lock the trees first: see
`trees.lock_roots`. The statements that write a status are in `transitions`.
"""

import random
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import select, true, update

from queued.domain import execution
from queued.domain.batch import StatusChange
from queued.domain.checkpoints import CALL, SIGNAL, SUSPENDING
from queued.domain.execution import (
    CHILDREN_HOOK,
    CLEANUP,
    RETURNED,
    RUN,
    WAITING,
    Effects,
    Outcome,
    OutcomeKind,
    Policy,
)
from queued.domain.retry import RetryDecision, decide_retry
from queued.domain.task import is_final
from queued.domain.waiting import CLOSED_LIMIT
from queued.store import outbox
from queued.store.categories import blocks
from queued.store.expressions import json_list
from queued.store.statements import IDS, assign
from queued.store.tables import flag, q, queue
from queued.store.tasks import adding, announcing, calls, history, transitions, trees, undos, waking
from queued.store.tasks.history import Error, error_of
from queued.store.transaction import Transaction

StatusChanges = list[StatusChange]


class LockedTask(NamedTuple):
    """Holds the columns that a task's next status depends on, read under a row lock."""

    id: int
    model: str
    run_category: str
    status: str
    step: str | None
    run_at: float | None
    number_of_trials: int
    trials_before: int | None
    max_executions: int | None
    priority: int
    parent_id: int | None
    root_id: int | None
    place: int | None
    depth: int
    executed: bool
    has_completed: bool
    cleanup_starts: int | None
    child_failed: bool
    break_on_child_fail: bool
    holds: bool
    parked: bool
    holder: int | None
    claim: int | None
    stopping: bool
    replaced_by: int | None
    error_type: str | None
    wait_reason: str | None
    role: str | None
    is_workflow: bool | None

    @property
    def final(self) -> bool:
        return is_final(self.status, self.run_at)

    @property
    def is_replaced(self) -> bool:
        """Tell whether a debounced task has taken its key over before its main code succeeded."""
        return self.replaced_by is not None and not self.executed

    @property
    def may_have_children(self) -> bool:
        return bool(self.executed or self.is_workflow)

    @property
    def running(self) -> bool:
        """Tell whether a trial or the children hook is under way. A cleanup does not count."""
        return self.holder is not None and self.step != CLEANUP


class Ending(NamedTuple):
    """Pairs a task with the outcome of its open start."""

    task: LockedTask
    outcome: Outcome
    # Whether that start was a trial.
    counted: bool = True


_READ = select(*(q[name] for name in LockedTask._fields)).where(IDS).order_by(q.id)
_LOCK = _READ.with_for_update(key_share=True)
_SET_CHILD_FAILED = update(queue).where(IDS, ~flag(q.child_failed)).values(child_failed=true())


def load(transaction: Transaction, ids: Iterable[int], *, lock: bool = True) -> list[LockedTask]:
    """Read tasks in order of id. Only a dry run does without the locks."""
    rows = transaction.session.rows(_LOCK if lock else _READ, ids=json_list(ids))
    return [LockedTask(*row) for row in rows]


def policy_of(transaction: Transaction, task: LockedTask) -> Policy:
    """Return the policy of the task's service, with the task's own `max_executions`, if any."""
    rules = transaction.rules
    policy = rules.policy_in(task.model, task.run_category)
    if task.max_executions is None:
        return policy
    return policy._replace(max_executions=task.max_executions)


def end_starts(transaction: Transaction, endings: Iterable[Ending]) -> StatusChanges:
    """Store the outcomes of open starts. Only trees need a read in between."""
    settled = [each._replace(outcome=_settled(transaction, each)) for each in endings]
    failed = (e for e in settled if e.outcome.kind not in (RETURNED, *execution.POSTPONING))
    history.add(
        transaction, [(e.task.id, e.task.number_of_trials, error_of(e.outcome)) for e in failed]
    )
    if unshared := [task.id for task, outcome, _ in settled if outcome.ends_sharing]:
        assign(transaction.session, unshared, run_alone=True)
    changes: StatusChanges = []
    postponed: list[tuple[Ending, RetryDecision]] = []
    ended: dict[str, list[Ending]] = defaultdict(list)
    for ending in settled:
        task, outcome, _ = ending
        if task.step == CLEANUP:
            changes.append(_end_cleanup(transaction, task, outcome))
        elif outcome.kind == RETURNED:
            changes += _succeed(transaction, task, outcome)
        elif is_final(*(decision := _decide(transaction, task, outcome))):
            ended[decision.status].append(ending)
        elif task.is_replaced and outcome.kind != OutcomeKind.SUSPENDED:
            ended["Cancelled"].append(Ending(task, _replacement_of(task, outcome.duration)))
        else:
            postponed.append((ending, decision))
    changes += _postpone(transaction, postponed)
    # These come last, so that a failure that cancels its relatives finds them no longer running.
    for status, group in ended.items():
        changes += _finalize_each(transaction, group, status)
    return changes


def finalize(
    transaction: Transaction,
    tasks: Sequence[LockedTask],
    status: str,
    outcome: Outcome,
    swept: Collection[int] = (),
) -> StatusChanges:
    """Give tasks a final status, and pass that on to their descendants and parents.

    The descendants of the tasks in `swept` have been cancelled already.
    """
    endings = [Ending(task, outcome) for task in tasks]
    return _finalize_each(transaction, endings, status, swept) if tasks else []


def _finalize_each(
    transaction: Transaction, endings: Sequence[Ending], status: str, swept: Collection[int] = ()
) -> StatusChanges:
    tasks = [each.task for each in endings]
    alike: dict[Error, list[int]] = defaultdict(list)
    for task, outcome, _ in endings:
        alike[error_of(outcome)].append(task.id)
    for error, ids in alike.items():
        transitions.finalize(transaction, ids, status, *error)
    changes = [_change(task, status, outcome) for task, outcome, _ in endings]
    announcing.announce(transaction, changes)
    if status == "Error":
        # What follows from a failed call or undo is up to its workflow.
        holding = {t.id for t in tasks if not t.role and _holds(transaction, t, status, None)}
        if holding:
            assign(transaction.session, holding, holds=True)
        unblock_categories(transaction, (t for t in tasks if t.parked or t.id not in holding))
        announcing.add_failure_tasks(transaction, changes)
    else:
        unblock_categories(transaction, tasks)
    failed = status != "Complete"
    if failed:
        changes += _cancel_descendants(transaction, tasks, swept)
        undos.add_next(transaction, [task.id for task in tasks if task.is_workflow])
    walked = {task.id for task in tasks if task.may_have_children}
    # Only a child from `add_child` can fail its parent.
    for are_added in True, False:
        children = (task for task in tasks if (task.role is None) == are_added)
        by_parent = {task.parent_id: task.id for task in children if task.parent_id is not None}
        changes += update_parents(transaction, by_parent, failed=failed and are_added, swept=walked)
    return changes


def cancel(
    transaction: Transaction, tasks: Sequence[LockedTask], why: str, swept: Collection[int] = ()
) -> StatusChanges:
    """Cancel tasks that are unfinished or in Error. Those that are running are asked to stop."""
    outcome = execution.cancelled(why)
    running = [task.id for task in tasks if task.running and not task.final]
    failed = [task for task in tasks if task.final and task.status == "Error"]
    waiting = [task for task in tasks if not task.final and not task.running]
    changes: StatusChanges = []
    if running:
        assign(transaction.session, running, stopping=True)
    if failed:
        transitions.cancel_failed(transaction, [task.id for task in failed])
        changes = announcing.announce(
            transaction, [_change(task, "Cancelled", outcome) for task in failed]
        )
        unblock_categories(transaction, failed)
    return changes + finalize(transaction, waiting, "Cancelled", outcome, swept)


def cancel_replaced(transaction: Transaction, tasks: Iterable[LockedTask]) -> StatusChanges:
    """Cancel tasks that are not running, in place of their next start."""
    changes: StatusChanges = []
    for task in tasks:
        changes += cancel(transaction, [task], _replacement_of(task).error or "")
    return changes


def update_parents(
    transaction: Transaction,
    child_by_parent: Mapping[int, int],
    *,
    failed: bool,
    swept: Container[int] = (),
) -> StatusChanges:
    """Fail or resume the parents of children that have just become final.

    The descendants of the children in `swept` have been cancelled already.
    """
    if not child_by_parent:
        return []
    if failed:
        transaction.session.run(_SET_CHILD_FAILED, ids=json_list(child_by_parent))
    changes: StatusChanges = []
    parents = load(transaction, child_by_parent)
    suspended = (each for each in parents if each.wait_reason in SUSPENDING)
    calls.wake_callers(transaction, [each.id for each in suspended if each.is_workflow])
    undos.add_next_above(transaction, (each.id for each in parents if each.final))
    # Deepest first, so that a parent fails for its own child before an ancestor cancels it.
    for parent in sorted(parents, key=lambda parent: -parent.depth):
        if changes and not parent.final:
            # What happened to an earlier parent may have ended this one.
            (parent,) = load(transaction, [parent.id])
        if parent.final or parent.holder is not None:
            continue
        if failed and parent.break_on_child_fail:
            child = child_by_parent[parent.id]
            outcome = execution.child_failed(child)
            changes += finalize(
                transaction, [parent], "Error", outcome, [child] if child in swept else []
            )
        elif parent.step == WAITING:
            changes += _resume_parent(transaction, parent)
    return changes


def fail_for_child(transaction: Transaction, parent: LockedTask) -> StatusChanges:
    """Fail a parent that is about to move on, if it breaks on a child that has not succeeded.

    It has failed for that child before, and SQL has replayed it without the child.
    """
    if not (parent.break_on_child_fail and parent.child_failed):
        return []
    child = trees.failed_child(transaction.session, parent.id)
    if child is None:
        return []
    return finalize(transaction, [parent], "Error", execution.child_failed(child))


def unblock_categories(transaction: Transaction, tasks: Iterable[LockedTask]) -> None:
    """Bring back the parked tasks of the categories that these tasks may have blocked."""
    blocks.unpark(transaction.session, {t.run_category for t in tasks if t.holds or t.parked})


def _succeed(transaction: Transaction, task: LockedTask, outcome: Outcome) -> StatusChanges:
    session = transaction.session
    children, messages, _ = outcome.effects or Effects([], [])
    # Children that the hook itself adds are waited for, but the hook does not run again.
    hook_follows = task.step is None and policy_of(transaction, task).has_completed
    result = _result_columns(task, outcome)
    outbox.add(session, messages)
    if not children and not hook_follows:
        assign(session, [task.id], executed=True, **result)
        return finalize(transaction, [task], "Complete", outcome)
    parent = trees.Parent._make(getattr(task, name) for name in trees.Parent._fields)
    adding.add_all(session, (trees.child_of(parent, child) for child in children))
    assign(session, [task.id], executed=True, has_completed=hook_follows, **result)
    if children:
        transitions.wait_for_children(transaction, [task.id])
    else:
        transitions.queue_hook(transaction, [task.id])
    unblock_categories(transaction, [task])
    changes = announcing.announce(transaction, [_change(task, "Processing", outcome)])
    if task.stopping:
        # The success stands, so that a retry does not repeat it. What was to follow is cancelled.
        cancelled = execution.cancelled()
        changes += finalize(transaction, load(transaction, [task.id]), "Cancelled", cancelled)
    return changes


def _result_columns(task: LockedTask, success: Outcome) -> dict[str, str | None]:
    """Return the columns that store a step's result, or say why that could not be stored."""
    if task.step == CHILDREN_HOOK and success.result is None and success.error_type is None:
        return {}  # The result of `run` stands.
    typed = success.effects.typed_result if success.effects else None
    is_or_was_lost = execution.UNSTORABLE_RESULT in (success.error_type, task.error_type)
    result = {"result": success.result, "typed_result": typed}
    return {**result, **(error_of(success)._asdict() if is_or_was_lost else {})}


def _resume_parent(transaction: Transaction, parent: LockedTask) -> StatusChanges:
    """Move a waiting parent on to its hook, or to Complete, if its last child is final."""
    if trees.unfinished_child(transaction.session, parent.id) is not None:
        return []
    if parent.child_failed:
        # SQL may have replayed or deleted the child that failed.
        trees.correct_child_failed(transaction.session, [parent.id])
        if changes := fail_for_child(transaction, parent):
            return changes
    failing = transaction.fallback.failing_parent
    if failing and failing[0] == parent.id:
        return finalize(transaction, [parent], "Error", failing[1])
    if parent.has_completed:
        transitions.queue_hook(transaction, [parent.id])
        return []
    return finalize(transaction, [parent], "Complete", Outcome(OutcomeKind.RETURNED))


def _decide(transaction: Transaction, task: LockedTask, outcome: Outcome) -> RetryDecision:
    if task.stopping:
        return RetryDecision("Cancelled")
    trials_used = task.number_of_trials - (task.trials_before or 0)
    return decide_retry(outcome, trials_used, policy_of(transaction, task), random.random())


def _replacement_of(task: LockedTask, duration: float = 0.0) -> Outcome:
    why = f"replaced by task {task.replaced_by}, which has taken over its unique_key"
    return execution.cancelled(why, duration)


def _postpone(
    transaction: Transaction, postponed: Sequence[tuple[Ending, RetryDecision]]
) -> StatusChanges:
    """End the starts of tasks that will run again."""
    changes, released = [], []
    alike: dict[tuple[RetryDecision, tuple[tuple[str, Any], ...]], list[int]] = defaultdict(list)
    by_chunk: dict[tuple[int, int], RetryDecision] = {}
    for (task, outcome, counted), decision in postponed:
        if outcome.chunk:  # Its tasks become due together.
            decision = by_chunk.setdefault(outcome.chunk, decision)
        columns: dict[str, Any] = {"step": None, **error_of(outcome)._asdict()}
        if outcome.kind in execution.POSTPONING:
            # A snooze gives its trial back. A hook's first start was none, and must stay none.
            _, reason, name = min(outcome.waits, default=(0, None, None))
            if outcome.closes_limit and policy_of(transaction, task).limit:
                name = CLOSED_LIMIT
            columns = {"step": None if counted else CHILDREN_HOOK, "wait_reason": reason}
            columns |= {"wait_name": name, "number_of_trials": task.number_of_trials - counted}
        elif outcome.chunk:
            columns["chunk_limit"] = max(1, outcome.chunk[1] // 2)
        if decision.delay is not None:
            run_at = transaction.now + decision.delay
            # A caller must not hold the category in which its child may have to run.
            is_calling = any(kind == CALL for _, kind, _ in outcome.waits)
            columns["holds"] = not is_calling and _holds(transaction, task, decision.status, run_at)
            released += [] if columns["holds"] else [task]
        alike[decision, tuple(columns.items())].append(task.id)
        changes.append(_change(task, decision.status, outcome, decision.delay))
    for (decision, values), ids in alike.items():
        transitions.postpone(transaction, ids, decision, **dict(values))
    unblock_categories(transaction, released)
    return announcing.announce(transaction, changes)


def _end_cleanup(transaction: Transaction, task: LockedTask, outcome: Outcome) -> StatusChange:
    """End the start of a cleanup, which leaves the status alone. One cut short repeats."""
    cut_short = outcome.kind in (OutcomeKind.INTERRUPTED, OutcomeKind.DIED)
    again = cut_short and task.final and (task.cleanup_starts or 0) < execution.CLEANUP_STARTS
    assign(transaction.session, [task.id], holder=None, step=CLEANUP if again else None)
    if outcome.effects:
        outbox.add(transaction.session, outcome.effects.messages)
    return _change(task, task.status, outcome)._replace(phase=CLEANUP)


def _cancel_descendants(
    transaction: Transaction, tasks: Iterable[LockedTask], swept: Collection[int]
) -> StatusChanges:
    parents = [task.id for task in tasks if task.may_have_children and task.id not in swept]
    if not parents:
        return []
    ids = trees.open_descendants(transaction.session, parents, passing=swept)
    descendants = [task for task in load(transaction, ids) if not task.stopping]
    return cancel(transaction, descendants, "an ancestor failed or was cancelled", set(ids))


def _holds(transaction: Transaction, task: LockedTask, status: str, run_at: float | None) -> bool:
    """Tell whether a task that has failed or snoozed blocks its category in its new state."""
    # No retry can follow for a replaced task, so there is nothing to wait for.
    is_blocked_by = transaction.rules.is_blocked_by
    return not task.is_replaced and is_blocked_by(task.run_category, status, run_at)


def _settled(transaction: Transaction, ending: Ending) -> Outcome:
    """Return the outcome that is to be stored in place of the one that was reported."""
    task, outcome, _ = ending
    if outcome.kind in execution.POSTPONING:
        outcome = _checked_snooze(transaction, task, outcome)
    is_suspended = outcome.kind == OutcomeKind.SUSPENDED
    return _with_delay(transaction, task, outcome) if is_suspended else outcome


def _checked_snooze(transaction: Transaction, task: LockedTask, snooze: Outcome) -> Outcome:
    """Return another outcome for a snooze that is too late, or names the wrong limit."""
    name = snooze.closes_limit
    if isinstance(name, str) and name not in policy_of(transaction, task).limit:
        message = f'it cannot close the limit "{name}", which is not one of this task\'s'
        return Outcome(OutcomeKind.RAISED, snooze.duration, error_type="Snooze", error=message)
    if task.step == CLEANUP:
        message = "cleanup cannot snooze: its task is final; add a task for the work that must wait"
        kind = OutcomeKind.FAILED_PERMANENTLY
        return Outcome(kind, snooze.duration, error_type="Snooze", error=message)
    return execution.cancelled(duration=snooze.duration) if task.stopping else snooze


def _with_delay(transaction: Transaction, task: LockedTask, suspension: Outcome) -> Outcome:
    """Give a suspension its delay, which is none if a wait or a call has ended meanwhile."""
    signals = {name for _, kind, name in suspension.waits if kind == SIGNAL}
    called = {name for _, kind, name in suspension.waits if kind == CALL}
    is_over = waking.has_signal(transaction.session, task.id, signals)
    is_over = is_over or calls.any_over(transaction.session, task.id, called)
    until = min(suspension.waits)[0]
    return suspension._replace(snooze=0 if is_over else max(0, until - transaction.now))


def _change(
    task: LockedTask, status: str, outcome: Outcome, delay: float | None = None
) -> StatusChange:
    about = task.id, task.model, task.run_category, task.number_of_trials
    phase = CHILDREN_HOOK if task.step == CHILDREN_HOOK else RUN
    reported = outcome._replace(effects=None) if outcome.effects else outcome
    return StatusChange(*about, phase, status, reported, delay)
