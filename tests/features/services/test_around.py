"""The around_task hook, sync or async, around a step that is sync or async."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import pytest

from queued import ConfigError
from queued.services.around import around
from queued.services.loop import await_if_needed

span = ContextVar("span", default=None)


@contextmanager
def sync_hook(seen):
    token = span.set("open")
    try:
        yield
    except BaseException as error:
        seen.append(error)  # and swallows it
    finally:
        span.reset(token)


@asynccontextmanager
async def async_hook(seen):
    await asyncio.sleep(0)
    with sync_hook(seen):
        yield
    await asyncio.sleep(0)


def sync_step(work):
    # A sync step is outside the loop, so it may start one of its own.
    return lambda: asyncio.run(asyncio.sleep(0)) or work()


def async_step(work):
    async def step():
        await asyncio.sleep(0)
        return work()

    return step


@pytest.mark.parametrize("step", [sync_step, async_step])
@pytest.mark.parametrize("hook", [sync_hook, async_hook])
class TestEveryPairing:
    def test_the_step_sees_the_hooks_variables(self, hook, step):
        assert around(hook([]), step(span.get)) == "open"
        assert span.get() is None

    @pytest.mark.parametrize("error", [ValueError(), SystemExit(0), asyncio.CancelledError()])
    def test_the_hook_sees_a_failure_but_cannot_hide_it(self, hook, step, error):
        def fail():
            raise error

        seen = []
        with pytest.raises(type(error)):
            around(hook(seen), step(fail))

        assert seen == [error]


def test_a_step_does_not_run_if_its_async_hook_fails_to_enter():
    @asynccontextmanager
    async def broken():
        raise ConnectionError
        yield

    started = []
    with pytest.raises(ConnectionError):
        around(broken(), lambda: started.append(1))

    assert started == []


def test_an_async_hook_shares_its_asyncio_task_with_the_step():
    @asynccontextmanager
    async def limited():
        async with asyncio.timeout(0.01):
            yield

    with pytest.raises(TimeoutError):
        around(limited(), asyncio.Event().wait)


def test_a_hook_that_returns_no_context_manager_is_told_so():
    with pytest.raises(ConfigError, match="returned NoneType, not a context manager"):
        around(None, list)


def test_a_step_that_stops_the_loop_does_not_resume_during_the_next():
    resumed = []

    async def stopper():
        asyncio.get_running_loop().stop()
        for _ in range(3):
            await asyncio.sleep(0)
        resumed.append(True)

    async def neighbour():
        for _ in range(10):
            await asyncio.sleep(0)

    await_if_needed(stopper())
    assert resumed.pop()
    await_if_needed(neighbour())

    assert resumed == []
