import time
from pathlib import Path

import django

from queued import Fail, current_task
from shop.models import Order


class OutOfStock(Exception):
    pass


if django.VERSION >= (6,):
    from django.tasks import task

    @task
    def add(a, b=0):
        return a + b

    @task
    async def create(item):
        return (await Order.objects.acreate(item=item)).item

    @task(takes_context=True)
    def succeed_on(context, attempt):
        if context.attempt < attempt:
            raise OutOfStock(f"attempt {context.attempt}")
        return [context.task_result.id, len(context.task_result.errors)]

    @task(takes_context=True)
    async def succeed_async_on(context, attempt):
        return succeed_on.func(context, attempt)

    @task
    def return_a_set():
        return {1}

    @task
    def meet(name, other):
        Path(name).touch()
        while not Path(other).exists():
            time.sleep(0.01)

    @task
    def saga():
        total = current_task().call("sum", add, {"a": 1, "b": 2})
        current_task().undo("subtract", add, {"a": -total})
        raise Fail("too late")
