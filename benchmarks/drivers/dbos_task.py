"""DBOS as a plain queue: each task is an async workflow with no steps."""

from dbos import DBOS

from benchmarks.drivers.dbos import VERSION, Dbos
from benchmarks.drivers.driver import main
from benchmarks.handler import handle_async

DBOS.workflow(name="task")(handle_async)


class DbosTask(Dbos):
    async def add(self, number: int) -> None:
        options = {"workflow_name": "task", "queue_name": "bench", "app_version": VERSION}
        await self.client.enqueue_async(options, number)


if __name__ == "__main__":
    main(DbosTask)
