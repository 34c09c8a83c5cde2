"""Runs a transactional service in the transaction that stores its success."""

from typing import Any

from queued.model.batch import MetaUpdate, TaskUpdate
from queued.model.errors import DatabaseError, LeaseLost, QueuedError, Refused
from queued.model.execution import Outcome, OutcomeKind
from queued.model.requests import Request
from queued.model.rules import Rules
from queued.services.context import Channel
from queued.services.runner import Runner, RunResult, failure
from queued.services.task import Task, context_of
from queued.store.database import Database
from queued.store.external.service_transaction import service_transaction
from queued.store.queries import task_requests
from queued.store.session import Session
from queued.store.tasks import recording, trees
from queued.store.transaction import Transaction


class _TransactionChannel:
    """Answers requests on the service's own connection, whose locks could block any other."""

    def __init__(self, outer: Channel, session: Session) -> None:
        self.updates: list[TaskUpdate] = []
        self._outer = outer
        self._session = session

    def ask(self, request: Request) -> Any:
        return task_requests.answer(self._session, request)

    def update(self, update: TaskUpdate) -> None:
        """Send the update to the processor, so that it survives a rollback.

        Also keep it for this transaction, so that a parent that runs right after it sees it.
        """
        self._outer.update(update)
        if isinstance(update, MetaUpdate):
            self.updates.append(update)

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
    """Run the task and commit its success. Any other outcome rolls back; the caller stores it."""
    context = context_of(task)
    row = context.row
    timeout = rules.timeout_for(row)
    duration = 0.0
    try:
        with service_transaction(database, token, timeout) as loan:
            session = loan.session
            context.connection = loan.connection
            context.channel = channel = _TransactionChannel(context.channel, session)
            outcome, raised = runner.run(task)
            if outcome.kind != OutcomeKind.RETURNED:
                return outcome, raised
            duration = outcome.duration
            loan.finish()
            trees.lock_roots(session, [row.root_id or row.id])
            recording.write_updates(session, channel.updates)
            changes = Transaction(session, database.backend, rules, session.now())
            if not recording.end_start(changes, processor_id, cycle, row, outcome):
                raise LeaseLost("another processor took the task over")
            session.script("COMMIT")
            return Outcome(OutcomeKind.RETURNED, duration, stored=True), None
    except Refused as error:
        return failure(DatabaseError(error), duration), error
    except QueuedError as error:
        # If only the commit's reply was lost, the success is stored and this failure is ignored.
        return failure(error, duration), error
