"""The services that queued's workers load."""

import random

from benchmarks.handler import handle
from queued import Task, service

# It does not compress, as little real text does at this size.
RESULT = random.Random(0).randbytes(1024).hex()


@service("bench.task")
def task(payload: dict) -> None:
    handle(payload["n"])


@service("bench.result")
def with_result(payload: dict) -> str:
    handle(payload["n"])
    return RESULT


@service("bench.parent")
class Parent:
    """Is number 0 in the trace, so that its children are checked to follow it in order."""

    def run(self, task: Task) -> None:
        handle(0)
        for number in range(1, task.payload["children"] + 1):
            task.add_child("bench.task", {"n": number})

    def child_tasks_completed(self, task: Task) -> None:
        pass
