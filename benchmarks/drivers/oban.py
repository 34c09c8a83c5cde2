"""Oban's open-source edition. Order takes a queue per category, and holds in one process only."""

import asyncio

import uvloop
from oban import Job, schema, worker
from oban import Oban as App

from benchmarks.drivers.driver import Driver, main
from benchmarks.handler import handle_async


@worker()
class Task:
    async def process(self, job: Job) -> None:
        await handle_async(job.args["n"])


class Oban(Driver):
    async def connect(self) -> None:
        self.pool = await App.create_pool(self.url)
        self.app = App(pool=self.pool)

    async def close(self) -> None:
        await self.pool.close()

    async def install(self) -> None:
        await schema.install(self.pool)

    async def add(self, number: int) -> None:
        await self.app.enqueue(self._job(number))

    async def add_many(self, numbers: range) -> None:
        await self.app.enqueue_many([self._job(number) for number in numbers])

    async def work(self) -> None:
        limit = self.concurrency or (1 if self.ordered else 1000)
        async with App(pool=self.pool, queues=dict.fromkeys(self.category_names, limit)):
            await asyncio.Event().wait()

    def _job(self, number: int) -> Job:
        return Task.new({"n": number}, queue=self.category(number))


if __name__ == "__main__":
    main(Oban, uvloop.run)
