"""The task that both backends run."""

from django.tasks import task

from benchmarks.handler import handle


@task
def record(number: int) -> None:
    handle(number)
