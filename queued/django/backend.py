"""Provides the backend for `django.tasks`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import django
from django.core.exceptions import ImproperlyConfigured

if django.VERSION < (6,):
    raise ImproperlyConfigured(
        "queued.django.Backend needs Django 6; upgrade, or remove it from TASKS and use @service"
    )

from django.apps import apps
from django.core import checks
from django.tasks import DEFAULT_TASK_QUEUE_NAME, Task, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone

import queued.django
from queued.django import task_results, task_services
from queued.django.settings import DEFAULT_QUEUE_CATEGORY
from queued.errors import InvalidInput, TaskNotFound
from queued.payloads.values import check_name


class Backend(BaseTaskBackend):
    """Stores Django's tasks in the queue, inside the current transaction."""

    is_queued = True
    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        # With no QUEUES, Django accepts any queue_name.
        super().__init__(alias, {"QUEUES": [], **params})

    def validate_task(self, task: Task[..., Any]) -> None:
        """Check a task, and register it. Django calls this for each one that is declared."""
        super().validate_task(task)
        try:
            check_name(task.queue_name, "queue_name")
            task_services.register(task)
        except InvalidInput as error:
            raise InvalidTask(str(error)) from None

    def enqueue(
        self, task: Task[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> TaskResult[Any, Any]:
        self.validate_task(task)
        now = timezone.now()
        result = task_results.new_result(task, self.alias, args, kwargs, enqueued_at=now)
        is_default = task.queue_name == DEFAULT_TASK_QUEUE_NAME
        task_id = queued.django.queue.add(
            task.module_path,
            {"args": result.args, "kwargs": result.kwargs},
            run_category=DEFAULT_QUEUE_CATEGORY if is_default else task.queue_name,
            priority=int(task.priority),
            run_at=task_results.aware(task.run_after),
            meta_data=task_results.meta_data(task, self.alias, now),
        )
        task_results.update(result, id=str(task_id), status=TaskResultStatus.READY)
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        queue = queued.django.queue
        try:
            record = queue.get(int(result_id))
            declared = task_services.declared_task(record.model)
            has_history = record.error_type or record.number_of_trials > 1
            history = queue.history(record.id) if has_history else []
        except (TaskNotFound, ValueError, TypeError):
            raise TaskResultDoesNotExist(result_id) from None
        if declared is None:
            raise TaskResultDoesNotExist(result_id)
        return task_results.stored_result(declared, self.alias, record, history)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        if apps.is_installed("queued.django"):
            return []
        message = f'The task backend "{self.alias}" needs queued\'s app.'
        return [checks.Error(message, 'Add "queued.django" to INSTALLED_APPS.', id="queued.E005")]
