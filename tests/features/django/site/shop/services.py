import asyncio
import contextlib
import os
import signal

from django.db import IntegrityError, connection, transaction
from sqlalchemy import text

from queued import current_task, service
from queued.django import queue
from shop.models import Order


@service("create")
def create(payload: dict):
    return Order.objects.create(item=payload["item"]).item


@service("count", max_executions=1)
def count():
    return Order.objects.count()


@service("count.async", max_executions=1)
async def count_async():
    current_task().progress(1, 1)
    return await Order.objects.acount()


@service("count.checkpoint", max_executions=1)
async def count_in_a_checkpoint():
    return await current_task().aio.checkpoint("count", count)


service("count.shared", max_executions=1, shared=True)(count)
service("count.async.shared", max_executions=1, shared=True)(count_async)


@service("parent")
def parent():
    for item in "ab":
        current_task().add_child("create", {"item": item})


@service("process")
def process():
    task = current_task()
    task.checkpoint("create", create, {"item": "once"})
    task.sleep("a while", "1h")
    return task.wait_for("paid")


@service("process.async")
async def process_async():
    task = current_task()
    await asyncio.gather(*(task.aio.checkpoint(item, create, {"item": item}) for item in "abc"))
    await task.aio.sleep("a while", "1h")
    return await task.aio.checkpoint("count", Order.objects.acount)


@service("atomic", transactional=True, max_executions=2)
def atomic(payload: dict):
    """Writes in three ways, and then ends its first trial as the payload says."""
    task, item, ending = current_task(), payload["item"], payload.get("first")
    Order.objects.create(item=item)
    task.connection.execute(text("INSERT INTO shop_order (item) VALUES (:i)"), {"i": f"{item} sql"})
    queue.add("count", delay="1h", run_category=item)
    if ending == "callback":
        transaction.on_commit(lambda: 1 / 0)
    elif task.number_of_trials == 1 and ending == "raise":
        raise ValueError("first trial")
    elif task.number_of_trials == 1 and ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif task.number_of_trials == 1 and ending == "swallow":
        with contextlib.suppress(IntegrityError):
            Order.objects.create(item=item)
    elif task.number_of_trials == 1 and ending == "commit":
        task.connection.commit()
    return task.number_of_trials


@service("atomic.async", transactional=True, max_executions=2)
async def atomic_async(payload: dict):
    await Order.objects.acreate(item=payload["item"])
    if current_task().number_of_trials == 1:
        raise ValueError("first trial")


@service("isolation", transactional=True, isolation_level="serializable")
def isolation():
    with connection.cursor() as cursor:
        cursor.execute("SHOW transaction_isolation")
        return cursor.fetchone()[0]


@service("in_atomic")
def in_atomic():
    with transaction.atomic():
        current_task().checkpoint("create", create, {"item": "lost"})
        current_task().sleep("pause", 0.01)
