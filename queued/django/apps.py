"""Hooks queued into Django's start-up: `migrate` creates its tables, and `flush` empties them."""

import contextlib
import sys
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.core.management.base import CommandError
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_migrate
from django.utils.module_loading import autodiscover_modules

from queued.django.checks import check_project
from queued.django.host import DjangoHost
from queued.django.settings import SERVICE_MODULES, database_alias, read_config, wait_for_write_lock
from queued.errors import ConfigError, QueuedError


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
            from queued.client.queue import producer_of
            from queued.django.client import queue
            from queued.store import schema

            flush_models(statements)
            producer_of(queue).database.write(schema.clear)

        operations.execute_sql_flush = flush
