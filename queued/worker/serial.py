"""Runs a worker's batches, one task at a time."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from pkgutil import resolve_name
from time import monotonic
from typing import TYPE_CHECKING

from queued.domain.batch import BATCH_EXPIRY
from queued.domain.execution import RETURNED, new_tuple
from queued.services.context import ExecutionContext
from queued.services.runner import Runner, RunResult
from queued.services.service import Framework
from queued.services.task import Task, worker_current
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
    from queued.store.database import Database
    from queued.worker.tracing import WorkerTracing


class SerialExecutor:
    """Runs tasks on the worker's main thread, and reports each outcome as soon as it is known."""

    def __init__(
        self,
        channel: ProcessorChannel,
        runner: Runner,
        settings: WorkerSettings,
        journal: SettingsJournal,
        tracing: "WorkerTracing | None" = None,
    ) -> None:
        self._channel = channel
        self._runner = runner
        self._tracing = tracing
        self._settings = settings
        self._process_state = ProcessState(journal)
        self._is_reusable = True

    def serve(self) -> None:
        """Run batches until the processor closes the socket."""
        while isinstance(message := self._channel.receive(), RunBatch):
            # This comes before the batch's clock starts: importing SQLAlchemy uses no timeout.
            run = self._choose_runner(message.transaction)
            self._run_batch(message, partial(self._tracing.run, run) if self._tracing else run)
            self._channel.send_and_wake(BatchEnded())
            if not self._is_reusable:
                os._exit(0)  # At once, since the processor may be sending another batch.
            self._process_state.restore_untracked()

    def _run_batch(self, batch: RunBatch, run: Callable[[Task], RunResult]) -> None:
        channel = self._channel
        began = monotonic()
        channel.send(BatchBegan(began))
        for rows, inherited in batch.claims:
            for row in rows:
                context = ExecutionContext(row, inherited, channel)
                worker_current.task = task = Task(context)
                outcome = run(task)[0]
                worker_current.task = None
                self._is_reusable = self._process_state.restore(outcome.duration)
                # A retry, a child or new meta_data may change what comes next in the lane.
                # Messages do not, so this is not quite `outcome.is_plain_success`.
                ends_claim = (
                    outcome.kind != RETURNED or bool(context.children) or context.changed_root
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
        from queued.domain.rules import Rules
        from queued.services.transactional import run_in_transaction

        self._database.connect_ahead()
        return partial(
            run_in_transaction,
            self._runner,
            database=self._database,
            rules=Rules.from_json(ticket.rules_json),
            processor_id=ticket.processor_id,
            cycle=ticket.cycle,
            token=ticket.token,
        )

    @cached_property
    def _database(self) -> "Database":
        from queued.store.database import Database

        settings = self._settings
        if settings.sources.framework:
            framework: type[Framework] = resolve_name(settings.sources.framework)
            return framework.database(settings.url, settings.schema)
        return Database(settings.url, settings.schema)
