"""Hooks queued into Django's start-up."""

from django.apps import AppConfig
from django.core import checks
from django.db.backends.signals import connection_created
from django.db.models.signals import pre_migrate
from django.utils.module_loading import autodiscover_modules

from queued.django import tables
from queued.django.checks import check_project
from queued.django.settings import SERVICE_MODULES, wait_for_write_lock


class QueuedConfig(AppConfig):
    """Imports each app's services, and takes part in `migrate`, `flush` and `check`."""

    name = "queued.django"
    label = "queued"
    verbose_name = "Queue"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        wait_for_write_lock()
        # Before the migrations, so that one of them can add tasks.
        pre_migrate.connect(tables.create_or_upgrade, sender=self)
        connection_created.connect(tables.include_in_flush)
        checks.register(check_project, "queued")
        autodiscover_modules(*SERVICE_MODULES)
