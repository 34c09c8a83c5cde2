"""A task queue that keeps tasks in SQL and runs each category one at a time, in order."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from queued import testing
    from queued.client.async_queue import AsyncQueue
    from queued.client.queue import Queue
    from queued.domain.execution import Snooze
    from queued.domain.task import Status, TaskFailed, TaskRecord, Trial
    from queued.errors import (
        CheckpointError,
        ConfigError,
        DatabaseError,
        Fail,
        InvalidInput,
        LeaseLost,
        QueuedError,
        TaskNotFound,
        WaitTimeout,
    )
    from queued.processor.inline import Processor
    from queued.reports.types import AuditEntry, LogLine
    from queued.services.registry import service
    from queued.services.task import Task, current_task
    from queued.store.tables import include_name

__all__ = [
    "AsyncQueue",
    "AuditEntry",
    "CheckpointError",
    "ConfigError",
    "DatabaseError",
    "Fail",
    "InvalidInput",
    "LeaseLost",
    "LogLine",
    "Processor",
    "Queue",
    "QueuedError",
    "Snooze",
    "Status",
    "Task",
    "TaskFailed",
    "TaskNotFound",
    "TaskRecord",
    "Trial",
    "WaitTimeout",
    "current_task",
    "include_name",
    "service",
    "testing",
]

# Loaded on first use, so that a worker or `queue --help` does not pay for SQLAlchemy.
_HOMES = {
    "AsyncQueue": "client.async_queue",
    "AuditEntry": "reports.types",
    "LogLine": "reports.types",
    "Processor": "processor.inline",
    "Queue": "client.queue",
    "Snooze": "domain.execution",
    "Status": "domain.task",
    "Task": "services.task",
    "TaskFailed": "domain.task",
    "TaskRecord": "domain.task",
    "Trial": "domain.task",
    "current_task": "services.task",
    "include_name": "store.tables",
    "service": "services.registry",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'queued' has no attribute {name!r}")
        if name == "testing":
            return import_module("queued.testing")
        return getattr(import_module(f"queued.{_HOMES.get(name, 'errors')}"), name)
