"""DBOS, whose tasks are workflows that call three child workflows in turn."""

from dbos import DBOS

from benchmarks.drivers.dbos import VERSION, Dbos
from benchmarks.drivers.driver import main
from benchmarks.handler import handle


@DBOS.workflow(name="child")
def child(step: int) -> int:
    return step


@DBOS.workflow(name="caller")
def caller(number: int) -> list[int]:
    results = [child(step) for step in range(3)]
    handle(number)
    return results


class DbosCalls(Dbos):
    async def add(self, number: int) -> None:
        options = {"workflow_name": "caller", "queue_name": "bench", "app_version": VERSION}
        await self.client.enqueue_async(options, number)


if __name__ == "__main__":
    main(DbosCalls)
