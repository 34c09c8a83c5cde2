"""Running a step in the transaction that stores its success."""

from typing import Any

from queued.model.batch import MetaUpdate, TaskUpdate
from queued.model.errors import LeaseLost, QueuedError
from queued.model.execution import Outcome, OutcomeKind
from queued.model.rules import Rules
from queued.services.runner import Runner, failure
from queued.services.task import Channel, Task
from queued.store.database import Database
from queued.store.external.service_transaction import lend
from queued.store.queries import task_requests
from queued.store.session import Session
from queued.store.tasks import recording, trees
from queued.store.tasks.lifecycle import Transaction


class _InTransaction:
    """Reads on the service's own connection: on SQLite, it has the lock that others wait for."""

    def __init__(self, outer: Channel, session: Session) -> None:
        self.notes: list[TaskUpdate] = []
        self._outer = outer
        self._session = session

    def ask(self, question: str, *arguments: Any) -> Any:
        return task_requests.answer(self._session, question, *arguments)

    def note(self, note: TaskUpdate) -> None:
        # Once for a failure, which rolls back; once here, for a parent that may run next.
        self._outer.note(note)
        if isinstance(note, MetaUpdate):
            self.notes.append(note)

    def logger(self) -> Any:
        return self._outer.logger()


def run_in_transaction(
    runner: Runner, task: Task, database: Database, rules: Rules, me: int, claim: int, token: str
) -> Outcome:
    """A success is stored here. Any other outcome rolls back, and is the caller's to store."""
    head, duration = task._head, 0.0
    timeout = head.timeout or rules.policy(head.model, rules.category(head.run_category)).timeout
    try:
        with lend(database, token, timeout) as loan:
            session = loan.session
            task._connection = loan.connection
            task._channel = channel = _InTransaction(task._channel, session)
            outcome = runner.run(task)
            if outcome.kind != OutcomeKind.RETURNED:
                return outcome
            duration = outcome.duration
            loan.take_back()
            trees.lock_roots(session, [head.root_id or head.id])
            recording.write_notes(session, channel.notes)
            changes = Transaction(session, database.backend, rules, session.now())
            if not recording.close(changes, me, claim, head, outcome):
                raise LeaseLost("another processor took the task over")
            session.script("COMMIT")
            return Outcome(OutcomeKind.RETURNED, duration, stored=True)
    except QueuedError as error:
        # If only the commit's reply was lost, the start is closed and this changes nothing.
        runner.raised = error
        return failure(error, duration)
