"""Sets Django up in a worker, and looks after its connections as Django does for a request."""

from __future__ import annotations

import asyncio
import logging
import sys
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import django
from asgiref.sync import SyncToAsync, ThreadSensitiveContext, async_to_sync, sync_to_async
from django.apps import apps
from django.conf import settings
from django.core.cache import caches
from django.urls import get_script_prefix, get_urlconf, set_script_prefix, set_urlconf
from django.utils import timezone, translation

from queued.django import connections
from queued.django.host import DjangoHost
from queued.django.settings import SERVICE_MODULES, database_alias, has_backend
from queued.services.context import sync_caller
from queued.services.service import Scope, Service
from queued.services.task import Task, context_of

if TYPE_CHECKING:
    from queued.store.database import Database

_this_thread = threading.local()


class Django:
    """Implements `Framework` for a configuration that comes from Django's settings."""

    def __init__(self) -> None:
        if not apps.ready:
            django.setup()
            # The processor's log already has a line for each task that succeeds.
            logger = logging.getLogger("django.tasks")
            logger.setLevel(logger.level or logging.WARNING)
            logger.addFilter(_lower_to_warning)
        if has_backend():
            _find_django_tasks()

    def adapt(self, service: Service) -> Service:
        connections.track_connections()  # By now, the project's own receivers are connected.
        return _DjangoService(service)

    def adapt_hook(self, around_task: Callable[[Task], Any]) -> Callable[[Task], Any]:
        def hook(task: Task) -> Any:
            if not context_of(task).caller:
                # An async hook's queries run on this thread, and so after these calls.
                SyncToAsync.single_thread_executor.submit(connections.reset_connections)
                SyncToAsync.single_thread_executor.submit(connections.lend_connections)
            return around_task(task)

        return hook

    @staticmethod
    def save_thread_state() -> Callable[[], None]:
        language, zone = translation.get_language(), timezone.get_current_timezone()
        prefix, urlconf = get_script_prefix(), get_urlconf()

        def restore() -> None:
            if translation.get_language() != language:
                translation.activate(language) if language else translation.deactivate_all()
            if timezone.get_current_timezone() != zone:
                timezone.activate(zone)
            set_script_prefix(prefix)
            set_urlconf(urlconf)

        return restore

    keep_connections = staticmethod(connections.keep_connections)

    @staticmethod
    def database(url: str, schema: str | None) -> Database:
        from queued.store.external.hosted_database import HostedDatabase

        return HostedDatabase(DjangoHost(database_alias()), url, schema)


class _DjangoService(Service):
    """Gives each task usable connections, and undoes what it does to them."""

    scope = Scope(connections.lend_connections, connections.reset_connections)

    def __init__(self, service: Service) -> None:
        vars(self).update(vars(service))

    def call(self, step: str, task: Task) -> Any:
        context = context_of(task)
        if not context.caller:
            _reuse_caches()
        blocks = connections.open_blocks()
        # In an application's own process, records are written inside the blocks that it has open.
        expected = blocks if context.caller else []
        context.is_in_atomic_block = partial(connections.has_other_blocks, expected)
        try:
            value = super().call(step, task)
            if value is None or not isinstance(value, Awaitable):
                return value
            if context.caller or context.connection is not None:
                # The ORM must stay on this thread, which has a test's or the task's transaction.
                return async_to_sync(_with_callers_connections)(value)
            return _with_own_connections(value)
        finally:
            connections.refuse_open_blocks(blocks)


def _lower_to_warning(record: logging.LogRecord) -> bool:
    """Keep a failed trial from the ADMINS. The processor tells them once an error is final."""
    if record.levelno > logging.WARNING:
        record.levelno, record.levelname = logging.WARNING, "WARNING"
    return True


async def _with_callers_connections(value: Awaitable[Any]) -> Any:
    token = sync_caller.set(lambda function: sync_to_async(function)())
    try:
        return await value
    finally:
        sync_caller.reset(token)


async def _with_own_connections(value: Awaitable[Any]) -> Any:
    """Give an async task's queries a thread of their own, as an ASGI request has."""
    sync_caller.set(_call_on_any_thread)
    async with ThreadSensitiveContext() as context:
        try:
            return await value
        finally:
            if context in SyncToAsync.context_to_thread_executor:
                await sync_to_async(connections.close_connections)()


async def _call_on_any_thread(function: Callable[[], Any]) -> Any:
    def call() -> Any:
        connections.lend_connections()
        try:
            return function()
        finally:
            connections.reset_connections()

    return await asyncio.to_thread(call)


def _reuse_caches() -> None:
    """Give a task its thread's cache clients. Django would connect anew in each task's context."""
    if asyncio._get_running_loop() is None:
        kept = vars(_this_thread)
        for alias in caches:
            caches[alias] = kept[alias] if alias in kept else kept.setdefault(alias, caches[alias])


def _find_django_tasks() -> None:
    """Register the tasks that views import, and those that are declared for another backend."""
    from django.tasks import Task as DjangoTask

    from queued.django.task_services import register

    if urls := getattr(settings, "ROOT_URLCONF", None):
        import_module(urls)
    names = (f"{app.name}.{name}" for app in apps.get_app_configs() for name in SERVICE_MODULES)
    for module in filter(None, map(sys.modules.get, names)):
        for value in list(vars(module).values()):
            if issubclass(type(value), DjangoTask):  # isinstance would evaluate a lazy object.
                register(value)
