"""Runs a transactional service in the transaction that stores its success."""

import random
import time
from typing import Any

from queued.domain.batch import LaneClaim, LaneResult, MetaUpdate, TaskUpdate
from queued.domain.chunks import results_of
from queued.domain.execution import Outcome, OutcomeKind
from queued.domain.requests import Request
from queued.domain.rules import Rules
from queued.domain.task_log import Logged
from queued.errors import DatabaseError, LeaseLost, QueuedError, Refused, SerializationFailure
from queued.services.baseline import run_isolated
from queued.services.chunks import as_stored
from queued.services.context import Channel, ExecutionContext
from queued.services.outcomes import failure
from queued.services.runner import Runner, RunResult
from queued.services.task import Task, context_of, worker_current
from queued.store.database import Database
from queued.store.external.service_transaction import service_transaction
from queued.store.queries import task_requests
from queued.store.session import Session
from queued.store.tasks import recording, trees
from queued.store.transaction import Transaction

# How often a trial's transaction is tried, and the longest pause in between, in seconds.
_ATTEMPTS = 10
_LONGEST_PAUSE = 0.5


class _TransactionChannel:
    """Answers requests on the service's own connection, whose locks could block any other."""

    def __init__(self, outer: Channel, session: Session, reads_snapshot: bool) -> None:
        self.reads_snapshot = reads_snapshot
        self.updates: list[TaskUpdate] = []
        self.keeps_logs = outer.keeps_logs
        self._outer = outer
        self._session = session
        self._latest_progress: list[TaskUpdate] = []

    def ask(self, request: Request) -> Any:
        return task_requests.answer(self._session, request)

    def update(self, update: TaskUpdate) -> None:
        """Send the update to the processor, so that it survives a rollback.

        Also keep it for this transaction, so that a parent that runs right after it sees it.
        """
        if isinstance(update, MetaUpdate):
            self.updates.append(update)
        else:
            self._latest_progress = [update]
        # A transaction with a snapshot could not write to a row that the processor has changed.
        if not self.reads_snapshot:
            self._outer.update(update)

    def held_back(self) -> list[TaskUpdate]:
        """Return the updates that have not been sent to the processor."""
        return [*self.updates, *self._latest_progress] if self.reads_snapshot else []

    def flush(self) -> None:
        """Do nothing: updates wait for the transaction's end."""

    def keep(self, logged: Logged) -> None:
        self._outer.keep(logged)

    def logger(self) -> Any:
        return self._outer.logger()


def run_in_transaction(
    runner: Runner,
    task: Task,
    database: Database,
    rules: Rules,
    processor_id: int,
    cycle: int,
    token: str,
) -> RunResult:
    """Run the task and commit its success. Any other outcome rolls back; the caller stores it.

    A serialization failure is no fault of the task's, so the trial starts over, unless the task
    may start only once.
    """
    context = context_of(task)
    row, inherited, outer = context.row, context.inherited, context.channel
    runs_once = row.allowed_trials(rules.policy_for(row)) == 1
    for attempt in range(1 if runs_once else _ATTEMPTS):
        if attempt:
            time.sleep(random.uniform(0, min(0.01 * 2**attempt, _LONGEST_PAUSE)))
            task = _started_over(task, ExecutionContext(row, inherited, outer, context.members))
        # The context lasts beyond the commit, for the sake of a framework's callbacks.
        outcome, raised = run_isolated(
            _attempt, runner, task, database, rules, processor_id, cycle, token
        )
        if not database.is_serialization_failure(raised):
            break
    channel = context_of(task).channel
    if not outcome.stored and isinstance(channel, _TransactionChannel):
        for update in channel.held_back():
            outer.update(update)
    return outcome, raised


def _started_over(old: Task, context: ExecutionContext) -> Task:
    """Make the Task that takes the place of one whose transaction was rolled back."""
    task = Task(context)
    context.caller = context_of(old).caller
    context.trace = context_of(old).trace
    if worker_current.task is old:
        worker_current.task = task
    return task


def _attempt(
    runner: Runner,
    task: Task,
    database: Database,
    rules: Rules,
    processor_id: int,
    cycle: int,
    token: str,
) -> RunResult:
    context = context_of(task)
    row = context.row
    timeout, level = rules.timeout_for(row), rules.policy_for(row).isolation_level
    duration = 0.0
    try:
        with service_transaction(database, token, timeout, level) as shared:
            session = shared.session
            channel = _TransactionChannel(context.channel, session, shared.reads_snapshot)
            context.connection, context.channel = shared.connection, channel
            outcome, raised = runner.run_here(task)
            if outcome.kind != OutcomeKind.RETURNED:
                return outcome, raised
            duration = outcome.duration
            shared.finish()
            results = _successes(context, outcome, cycle)
            rows = [each for result in results for each in result.started]
            now = recording.hold_starts(session, processor_id, cycle, rows)
            if now is None:
                raise LeaseLost("another processor took the task over")
            for result in results if channel.reads_snapshot else ():
                if result.started[0].parent_id is not None:
                    _require_current_tree(database, session, result.started[0].id)
            transaction = Transaction(session, database.backend, rules, now)
            updates = channel.held_back() or channel.updates
            recording.record(transaction, processor_id, results, updates)
            session.script("COMMIT")
            return as_stored(outcome), raised
    except Refused as error:
        return failure(DatabaseError(error), duration), error
    except QueuedError as error:
        # If only the commit's reply was lost, the success is stored and this failure is ignored.
        return failure(error, duration), error


def _successes(context: ExecutionContext, outcome: Outcome, cycle: int) -> list[LaneResult]:
    """Return the success of a task, or those of a chunk's tasks, as results to store."""
    lanes = [rows for rows, _, _ in context.members] or [[context.row]]
    claims = [LaneClaim((rows[0].run_category, 0), rows, cycle, 0, []) for rows in lanes]
    parts = [
        each if each and each.kind == OutcomeKind.RETURNED else None
        for each in outcome.parts or [outcome]
    ]
    return [each._replace(unstarted=[]) for each in results_of(claims, parts) if each.started]


def _require_current_tree(database: Database, session: Session, task_id: int) -> None:
    """Fail if the snapshot is wrong about whether this is its parent's last child.

    The root is locked, so what another connection sees of the tree stays true until the commit.
    """
    current = database.read(lambda latest: trees.ancestors_ended_by(latest, task_id))
    if trees.ancestors_ended_by(session, task_id) != current:
        raise SerializationFailure("other tasks of its tree ended while its transaction was open")
