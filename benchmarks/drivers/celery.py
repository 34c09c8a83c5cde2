"""Celery on RabbitMQ, with durable messages that are acknowledged late. It stores no outcome."""

import os

from celery import Celery

from benchmarks.drivers.driver import Driver, main
from benchmarks.handler import handle

app = Celery(broker=os.environ["BENCH_BROKER"])
app.conf.update(task_acks_late=True, task_ignore_result=True, worker_enable_remote_control=False)
task = app.task(name="task")(handle)


class CeleryDriver(Driver):
    async def install(self) -> None:
        app.control.purge()

    async def add_many(self, numbers: range) -> None:
        with app.producer_or_acquire() as producer:
            for number in numbers:
                task.apply_async([number], producer=producer)


if __name__ == "__main__":
    main(CeleryDriver)
