"""Awa, with one queue and no order."""

import asyncio
from dataclasses import dataclass

import awa
import uvloop

from benchmarks.drivers.driver import Driver, main
from benchmarks.handler import handle_async

QUEUE = "bench"


@dataclass
class Job:
    number: int


class Awa(Driver):
    async def connect(self) -> None:
        self.client = awa.AsyncClient(f"{self.url}?options=-c%20jit%3Doff")

    async def close(self) -> None:
        await self.client.close()

    async def install(self) -> None:
        await self.client.migrate()
        await self.client.install_queue_storage()

    async def add_many(self, numbers: range) -> None:
        jobs = [Job(number) for number in numbers]
        await self.client.enqueue_many_copy(jobs, opts=[{"queue": QUEUE}] * len(jobs))

    async def work(self) -> None:
        @self.client.task(Job, queue=QUEUE)
        async def run(job: awa.Job) -> None:
            await handle_async(job.args.number)

        await self.client.start([{"name": QUEUE, "max_workers": 4000, "claim_batch_size": 2000}])
        await asyncio.Event().wait()


if __name__ == "__main__":
    main(Awa, uvloop.run)
