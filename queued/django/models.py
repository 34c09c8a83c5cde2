"""Declares the dashboard's permission, which Django ties to a model."""

from typing import Any

from django.db import models


class _NoRows(models.Manager[Any]):
    """Keeps `dumpdata` from reading a table that does not exist."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class Dashboard(models.Model):
    """Carries the dashboard's permissions. It has no table."""

    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ()
        permissions = (
            ("use_dashboard", "Can see and change tasks in the dashboard"),
            ("view_dashboard", "Can see tasks in the dashboard"),
        )
