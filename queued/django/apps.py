"""Hooks queued into Django's start-up.

`migrate` creates its tables, `flush` empties them, and `check` finds the usual mistakes.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any

import django
from django.apps import AppConfig, apps
from django.conf import settings
from django.core import checks
from django.core.checks import CheckMessage, Error, Warning
from django.core.management.base import CommandError
from django.db import connections
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_migrate
from django.urls import get_resolver
from django.utils.module_loading import autodiscover_modules

from queued.django.host import DjangoHost
from queued.django.settings import SERVICE_MODULES, database_alias, read_config, wait_for_write_lock
from queued.errors import ConfigError, QueuedError, suggest
from queued.parsing.patterns import entry_for
from queued.services.registry import declared_services, with_entry_points
from queued.store.backends import django_databases

if TYPE_CHECKING:
    from queued.config import Config


class QueuedConfig(AppConfig):
    """Imports each app's services, and takes part in `migrate`, `flush` and `check`."""

    name = "queued.django"
    label = "queued"
    verbose_name = "Queue"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        wait_for_write_lock()
        # Before the migrations, so that one of them can add tasks.
        pre_migrate.connect(create_or_upgrade, sender=self)
        connection_created.connect(include_in_flush)
        checks.register(check_project, "queued")
        autodiscover_modules(*SERVICE_MODULES)


def create_or_upgrade(*, using: str, verbosity: int = 1, **given: Any) -> None:
    """Bring the tables up to date. It receives the signal `pre_migrate`."""
    try:
        report = _create_or_upgrade(using) if using == database_alias() else None
    except QueuedError as error:
        raise CommandError(str(error)) from None
    if report and verbosity:
        (given.get("stdout") or sys.stdout).write(f"{report}\n")


def _create_or_upgrade(alias: str) -> str | None:
    from queued.store import schema
    from queued.store.database import Database
    from queued.store.external.hosted_database import BorrowedDatabase
    from queued.store.tables import CURRENT_VERSION

    config = read_config()
    database: Database = BorrowedDatabase(DjangoHost(alias), config.url, config.schema_name)
    with database.session() as session:
        version = schema.stored_version(database, session)
    if version == CURRENT_VERSION:
        return None
    if database.backend.capabilities.is_file:
        # On Django's connection, since the database may be in memory. Ours would also turn the
        # write-ahead log on, which Django leaves out when it copies a file for parallel tests.
        with database.transaction() as session:
            schema.ensure_tables_within(database, session)
    else:
        database = Database(config.url, config.schema_name, notify=False)
    with contextlib.closing(database):
        schema.ensure_tables(database)
    return f"{'Upgraded' if version else 'Created'} queued's tables."


def include_in_flush(*, connection: Any, **_: object) -> None:
    """Make a flush, which is how a TransactionTestCase ends, empty queued's tables too.

    It receives the signal `connection_created`. A flush has no signal of its own: it may send
    `post_migrate`, but so do migrations and other code.
    """
    operations = connection.ops
    with contextlib.suppress(ConfigError):  # A system check reports it.
        if connection.alias != database_alias() or "execute_sql_flush" in vars(operations):
            return
        flush_models = operations.execute_sql_flush

        def flush(statements: list[str]) -> None:
            from queued.client.base import producer_of
            from queued.django.client import queue
            from queued.store import schema

            flush_models(statements)
            producer_of(queue).database.write(schema.clear)

        operations.execute_sql_flush = flush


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
    for model in sorted(name for name in named if entry_for(known, name) is None):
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
