"""Registers each task of `django.tasks` as a service, which sends Django's signals."""

from __future__ import annotations

import inspect
import logging
import socket
import traceback
from collections.abc import Callable
from typing import Any

from asgiref.sync import sync_to_async
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus, signals, task_backends
from django.tasks.base import TaskError
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

import queued.django
from queued.django import task_results
from queued.domain.execution import Snooze
from queued.domain.services import django_arguments
from queued.errors import InvalidInput, InvalidPayload
from queued.payloads.values import dump_json, load_json
from queued.services.registry import service
from queued.services.task import Task as RunningTask
from queued.services.task import current_task

_HOST = socket.gethostname()
# Django's own receivers, by the keys under which a signal lists them.
_LOGGING_RECEIVERS = {id(signals.log_task_started), id(signals.log_task_finished)}

_declared: dict[str, Task[..., Any]] = {}


def register(task: Task[..., Any]) -> None:
    """Make a task's dotted path the id of a service. A row never names anything to import."""
    model = task.module_path
    if model in _declared and _declared[model].func is task.func:
        return
    run = _async_service(task) if inspect.iscoroutinefunction(task.func) else _service(task)
    run.__module__, run.__qualname__ = task.func.__module__, task.func.__qualname__
    service(model)(run)
    _declared[model] = task


def declared_task(model: str) -> Task[..., Any] | None:
    return _declared.get(model)


def _service(declared: Task[..., Any]) -> Callable[[], Any]:
    def run() -> Any:
        task = current_task()
        result = _running_result(declared, task) if _needs_result(declared) else None
        if result:
            task_started.send(_sender(result), task_result=result)
        try:
            value = _normalized(_call(declared, task, result))
        except Snooze:
            raise
        except (Exception, SystemExit) as error:
            result = _failed(result or _running_result(declared, task, with_history=False), error)
            task_finished.send_robust(_sender(result), task_result=result)
            raise
        if result:
            task_finished.send_robust(_sender(result), task_result=_succeeded(result, value))
        return value

    return run


def _async_service(declared: Task[..., Any]) -> Callable[[], Any]:
    async def run() -> Any:
        task = current_task()
        result = None
        if _needs_result(declared):
            result = await sync_to_async(_running_result)(declared, task)
            await task_started.asend(_sender(result), task_result=result)
        try:
            value = _normalized(await _call(declared, task, result))
        except Snooze:
            raise
        except (Exception, SystemExit) as error:
            result = _failed(result or _running_result(declared, task, with_history=False), error)
            await task_finished.asend_robust(_sender(result), task_result=result)
            raise
        if result:
            result = _succeeded(result, value)
            await task_finished.asend_robust(_sender(result), task_result=result)
        return value

    return run


def _needs_result(declared: Task[..., Any]) -> bool:
    """Tell whether anything would see a task start or succeed.

    A result and its signals cost more than all else that a worker does for a quick task.
    """
    receivers = (*task_started.receivers, *task_finished.receivers)
    return (
        declared.takes_context
        or signals.logger.isEnabledFor(logging.INFO)
        or any(key[0] not in _LOGGING_RECEIVERS for key, *_ in receivers)
    )


def _sender(result: TaskResult[..., Any]) -> type:
    return type(task_backends[result.backend])


def _running_result(
    declared: Task[..., Any], task: RunningTask, *, with_history: bool = True
) -> TaskResult[..., Any]:
    """Describe a trial that is starting. A first one reads nothing from the database."""
    result = task_results.enqueued_result(declared, declared.backend, task)
    now = timezone.now()
    running = TaskResultStatus.RUNNING
    task_results.update(
        result, status=running, started_at=now, last_attempted_at=now, worker_ids=[_HOST]
    )
    if with_history and (trials := task.number_of_trials) > 1:
        history = queued.django.queue.history(task.id)
        task_results.update(
            result,
            started_at=task_results.local(task.first_processed),
            errors=task_results.errors_of(history),
            worker_ids=task_results.workers_of(history, trials, task.processor_id or ""),
        )
    return result


def _call(declared: Task[..., Any], task: RunningTask, result: TaskResult[..., Any] | None) -> Any:
    try:
        args, kwargs = django_arguments(declared, task.payload)
    except InvalidInput as error:
        raise InvalidPayload(error) from None
    context = [TaskContext(task_result=result)] if result and declared.takes_context else []
    return declared.func(*context, *args, **kwargs)


def _normalized(value: Any) -> Any:
    """Return a result in Django's JSON form, if it has one. The work is done, so never raise."""
    try:
        return normalize_json(value)
    except Exception:
        return value


def _succeeded(result: TaskResult[..., Any], returned: Any) -> TaskResult[..., Any]:
    try:
        value = load_json(dump_json(returned, "the result", "result"), "the result")
    except Exception:
        value = None
    status = TaskResultStatus.SUCCESSFUL
    task_results.update(result, status=status, finished_at=timezone.now(), _return_value=value)
    return result


def _failed(result: TaskResult[..., Any], error: BaseException) -> TaskResult[..., Any]:
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    text = "".join(traceback.format_exception(error))
    result.errors.append(TaskError(exception_class_path=path, traceback=text))
    task_results.update(result, status=TaskResultStatus.FAILED, finished_at=timezone.now())
    return result
