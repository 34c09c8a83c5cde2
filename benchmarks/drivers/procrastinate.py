"""Procrastinate. Order takes a lock per category."""

import logging

import uvloop
from procrastinate import App, PsycopgConnector
from procrastinate.jobs import Job

from benchmarks.drivers.driver import Driver, main
from benchmarks.handler import handle_async


class Procrastinate(Driver):
    async def connect(self) -> None:
        logging.getLogger("procrastinate").setLevel(logging.ERROR)
        self.app = App(connector=PsycopgConnector(conninfo=self.url))
        self.app.task(name="task")(handle_async)
        await self.app.open_async()

    async def close(self) -> None:
        await self.app.close_async()

    async def install(self) -> None:
        await self.app.schema_manager.apply_schema_async()

    async def add(self, number: int) -> None:
        await self.app.job_manager.defer_job_async(self._job(number))

    async def add_many(self, numbers: range) -> None:
        await self.app.job_manager.batch_defer_jobs_async([self._job(n) for n in numbers])

    async def work(self) -> None:
        best = min(self.categories, 8) if self.ordered else 8
        await self.app.run_worker_async(concurrency=self.concurrency or best)

    def _job(self, number: int) -> Job:
        return Job(
            queue="default",
            task_name="task",
            task_kwargs={"number": number},
            lock=self.category(number) if self.ordered else None,
            queueing_lock=None,
        )


if __name__ == "__main__":
    main(Procrastinate, uvloop.run)
