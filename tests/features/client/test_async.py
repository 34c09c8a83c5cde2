import asyncio
import inspect

import pytest
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from queued import AsyncQueue, InvalidInput, Queue, TaskFailed, WaitTimeout

DRIVERS = {
    "sqlite": ["aiosqlite"],
    "postgresql": ["asyncpg", "psycopg"],
    "mysql": ["asyncmy", "aiomysql"],
}


def engines(project, **options):
    url = make_url(project.database_url)
    name = url.get_backend_name()
    return [
        create_async_engine(url.set(drivername=f"{name}+{driver}"), **options)
        for driver in DRIVERS[name]
    ]


def test_it_has_every_method_of_queue_as_a_coroutine():
    names = {name for name in dir(Queue) if not name.startswith("_")} - {"from_config", "config"}

    for name in names:
        assert inspect.iscoroutinefunction(getattr(AsyncQueue, name)), name
        ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (AsyncQueue, Queue))
        assert ours.parameters == theirs.parameters


def test_many_coroutines_share_it(project):
    async def main():
        async with AsyncQueue.from_config(project.config_file) as queue:
            ids = await asyncio.gather(*(queue.add("echo", {"n": n}) for n in range(20)))
            return [(await queue.get(task_id)).payload["n"] for task_id in ids]

    assert asyncio.run(main()) == list(range(20))


@pytest.mark.parametrize("kind", ["session", "connection"])
@pytest.mark.parametrize(("ending", "kept"), [("commit", 3), ("rollback", 0)])
def test_tasks_share_the_fate_of_the_callers_transaction(project, kind, ending, kept):
    async def main(engine):
        mine = AsyncSession(engine) if kind == "session" else engine.connect()
        async with AsyncQueue(engine) as queue, mine:
            await queue.cancel(all=True)
            options = {"delay": 5, "priority": 2, "deadline": "2100-01-01T00:00Z", "timeout": 3}
            await queue.add("echo", {"n": 1}, connection=mine, **options)
            await mine.execute(text("INSERT INTO orders VALUES (7)"))
            await queue.add_many([{"model": "echo", **options}, {"model": "e"}], connection=mine)
            await queue.publish("order.placed", {}, connection=mine)
            assert await queue.count(status="Pending") == 0
            await getattr(mine, ending)()
            assert await queue.count(status="Pending") == kept
        await engine.dispose()

    for engine in engines(project):
        asyncio.run(main(engine))


def test_in_autocommit_the_task_is_committed_at_once(project):
    async def main(engine):
        async with AsyncQueue(engine) as queue, engine.connect() as mine:
            assert (await queue.get(await queue.add("echo", connection=mine))).model == "echo"
        await engine.dispose()

    for engine in engines(project, isolation_level="AUTOCOMMIT"):
        asyncio.run(main(engine))


def test_each_client_names_the_other_for_the_wrong_kind_of_connection(project, queue):
    with pytest.raises(InvalidInput, match="AsyncQueue"):
        queue.add("echo", connection=AsyncSession())
    with project.engine.connect() as mine, pytest.raises(InvalidInput, match="to a Queue"):
        asyncio.run(AsyncQueue(project.database_url).add("echo", connection=mine))


def test_wait_leaves_the_loop_free_and_reports_the_end(project):
    async def main():
        async with AsyncQueue(project.database_url) as queue:
            task_id = await queue.add("echo")
            with pytest.raises(WaitTimeout):
                await queue.wait(task_id, timeout="20ms")
            waiting = asyncio.create_task(queue.wait(task_id))
            await queue.cancel(task_id)
            with pytest.raises(TaskFailed, match="cancelled"):
                await waiting

    asyncio.run(main())
