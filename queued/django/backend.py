"""Provides the backend for `django.tasks`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Unpack

import django
from django.core.exceptions import ImproperlyConfigured

if django.VERSION < (6,):
    raise ImproperlyConfigured(
        "queued.django.Backend needs Django 6; upgrade, or remove it from TASKS and use @service"
    )

from django.apps import apps
from django.core import checks
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone

import queued.django
from queued.django import task_results, task_services
from queued.django.settings import DEFAULT_QUEUE_CATEGORY
from queued.domain.new_task import OptionsButPriority
from queued.domain.services import django_options
from queued.errors import InvalidInput, TaskNotFound, suggest
from queued.payloads.values import check_name, dump_object, load_object


@dataclass(frozen=True, slots=True, kw_only=True)
class QueuedTask(Task):  # type: ignore[type-arg]
    """Extends Django's task, so that `using` also takes the options of `Queue.add`."""

    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def using(
        self,
        *,
        priority: int | None = None,
        queue_name: str | None = None,
        run_after: datetime | None = None,
        backend: str | None = None,
        **options: Unpack[OptionsButPriority],
    ) -> QueuedTask:
        for name in options.keys() - OptionsButPriority.__annotations__.keys():
            known = list(OptionsButPriority.__annotations__)
            remedy = suggest(name, known) or f"; the options are {', '.join(known)}"
            raise InvalidTask(f'unknown option "{name}"{remedy}')
        own = {"priority": priority, "queue_name": queue_name, "run_after": run_after}
        changes: dict[str, Any] = {
            **own,
            "backend": backend,
            "options": {**self.options, **options},
        }
        changed = replace(self, **{k: v for k, v in changes.items() if v is not None})
        if changed.options and not isinstance(changed.get_backend(), Backend):
            raise InvalidTask(
                f'the backend "{changed.backend}" has no option {", ".join(changed.options)}'
            )
        return changed


class Backend(BaseTaskBackend):
    """Stores Django's tasks in the queue, inside the current transaction."""

    task_class = QueuedTask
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
        options: dict[str, Any] = django_options(task) | {
            "run_at": task_results.aware(task.run_after)
        }
        options["run_category"] = options["run_category"] or DEFAULT_QUEUE_CATEGORY
        options |= getattr(task, "options", {})
        given = load_object(dump_object(options.get("meta_data"), "meta_data"), "meta_data")
        options["meta_data"] = given | task_results.meta_data(task, self.alias, now)
        payload = {"args": result.args, "kwargs": result.kwargs}
        task_id = queued.django.queue.add(task.module_path, payload, **options)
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
