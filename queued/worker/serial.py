"""Runs a worker's batches, one task at a time."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Callable
from functools import cached_property, partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from queued.model.batch import BATCH_EXPIRY
from queued.model.execution import OutcomeKind, new_tuple
from queued.services.context import ExecutionContext
from queued.services.runner import Runner, RunResult
from queued.services.task import Task, worker_current
from queued.worker.channel import ProcessorChannel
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

_STREAMS = {"stdin": 0, "stdout": 1, "stderr": 2}


class SerialExecutor:
    """Runs tasks on the worker's main thread, and reports each outcome as soon as it is known."""

    def __init__(self, channel: ProcessorChannel, runner: Runner, settings: WorkerSettings) -> None:
        self._channel = channel
        self._runner = runner
        self._settings = settings
        self._process_state = ProcessState()

    def serve(self) -> None:
        """Run batches until the processor closes the socket."""
        while isinstance(message := self._channel.receive(), RunBatch):
            # This comes before the batch's clock starts: importing SQLAlchemy uses no timeout.
            run = self._choose_runner(message.transaction)
            self._run_batch(message, run)
            self._channel.send_and_wake(BatchEnded())
            self._process_state.after_batch()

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
                self._process_state.after_task()
                # A retry, a child or new meta_data may change what comes next in the lane.
                # Messages do not, so this is not quite `outcome.is_plain_success`.
                ends_claim = (
                    outcome.kind != OutcomeKind.RETURNED
                    or bool(context.children)
                    or context.changed_root
                )
                channel.send(new_tuple(TaskEnded, (row.id, monotonic(), ends_claim, outcome)))
                # Checking after the report lets the processor take the rest back without asking.
                if monotonic() > began + BATCH_EXPIRY:
                    return
                if ends_claim:
                    break

    def _choose_runner(self, ticket: TransactionTicket | None) -> Callable[[Task], RunResult]:
        if ticket is None:
            return self._runner.run
        from queued.model.rules import Rules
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

        return Database(self._settings.url, self._settings.schema)


class ProcessState:
    """Restores the working directory and the standard streams, which a service may change."""

    def __init__(self) -> None:
        self._copies = {fd: os.dup(fd) for fd in _STREAMS.values()}
        self._folder = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        self._closed = select.poll()
        for fd in self._copies:
            self._closed.register(fd, 0)
        self._forked = False
        self._streams: tuple[Any, ...] = ()
        self._restore_streams()
        os.register_at_fork(after_in_child=self._note_fork)

    def after_task(self) -> None:
        """Restore only what would make the next task fail, since this runs for every task."""
        if self._forked:
            os._exit(0)  # A service's forked child has returned, and must not go on as a worker.
        os.fchdir(self._folder)
        if self._closed.poll(0) or not self._streams_intact():
            self._restore_descriptors()
            self._restore_streams()

    def after_batch(self) -> None:
        """Flush the output, cancel a leftover alarm, and undo any redirection."""
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._restore_descriptors()

    def _streams_intact(self) -> bool:
        stdin, stdout, stderr = self._streams
        if sys.stdin is not stdin or sys.stdout is not stdout or sys.stderr is not stderr:
            return False
        try:
            return not (stdin.closed or stdout.closed or stderr.closed)
        except ValueError:  # A service has detached the stream.
            return False

    def _restore_descriptors(self) -> None:
        for fd, copy in self._copies.items():
            os.dup2(copy, fd)

    def _restore_streams(self) -> None:
        self._streams = tuple(
            open(fd, "w" if fd else "r", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            for fd in _STREAMS.values()
        )
        for name, stream in zip(_STREAMS, self._streams, strict=True):
            setattr(sys, name, stream)

    def _note_fork(self) -> None:
        self._forked = True
