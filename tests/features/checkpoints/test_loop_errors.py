"""asyncio logs the errors of a workflow's own tasks, but not how queued has ended their run."""

import asyncio

import pytest

from queued import current_task

pytestmark = [pytest.mark.any_database, pytest.mark.usefixtures("no_services_yet")]


@pytest.fixture
def siblings():
    """The asyncio tasks that the workflow has started, and whose results it never reads."""
    return []


@pytest.fixture
def logged_errors(siblings, caplog):
    def logged_errors():
        assert siblings and not any(each.cancelled() for each in siblings)
        for each in siblings:
            each.__del__()  # The garbage collector would do so at some later time.
        return [each.exc_info[0] for each in caplog.records if each.name == "asyncio"]

    return logged_errors


async def in_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        for each in coroutines:
            group.create_task(each)


async def fail():
    raise ValueError("out of paper")


async def fail_when_cancelled():
    try:
        await asyncio.Event().wait()
    finally:
        await fail()


@pytest.mark.parametrize(
    ("sibling", "expected"),
    [
        pytest.param(lambda sleep: sleep, [], id="alone"),
        pytest.param(in_group, [], id="in a group"),
        pytest.param(
            lambda sleep: in_group(fail_when_cancelled(), sleep),
            [BaseExceptionGroup],
            id="beside an error",
        ),
    ],
)
def test_a_stop_is_no_error_of_a_sibling(
    finish, project, siblings, logged_errors, sibling, expected
):
    async def flow():
        task = current_task()
        project.queue.cancel(task.id)
        siblings.append(asyncio.ensure_future(sibling(task.aio.sleep("late", "1h"))))
        await asyncio.wait(siblings)

    assert finish(flow).status == "Cancelled"
    assert logged_errors() == expected


def test_a_suspension_is_no_error_of_a_sibling(finish, siblings, logged_errors):
    async def flow():
        aio = current_task().aio
        try:
            await aio.sleep("pause", "1h")
        finally:
            siblings.append(asyncio.ensure_future(aio.checkpoint("tidy", int)))
            await asyncio.wait(siblings[-1:])

    assert finish(flow).status == "Complete"
    assert logged_errors() == []


def test_a_siblings_own_error_is_logged(finish, siblings, logged_errors):
    async def flow():
        siblings.append(asyncio.ensure_future(fail()))
        await asyncio.wait(siblings)

    assert finish(flow).status == "Complete"
    assert logged_errors() == [ValueError]
