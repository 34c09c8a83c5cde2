"""Finds the usual mistakes in a project's set-up, as Django's system checks."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING

import django
from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.db import connections
from django.urls import get_resolver

from queued.django.settings import database_alias, read_config
from queued.errors import QueuedError, suggest
from queued.services.registry import declared_services, with_entry_points
from queued.store.backends import django_databases

if TYPE_CHECKING:
    from queued.config import Config


def check_project(**_: object) -> list[CheckMessage]:
    try:
        config = read_config()
    except QueuedError as error:
        return [Error(line, id="queued.E001") for line in str(error).splitlines()]
    # This goes first, since the views that it imports may declare services.
    found = list(_dashboard())
    return [*found, *_services(config), *_task_backends(), *_write_lock(), *_files(config)]


def _services(config: Config) -> Iterator[CheckMessage]:
    """Check what is loaded already. `imports` are left out, since they may need `worker_start`."""
    declared = declared_services()
    for model, service in declared.items():
        try:
            if model not in config.services:  # Its arguments may be in there.
                service.check()
        except QueuedError as error:
            yield Error(str(error), id="queued.E002")
    try:
        rules = config.rules({model: service.options for model, service in declared.items()})
    except QueuedError as error:
        yield Error(str(error), id="queued.E002")
        return
    named = dict.fromkeys(rules.failure_handlers(), "on_failure")
    named |= {each.model: f'The schedule "{name}"' for name, each in config.schedules.items()}
    named |= dict.fromkeys(config.services, 'QUEUED["services"]')
    known = {*declared, *(name for name, s in config.services.items() if s.target or s.command)}
    if config.imports or named.keys() <= known:
        return
    known |= with_entry_points(config.service_sources()).entry_points.keys()
    for model in sorted(named.keys() - known):
        yield Warning(
            f'{named[model]} names "{model}", which is not a service{suggest(model, known) or "."}',
            "Declare it in an app's tasks.py or services.py, or name its module in "
            'QUEUED["imports"].',
            id="queued.W001",
        )


def _task_backends() -> Iterator[CheckMessage]:
    paths = [entry.get("BACKEND") for entry in getattr(settings, "TASKS", {}).values()]
    if django.VERSION < (6,) and "queued.django.Backend" in paths:
        hint = "Upgrade Django, or remove it from TASKS and use @service."
        yield Error("queued.django.Backend needs Django 6.", hint, id="queued.E004")


def _dashboard() -> Iterator[CheckMessage]:
    if not getattr(settings, "ROOT_URLCONF", None) or "queued" not in get_resolver().app_dict:
        return
    try:
        import_module("queued.web")
    except QueuedError as error:
        yield Error(str(error), id="queued.E003")
    if not apps.is_installed("django.contrib.auth"):
        hint = 'Add "django.contrib.auth" to INSTALLED_APPS, and its middleware to MIDDLEWARE.'
        yield Error("The dashboard needs Django's users.", hint, id="queued.E003")


def _write_lock() -> Iterator[CheckMessage]:
    connection = connections[database_alias()]
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
    if django_databases.is_file(connection) and mode.upper() == "DEFERRED":
        yield Warning(
            'A transaction that reads and then writes fails with "database is locked" whenever '
            "a processor writes in between.",
            f'Remove "transaction_mode" from DATABASES["{connection.alias}"]["OPTIONS"].',
            id="queued.W002",
        )


def _files(config: Config) -> Iterator[CheckMessage]:
    if (config.folder / "queued.toml").exists():
        yield Warning(
            "`manage.py queue` and queued.django.queue do not read queued.toml.",
            "Move its keys to the setting QUEUED, and delete it.",
            id="queued.W003",
        )
