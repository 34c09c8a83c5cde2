"""`retry` and `cancel` with `connection=`."""

import asyncio
import contextlib

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from queued import AsyncQueue
from tests.features.client.test_async import engines


@pytest.mark.parametrize("kind", ["sqlalchemy", "driver"])
def test_they_share_the_fate_of_the_callers_transaction(project, queue, kind):
    task_id = queue.add("echo", run_category="order:7", unique_key="label:7")
    opened = project.engine.connect() if kind == "sqlalchemy" else project.engine.raw_connection()
    mine = opened if kind == "sqlalchemy" else opened.driver_connection

    with contextlib.closing(opened):
        for change, before, after in [
            (queue.cancel, "Pending", "Cancelled"),
            (queue.retry, "Cancelled", "Pending"),
        ]:
            for end, status in (mine.rollback, before), (mine.commit, after):
                assert change(category="order:*", status=before, connection=mine).ids == [task_id]
                assert queue.get(task_id).status == before
                end()
                assert queue.get(task_id).status == status

        added = queue.add("echo", connection=mine)
        assert queue.cancel(added, connection=mine).ids == [added]
        assert queue.cancel(error="NO SUCH TEXT", connection=mine).ids == []


def test_they_work_on_async_connections(project, queue):
    async def main(engine):
        parent = queue.add("echo", run_category="order:7")
        child = queue.add("echo")
        project.sql(f"UPDATE queue SET parent_id = {parent}, root_id = {parent} WHERE id = {child}")
        project.sql(
            "UPDATE queue SET status = 'Processing', step = 'waiting', executed = true"
            f" WHERE id = {parent}"
        )
        async with AsyncQueue(engine) as ours, AsyncSession(engine) as mine:
            await ours.cancel(child, connection=mine)
            await mine.rollback()
            changes = await ours.cancel(category="order:*", since="1h", connection=mine)
            await mine.commit()
            assert (changes.ids, queue.get(child).status) == ([parent], "Cancelled")
            await ours.retry(parent, connection=mine)
            await mine.commit()
            assert queue.get(child).status == "Pending"
            await ours.cancel(parent)
        await engine.dispose()

    for engine in engines(project):
        asyncio.run(main(engine))
