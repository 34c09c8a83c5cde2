"""Finds the task that a refused transaction was about, and fails that task alone.

Each try is a transaction of its own. Savepoints would not do: a constraint can wait for the commit,
and a trigger can roll the whole transaction back. None of this runs until something is refused.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

from sqlalchemy import select

from queued.domain import execution
from queued.domain.batch import Lane
from queued.domain.execution import CLEANUP, RETURNED, Outcome, OutcomeKind
from queued.domain.rules import Rules
from queued.errors import Refused, TooLarge
from queued.reports.types import Problem
from queued.store.backends.base import TransactionOptions
from queued.store.database import DedicatedConnection
from queued.store.expressions import json_list
from queued.store.session import Session
from queued.store.statements import IDS, assign
from queued.store.tables import q
from queued.store.tasks import history, lifecycle, trees
from queued.store.tasks.lifecycle import StatusChanges
from queued.store.transaction import Fallback, Transaction

T = TypeVar("T")
Work = Callable[[Transaction], StatusChanges]

_PLACE = select(q.run_category, q.parent_id).where(IDS)


def isolate(
    items: Sequence[T], attempt: Callable[[Sequence[T]], object]
) -> Iterator[tuple[T, Refused]]:
    """Call `attempt` on ever smaller parts of `items`, in order, and yield each that it refuses."""
    try:
        if items:
            attempt(items)
        return
    except Refused as error:
        refusal = error
    if len(items) == 1:
        yield items[0], refusal
    else:
        yield from isolate(items[: len(items) // 2], attempt)
        yield from isolate(items[len(items) // 2 :], attempt)


@dataclass(frozen=True)
class Attempts:
    """Runs pieces of work, each in its own transaction, which begins with `fence`."""

    connection: DedicatedConnection
    options: TransactionOptions
    rules: Rules
    fence: Callable[[Session], object] = lambda session: None

    def commit(self, work: Callable[[Transaction], T]) -> T:
        return self._run(work, "COMMIT")

    def dry_run(self, work: Callable[[Transaction], T]) -> T:
        """Do the work and roll it back, which raises whatever committing it would."""
        return self._run(work, "ROLLBACK")

    def _run(self, work: Callable[[Transaction], T], ending: str) -> T:
        backend = self.connection.database.backend
        with self.connection.session() as session:
            backend.begin(session, self.options)
            self.fence(session)
            result = work(Transaction(session, backend, self.rules, session.now()))
            backend.check_deferred(session)
            session.script(ending)
        return result


class RefusedChange(NamedTuple):
    """Describes a change of one task that the database has refused."""

    task_id: int
    # It names the change in messages, as in "its outcome".
    what: str
    error: Refused
    # The processor that holds the task, if it is claimed.
    holder: int | None = None
    # The outcome that was to be stored, if any, and the work that stores it.
    outcome: Outcome | None = None
    store: Work | None = None
    # The lane that stays busy until then, if the task is claimed.
    lane: Lane | None = None


def fail(attempts: Attempts, change: RefusedChange) -> StatusChanges | None:
    """Fail the task with the database's message. Return None if that is refused too."""
    for work in _ways_to_fail(attempts, change):
        with contextlib.suppress(Refused):
            return attempts.commit(work)
    return None


def can_fail(attempts: Attempts, change: RefusedChange) -> bool:
    """Tell whether the barest failure of the task could be stored, and store nothing."""
    outcome = execution.refused(change.what, change.error, final=True)
    try:
        attempts.dry_run(partial(_with, _fallbacks(attempts.rules)[-1], _ending(change, outcome)))
    except Refused:
        return False
    return True


def describe_stall(attempts: Attempts, change: RefusedChange) -> Problem:
    """Describe the stall that a task causes when not even its failure can be stored."""
    category, _ = attempts.dry_run(partial(_place_of, change.task_id))
    message = (
        f'cannot go on with "{category}": for task {change.task_id}, {change.what} and then its '
        f"failure were refused by {change.error}; correct the constraint or trigger"
    )
    return Problem("task", message, category, change.task_id)


def _ways_to_fail(attempts: Attempts, change: RefusedChange) -> Iterator[Work]:
    """Yield the ways to get past a refused change, from the one that gives up least."""
    if isinstance(change.error, TooLarge) and change.outcome and change.outcome.kind == RETURNED:
        yield _ending(change, change.outcome.without_result(str(change.error)))
    _, parent_id = attempts.dry_run(partial(_place_of, change.task_id))
    lineage = attempts.dry_run(lambda t: trees.lineage(t.session, parent_id)) if parent_id else {}
    for_parent = execution.refused("moving on after its children", change.error, final=True)
    parents = [(ancestor, for_parent) for ancestor in reversed(lineage)]
    # A last child's end also moves its parent on, and that may be all that was refused.
    if change.store:
        for parent in parents:
            yield partial(_with, Fallback(failing_parent=parent), change.store)
    endings = [_ending(change, outcome) for outcome in _failures(change)]
    fallbacks = _fallbacks(attempts.rules)
    for fallback in fallbacks:
        for ending in endings:
            yield partial(_with, fallback, ending)
    for parent in parents:
        yield partial(_with, fallbacks[-1]._replace(failing_parent=parent), endings[-1])


def _failures(change: RefusedChange) -> list[Outcome]:
    """List the failures to try: with the task's own error, without it, and with no retry."""
    original = change.outcome or Outcome(OutcomeKind.RETURNED)
    is_final = change.holder is None or original.kind == OutcomeKind.FAILED_PERMANENTLY
    failure = execution.refused(change.what, change.error, final=is_final)
    failure = failure._replace(duration=original.duration)
    failures = [failure, failure._replace(kind=OutcomeKind.FAILED_PERMANENTLY)]
    if original.error_type:
        both = f"{failure.error}\n\nIt had ended with {original.error_type}: {original.error}"
        failures.insert(0, failure._replace(error=both))
    return list(dict.fromkeys(failures))


def _fallbacks(rules: Rules) -> list[Fallback]:
    """List what to leave out of a failure, from nothing to all that is not the task's own row."""
    without_events = [Fallback(skips_events=True), Fallback(True, True)] if rules.events else []
    return [
        Fallback(),
        Fallback(skips_failure_tasks=True),
        *without_events,
        Fallback(True, True, True),
    ]


def _with(fallback: Fallback, work: Work, transaction: Transaction) -> StatusChanges:
    return work(replace(transaction, fallback=fallback))


def _ending(change: RefusedChange, outcome: Outcome) -> Work:
    """Return the work that gives the task this outcome, unless it has moved on meanwhile."""

    def end(transaction: Transaction) -> StatusChanges:
        trees.lock_trees_of(transaction.session, [change.task_id])
        tasks = lifecycle.load(transaction, [change.task_id])
        if not tasks or tasks[0].holder != change.holder:
            return []
        (task,), error = tasks, history.Error(outcome.error_type, outcome.error)
        if task.holder is None and task.final:
            # All that was left to run is its cleanup, which never changes the status.
            history.add(transaction, [(task.id, 0, error)])
            assign(transaction.session, [task.id], step=None, run_at=None, parked=False)
            return []
        if task.holder is not None:
            if outcome.kind in (RETURNED, OutcomeKind.RAISED) or task.step == CLEANUP:
                return lifecycle.end_starts(transaction, [lifecycle.Ending(task, outcome)])
            history.add(transaction, [(task.id, task.number_of_trials, error)])
        return lifecycle.finalize(transaction, tasks, "Error", outcome)

    return end


def _place_of(task_id: int, transaction: Transaction) -> tuple[str, int | None]:
    """Return a task's category and parent."""
    category, parent_id = transaction.session.row(_PLACE, ids=json_list([task_id])) or ("", None)
    return category, parent_id
