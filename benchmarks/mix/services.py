"""The services of the mix."""

import asyncio

from queued import Task, current_task, service


@service("mix.quick")
def quick(payload: dict) -> None:
    pass


@service("mix.limited", limit="partner")
def limited(payload: dict) -> None:
    pass


@service("mix.shared", shared=True)
async def shared(payload: dict) -> None:
    await asyncio.sleep(0.01)


@service("mix.retried", backoff="1s")
def retried(payload: dict) -> None:
    if current_task().number_of_trials == 1:
        raise ConnectionError("the partner does not answer")


@service("mix.tree")
class Tree:
    def run(self, task: Task) -> None:
        for _ in range(3):
            task.add_child("mix.quick")

    def child_tasks_completed(self, task: Task) -> None:
        pass


@service("mix.workflow")
def workflow(payload: dict) -> None:
    task = current_task()
    task.checkpoint("reserve", int)
    task.sleep("pause", 0.5)
    task.checkpoint("confirm", int)
