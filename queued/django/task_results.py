"""Describes a task of the queue as a `TaskResult` of `django.tasks`."""

from __future__ import annotations

import builtins
import contextlib
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from django.conf import settings
from django.tasks import DEFAULT_TASK_QUEUE_NAME, Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone

from queued.django.settings import DEFAULT_QUEUE_CATEGORY
from queued.domain.execution import RUN
from queued.domain.services import split_arguments
from queued.domain.task import TaskRecord, Trial

_META_KEY = "django"
_OWN_ERRORS = {"Timeout": "builtins.TimeoutError"}


def new_result(
    task: Task[..., Any],
    alias: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    **values: Any,
) -> TaskResult[..., Any]:
    """Make a result, which raises TypeError if the arguments have no JSON form."""
    defaults: dict[str, Any] = {
        "id": "",
        "status": TaskResultStatus.READY,
        "errors": [],
        "worker_ids": [],
        "args": args,
        "kwargs": kwargs,
        **dict.fromkeys(("enqueued_at", "started_at", "finished_at", "last_attempted_at")),
    }
    return TaskResult(task=task, backend=alias, **defaults | values)


def update(frozen: object, **values: Any) -> None:
    """Set attributes of a frozen result or task, as Django's own backends do."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def meta_data(task: Task[..., Any], alias: str, now: datetime) -> dict[str, Any]:
    """Return what a worker needs for a result, and would otherwise have to read from the table."""
    instants = {"enqueued_at": aware(now), "run_after": aware(task.run_after)}
    stored = {name: instant.isoformat() for name, instant in instants.items() if instant}
    return {_META_KEY: {"backend": alias, **stored}}


def enqueued_result(declared: Task[..., Any], alias: str, row: Any) -> TaskResult[..., Any]:
    """Return the result as `enqueue` made it, from a TaskRecord or a running Task.

    A task that was added in another way may lack any key of the payload and of meta_data.
    """
    noted = _mapping(_mapping(row.meta_data).get(_META_KEY))
    payload = _mapping(row.payload)
    alias = noted["backend"] if noted.get("backend") in settings.TASKS else alias
    is_default = row.run_category == DEFAULT_QUEUE_CATEGORY
    # Not `using`, which would refuse a priority or a category that only queued allows.
    task = object.__new__(type(declared))
    update(task, **{name: getattr(declared, name) for name in declared.__dataclass_fields__})
    update(
        task,
        backend=alias,
        priority=row.priority,
        queue_name=DEFAULT_TASK_QUEUE_NAME if is_default else row.run_category,
        run_after=_noted_instant(noted, "run_after"),
    )
    return new_result(
        task,
        alias,
        *split_arguments(payload),
        id=str(row.id),
        enqueued_at=_noted_instant(noted, "enqueued_at") or local(row.created),
    )


def stored_result(
    declared: Task[..., Any], alias: str, record: TaskRecord, history: Sequence[Trial]
) -> TaskResult[..., Any]:
    result = enqueued_result(declared, alias, record)
    status = _status(record)
    errors = errors_of(history)
    last = history[-1] if history else None
    # A cancel, a deadline and a lost result are not in the history.
    is_unlisted = not last or last.error_type != record.error_type
    if record.result_lost or (status == TaskResultStatus.FAILED and is_unlisted):
        errors.append(_error(record.error_type or "", record.error or ""))
    update(
        result,
        status=status,
        started_at=local(record.first_processed),
        last_attempted_at=local(record.last_processed),
        finished_at=local(record.finished) if record.final else None,
        errors=errors,
        worker_ids=workers_of(history, record.number_of_trials, record.processor_id or ""),
        _return_value=record.result,
    )
    return result


def errors_of(history: Sequence[Trial]) -> list[TaskError]:
    return [_error(trial.error_type, trial.error) for trial in history if trial.step == RUN]


def workers_of(history: Sequence[Trial], trials: int, latest: str) -> list[str]:
    """Name the processor of each trial. Django counts the attempts by this list."""
    names = {trial.trial: trial.processor_id for trial in history} | {trials: latest}
    return [names.get(number) or "" for number in range(1, trials + 1)]


def aware(instant: datetime | None) -> datetime | None:
    return timezone.make_aware(instant) if instant and timezone.is_naive(instant) else instant


def local(instant: datetime | None) -> datetime | None:
    """Return an instant in the form that the project uses, which is naive without USE_TZ."""
    return timezone.make_naive(instant) if instant and not settings.USE_TZ else instant


def _status(record: TaskRecord) -> TaskResultStatus:
    if record.status == "Complete":
        return TaskResultStatus.SUCCESSFUL
    if record.status == "Processing":
        return TaskResultStatus.RUNNING
    return TaskResultStatus.FAILED if record.final else TaskResultStatus.READY


def _error(name: str, text: str) -> TaskError:
    """Describe an error. The table has its class's name, and the traceback has the module."""
    paths = re.findall(rf"^(?:  \| )?([\w.<>]+\.{re.escape(name)})(?::|$)", text, re.MULTILINE)
    if paths:
        path = paths[-1]
    elif hasattr(builtins, name):
        path = f"builtins.{name}"
    else:
        path = _OWN_ERRORS.get(name, "queued.QueuedError")
    return TaskError(exception_class_path=path, traceback=text)


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _noted_instant(noted: Mapping[str, Any], name: str) -> datetime | None:
    with contextlib.suppress(TypeError, ValueError):
        return local(datetime.fromisoformat(noted[name])) if name in noted else None
    return None
