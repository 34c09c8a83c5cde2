"""What a step returned or raised decides its outcome."""

import asyncio

import pytest

from queued import Fail, Snooze, current_task, testing
from queued.services.outcomes import failure
from queued.services.runner import ReturnedFalse


def test_false_from_an_async_run_is_a_failure():
    class Import:
        async def run(self, task):
            return current_task() is not task

    with pytest.raises(ReturnedFalse):
        testing.run(Import)


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        ([Snooze(1)], Snooze),
        ([Snooze(1), Fail()], Fail),
        ([ExceptionGroup("nested", [Fail()])], Fail),
        ([Fail(), ConnectionError()], ExceptionGroup),
    ],
)
def test_fail_and_snooze_steer_from_inside_a_task_group(raised, seen):
    async def throw(error):
        raise error

    async def fan_out(payload):
        async with asyncio.TaskGroup() as group:
            for error in raised:
                group.create_task(throw(error))

    with pytest.raises(seen):
        testing.run(fan_out)


def test_an_error_that_cannot_be_printed_is_still_reported():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    assert failure(Unprintable(), 0).error_type == "Unprintable"


def test_an_error_without_a_message_says_so_before_its_traceback():
    with pytest.raises(TimeoutError) as caught:
        raise TimeoutError

    assert failure(caught.value, 0).error.startswith("(no message)\n\nTraceback")
