"""PGQueuer. It has no keys, so order takes an entrypoint per category, limited to one job."""

import asyncpg
import uvloop
from pgqueuer import PgQueuer
from pgqueuer.db import AsyncpgDriver
from pgqueuer.models import Job
from pgqueuer.queries import Queries

from benchmarks.drivers.driver import Driver, main
from benchmarks.handler import handle_async


async def task(job: Job) -> None:
    await handle_async(int(job.payload))


async def failing_task(job: Job) -> None:
    await task(job)
    raise KeyError(int(job.payload))


class PGQueuer(Driver):
    async def connect(self) -> None:
        # PostgreSQL's JIT slows its dequeue query badly.
        self.connection = await asyncpg.connect(self.url, server_settings={"jit": "off"})
        self.queries = Queries(AsyncpgDriver(self.connection))

    async def close(self) -> None:
        await self.connection.close()

    async def install(self) -> None:
        await self.queries.install()

    async def add(self, number: int) -> None:
        await self.queries.enqueue(self.category(number), b"%d" % number)

    async def add_many(self, numbers: range) -> None:
        entrypoints = [self.category(number) for number in numbers]
        payloads = [b"%d" % number for number in numbers]
        await self.queries.enqueue(entrypoints, payloads, [0] * len(numbers))

    async def work(self) -> None:
        app = PgQueuer(AsyncpgDriver(self.connection))
        handler = failing_task if self.fails else task
        for name in self.category_names:
            app.entrypoint(name, concurrency_limit=1 if self.ordered else 0)(handler)
        await app.run(batch_size=self.concurrency or (self.categories if self.ordered else 1000))


if __name__ == "__main__":
    main(PGQueuer, uvloop.run)
