"""Runs a worker's batches, one task at a time."""

import os
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from pkgutil import resolve_name
from time import monotonic
from typing import TYPE_CHECKING

from queued.domain.batch import BATCH_EXPIRY
from queued.domain.execution import RETURNED, NotStarted, new_tuple
from queued.errors import ConfigError
from queued.services.context import ExecutionContext
from queued.services.runner import Runner, RunResult
from queued.services.service import Framework
from queued.services.task import Task, context_of, worker_current
from queued.worker.channel import ProcessorChannel
from queued.worker.process_state import ProcessState, SettingsJournal
from queued.worker.protocol import (
    BatchBegan,
    BatchEnded,
    RunBatch,
    TaskEnded,
    TransactionTicket,
    WorkerSettings,
)

if TYPE_CHECKING:
    from queued.domain.rules import Rules
    from queued.store.database import Database
    from queued.worker.tracing import WorkerTracing

# A framework's connections are kept for the next task until the worker has been idle for this long.
_IDLE_SECONDS = 0.5


class SerialExecutor:
    """Runs tasks on the worker's main thread, and reports each outcome as soon as it is known."""

    def __init__(
        self,
        channel: ProcessorChannel,
        runner: Runner,
        settings: WorkerSettings,
        journal: SettingsJournal,
        prepare_programs: Callable[[], None],
        tracing: "WorkerTracing | None" = None,
    ) -> None:
        self._channel = channel
        self._runner = runner
        self._prepare_programs = prepare_programs
        self._tracing = tracing
        self._settings = settings
        self._process_state = ProcessState(journal)
        self._is_reusable = True
        framework = settings.sources.framework
        self._framework: type[Framework] | None = resolve_name(framework) if framework else None

    def serve(self) -> None:
        """Run batches until the processor closes the socket."""
        close_kept = self._framework.keep_connections() if self._framework else None
        while isinstance(message := self._channel.receive(), RunBatch):
            # This comes before the batch's clock starts: importing SQLAlchemy uses no timeout.
            run = self._choose_runner(message.transaction)
            self._get_programs_ready()
            self._run_batch(message, partial(self._tracing.run, run) if self._tracing else run)
            self._channel.send_and_wake(BatchEnded())
            if not self._is_reusable:
                os._exit(0)  # At once, since the processor may be sending another batch.
            self._process_state.restore_untracked()
            if close_kept and self._channel.stays_silent(_IDLE_SECONDS):
                close_kept()

    def _get_programs_ready(self) -> None:
        try:
            self._prepare_programs()
        except ConfigError:
            os._exit(0)  # The batch has not begun, so it is handed back.

    def _run_batch(self, batch: RunBatch, run: Callable[[Task], RunResult]) -> None:
        channel, members = self._channel, batch.members
        began = monotonic()
        channel.send(BatchBegan(began))
        for rows, inherited, goes_on_after in batch.claims:
            for row in rows:
                worker_current.task = task = Task(
                    ExecutionContext(row, inherited, channel, members)
                )
                outcome, raised = run(task)
                context = context_of(worker_current.task)  # A transaction may have started over.
                worker_current.task = None
                if type(raised) is NotStarted:
                    return
                del raised  # Its traceback may hold much.
                self._is_reusable = self._process_state.restore(outcome.duration)
                # A child, an undo or new meta_data may change what comes next in the lane.
                ends_claim = (
                    outcome.kind not in goes_on_after
                    or bool(context.children)
                    or context.changed_root
                    or (context.checkpoints is not None and outcome.kind != RETURNED)
                )
                channel.send(new_tuple(TaskEnded, (row.id, monotonic(), ends_claim, outcome)))
                # Checking after the report lets the processor take the rest back without asking.
                if monotonic() > began + BATCH_EXPIRY or not self._is_reusable:
                    return
                if ends_claim:
                    if outcome.closes_limit:  # The rest of the batch may have the same allowance.
                        return
                    break

    def _choose_runner(self, ticket: TransactionTicket | None) -> Callable[[Task], RunResult]:
        if ticket is None:
            return self._runner.run
        from queued.services.transactional import run_in_transaction

        self._database.connect_ahead()
        rules = _rules_from(ticket.rules_json)
        start = ticket.processor_id, ticket.cycle, ticket.token

        def run(task: Task) -> RunResult:
            if not rules.policy_for(context_of(task).row).transactional:
                return self._runner.run(task)
            return run_in_transaction(self._runner, task, self._database, rules, *start)

        return run

    @cached_property
    def _database(self) -> "Database":
        from queued.store.database import Database

        url, schema = self._settings.url, self._settings.schema
        return self._framework.database(url, schema) if self._framework else Database(url, schema)


@lru_cache(1)
def _rules_from(text: str) -> "Rules":
    from queued.domain.rules import Rules

    return Rules.from_json(text)
