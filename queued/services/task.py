"""Gives a service the task that it is running."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack, overload

from queued.domain.batch import MetaUpdate, ProgressUpdate
from queued.domain.execution import CLEANUP
from queued.domain.message import new_message
from queued.domain.new_task import ChildOptions
from queued.domain.requests import CountChildren, ReadChildren, ReadTask, Request, Verdict
from queued.domain.task import PUBLIC_COLUMNS, Status, TaskRecord
from queued.domain.trace_headers import log_fields
from queued.errors import DatabaseError, InvalidInput, QueuedError
from queued.parsing.times import Duration, Moment, from_epoch
from queued.payloads.values import dump_json, dump_object, load_json, load_object
from queued.services.context import ExecutionContext, running
from queued.services.log_capture import task_logger
from queued.services.workflow import WorkflowMethods

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from structlog.typing import FilteringBoundLogger

    from queued.domain.services import (
        ClassTaking,
        FunctionTaking,
        Given,
        Payload,
        TakesAnything,
        TakesNothing,
    )


class _WorkerCurrent:
    """Holds the one task that a serial worker is running, for threads that no task started."""

    task: Task | None = None


worker_current = _WorkerCurrent()


def context_of(task: Task) -> ExecutionContext:
    """Return the state behind a task. It is not an attribute, because `Task` is public."""
    return task._context


def task_here() -> Task | None:
    """Return the task that the calling code belongs to, even if that task has ended."""
    task: Task | None = running.get()
    return task or worker_current.task


def context_here() -> ExecutionContext | None:
    task = task_here()
    return task._context if task else None


def named_logger(context: ExecutionContext) -> Any:
    """Return the processor's log, with the fields that name a task."""
    row, trace = context.row, log_fields(context.trace) if context.trace else {}
    names = {"id": row.id, "model": row.model, "category": row.run_category, "trial": row.trial}
    return context.channel.logger().bind(**names, **trace)


def current_task() -> Task:
    """Return the task whose service is running."""
    task = task_here()
    if task is None:
        raise QueuedError("no task is running here; in a test, use queued.testing.run(service)")
    if task._context.has_ended:
        raise QueuedError(
            f"task {task.id}, which started this thread, asyncio task or process, has ended; "
            "wait for it before the service returns, or pass it what it needs with each job"
        )
    return task


def _prepare_for_fork() -> None:
    if task := task_here():
        task._context.prepare_for_fork()


os.register_at_fork(before=_prepare_for_fork)


class Task(WorkflowMethods):
    """Shows a running task's columns as attributes, and lets its service act on it."""

    # Few services read these, so they are fetched on first use.
    run_at: datetime | None
    unique_key: str | None
    child_failed: bool
    break_on_child_fail: bool
    processor_id: str | None
    created: datetime
    first_processed: datetime | None
    last_processed: datetime | None
    finished: datetime | None
    result: Any
    error_type: str | None
    error: str | None
    _record: TaskRecord | None = None

    def __init__(self, context: ExecutionContext) -> None:
        row = context.row
        self.id = row.id
        self.model = row.model
        self.run_category = row.run_category
        self._context = context

    def __repr__(self) -> str:
        return f"<Task {self.id} {self.model!r}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in PUBLIC_COLUMNS:
                raise AttributeError(f"a Task has no attribute {name!r}")
            if self._record is None:
                row = self._ask(name, ReadTask(self._context.row.id))
                self._record = TaskRecord.from_row(row)
            return getattr(self._record, name)

    @cached_property
    def payload(self) -> dict[str, Any]:
        return load_object(self._context.row.payload, "payload")

    @cached_property
    def meta_data(self) -> dict[str, Any]:
        """Return the ancestors' keys, overlaid by the task's own."""
        merged: dict[str, Any] = {}
        for text in (*self._context.inherited, self._context.row.meta_data):
            merged |= load_object(text, "meta_data")
        return merged

    @property
    def step(self) -> str:
        """Return the phase that is running: run, child_tasks_completed or cleanup."""
        return self._context.row.phase

    @property
    def status(self) -> Status:
        return Status(self._context.row.status) if self.step == CLEANUP else Status.PROCESSING

    @property
    def number_of_trials(self) -> int:
        return self._context.row.trial

    @property
    def priority(self) -> int:
        return self._context.row.priority

    @property
    def max_executions(self) -> int | None:
        return self._context.row.max_executions

    @property
    def timeout(self) -> float | None:
        return self._context.row.timeout

    @property
    def deadline(self) -> datetime | None:
        return from_epoch(self._context.row.deadline)

    @property
    def parent_id(self) -> int | None:
        return self._context.row.parent_id

    @property
    def executed(self) -> bool:
        return bool(self._context.row.executed)

    @cached_property
    def log(self) -> FilteringBoundLogger:
        """Return a structlog logger that names this task on every line, and keeps its lines."""
        logger: FilteringBoundLogger = task_logger(self._context, named_logger(self._context))
        return logger

    @property
    def connection(self) -> Connection:
        """Return a connection whose writes commit with the task's success, or not at all."""
        if self._context.connection is None:
            raise QueuedError(f'task.connection needs @service("{self.model}", transactional=True)')
        with self._context.access("connection", needs_outcome=True):
            return self._context.connection

    @property
    def child_counts(self) -> dict[str, int]:
        """Return how many stored children have each status."""
        counts: dict[str, int] = self._ask("child_counts", CountChildren(self._context.row.id))
        return counts

    def children(self, status: str | None = None) -> Iterator[TaskRecord]:
        """Yield the stored children in order of id, fetched a page at a time."""
        after = 0
        while page := page_of_children(self, status, after):
            yield from page
            after = page[-1].id

    @overload
    def add_child(
        self, model: TakesAnything[Task], payload: object = None, **options: Unpack[ChildOptions]
    ) -> None: ...
    @overload
    def add_child(
        self, model: ClassTaking[Payload], payload: Given[Payload], **options: Unpack[ChildOptions]
    ) -> None: ...
    @overload
    def add_child(
        self,
        model: FunctionTaking[Payload],
        payload: Given[Payload],
        **options: Unpack[ChildOptions],
    ) -> None: ...
    @overload
    def add_child(
        self,
        model: FunctionTaking[list[Payload]],
        payload: Given[Payload],
        **options: Unpack[ChildOptions],
    ) -> None: ...
    @overload
    def add_child(
        self, model: TakesNothing, payload: None = None, **options: Unpack[ChildOptions]
    ) -> None: ...
    def add_child(
        self,
        model: Any,
        payload: object = None,
        *,
        run_category: str | None = None,
        priority: int | None = None,
        delay: Duration | None = None,
        run_at: Moment | None = None,
        max_executions: int | None = None,
        timeout: Duration | None = None,
        deadline: Moment | None = None,
        meta_data: Mapping[str, Any] | None = None,
        break_on_child_fail: bool | None = None,
    ) -> None:
        """Add a child task. It is stored with this trial's success, so a retry never repeats it."""
        given = dict(locals())
        del given["self"]
        if self.step == CLEANUP:
            raise InvalidInput("cleanup cannot add children: its task is final; use Queue.add")
        self._refuse_in_checkpoint("add_child")
        self._context.refuse_in_chunk("add_child")
        child = self._context.new_child(given)
        with self._context.access("add_child", needs_outcome=True):
            self._context.children.append(child)

    def update_meta(self, key: str, value: object, *, root: bool = False) -> None:
        """Set one key of this task's meta_data, or its root's. It stays if the trial fails."""
        if not isinstance(key, str):
            raise InvalidInput(f"a key of meta_data must be text, not {key!r}")
        key = str.__str__(key)  # Plain text even from an enum, which the worker's pipe refuses.
        text = dump_json(value, "meta_data")
        update = {key: load_json(text, "meta_data")}
        with self._context.access("update_meta"):
            dump_object(self.meta_data | update, "meta_data")  # Raises if it would be too large.
            context = self._context
            row = context.row
            if root and row.root_id is not None:
                context.channel.update(MetaUpdate(row.root_id, key, text, row.id))
                context.inherited = [
                    _overlaid(context.inherited[0], update),
                    *context.inherited[1:],
                ]
                context.changed_root = True
            else:
                context.channel.update(MetaUpdate(row.id, key, text))
                context.row = row._replace(meta_data=_overlaid(row.meta_data, update))
            vars(self).pop("meta_data", None)

    def progress(self, done: float, total: float | None = None) -> None:
        """Report progress, which `queue show` and the dashboard display."""
        try:
            numbers = float(done), None if total is None else float(total)
            dump_json(numbers, "progress")
        except (TypeError, ValueError, OverflowError):
            raise InvalidInput(f"progress takes finite numbers, not {(done, total)!r}") from None
        with self._context.access("progress"):
            self._context.channel.update(ProgressUpdate(self._context.row.id, *numbers))

    def publish(self, routing_key: str, body: object) -> None:
        """Send a message through the broker, if this trial succeeds."""
        self._refuse_in_checkpoint("publish")
        message = tuple(new_message(routing_key, body))
        if self._context.trace:
            message += (dump_json(self._context.trace, "the headers"),)
        with self._context.access("publish", needs_outcome=True):
            self._context.messages.append(message)

    def _refuse_in_checkpoint(self, member: str) -> None:
        if self._context.checkpoints:
            self._context.checkpoints.refuse_inside(member)

    def _ask(self, member: str, request: Request) -> Any:
        with self._context.access(member):
            verdict, value = self._context.channel.ask(request)
        if verdict == Verdict.REFUSED:
            raise DatabaseError(f"task.{member} cannot be read: {value}")
        return value


def page_of_children(task: Task, status: str | None, after: int) -> list[TaskRecord]:
    """Return the first few of a task's stored children whose id is above `after`."""
    wanted = None if status is None else Status.parse(status).value
    rows = task._ask("children", ReadChildren(context_of(task).row.id, wanted, after))
    return list(map(TaskRecord.from_row, rows))


def _overlaid(stored: str | None, update: dict[str, Any]) -> str:
    return dump_object(load_object(stored, "meta_data") | update, "meta_data")
