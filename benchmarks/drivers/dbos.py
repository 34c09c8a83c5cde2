"""DBOS, whose tasks are workflows of five steps. The last step is the handler."""

import asyncio
import os

import psycopg
from dbos import DBOS, DBOSClient

from benchmarks.drivers.driver import Driver, main
from benchmarks.handler import handle

STEPS = 5
AT_ONCE = 50
# A worker takes only the workflows of its own version.
VERSION = "1"


@DBOS.step()
def step(number: int, is_last: bool) -> None:
    if is_last:
        handle(number)


@DBOS.workflow(name="flow")
def flow(number: int) -> None:
    for done in range(1, STEPS + 1):
        step(number, done == STEPS)


class Dbos(Driver):
    async def install(self) -> None:
        await asyncio.to_thread(self._launch)
        await asyncio.to_thread(DBOS.destroy)
        with psycopg.connect(self.url) as connection:
            connection.execute(
                "CREATE VIEW workflows AS SELECT 1 AS id, status FROM dbos.workflow_status"
            )
        self.client = DBOSClient(system_database_url=self.url)

    async def add(self, number: int) -> None:
        options = {"workflow_name": "flow", "queue_name": "bench", "app_version": VERSION}
        await self.client.enqueue_async(options, number)

    async def add_many(self, numbers: range) -> None:
        for number in numbers:
            await self.add(number)

    async def work(self) -> None:
        await asyncio.to_thread(self._launch)
        await asyncio.to_thread(
            DBOS.register_queue,
            "bench",
            worker_concurrency=self.concurrency or AT_ONCE,
            polling_interval_sec=0.01,
        )
        await asyncio.Event().wait()

    def _launch(self) -> None:
        """Start DBOS, which must not be done on an event loop's thread."""
        config = {"name": "bench", "system_database_url": self.url, "log_level": "ERROR"}
        # Processes with one executor id would recover each other's workflows.
        DBOS(config=config | {"application_version": VERSION, "executor_id": str(os.getpid())})
        DBOS.launch()


if __name__ == "__main__":
    main(Dbos)
