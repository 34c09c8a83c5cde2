"""The task that both backends run."""

import os

from django.tasks import task

from benchmarks.django_site.models import Entry
from benchmarks.handler import handle

_WRITES = bool(os.environ.get("BENCH_WRITES"))


@task
def record(number: int) -> None:
    if _WRITES:
        Entry.objects.create(number=number)
    handle(number)
