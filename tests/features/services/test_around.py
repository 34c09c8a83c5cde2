"""The around_task hook, sync or async, around a step that is sync or async."""

import asyncio
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar

import pytest

from queued import ConfigError
from queued.services import around as hooks
from queued.services.loop import await_if_needed

span = ContextVar("span", default=None)


def around(manager, call):
    return hooks.around(manager, call, await_if_needed)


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

    def test_the_hook_sees_the_steps_variables(self, hook, step):
        class Seen(list):
            def append(self, error):
                super().append(span.get())

        def fail():
            span.set("changed")
            raise ValueError

        seen = Seen()
        with pytest.raises(ValueError):
            around(hook(seen), step(fail))

        # An asyncio task cannot change the variables of the thread that waits for it.
        assert seen == ["open" if (hook, step) == (sync_hook, async_step) else "changed"]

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


def test_a_step_does_not_run_or_succeed_if_its_task_is_cancelled_while_the_hook_enters():
    waiters, started = [], []

    @asynccontextmanager
    async def stubborn():
        waiters[-1].cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        yield

    async def noting_waiter(result):
        waiters.append(asyncio.current_task())
        return await hooks.resolved(result)

    def wait_for(result):
        return await_if_needed(noting_waiter(result))

    with pytest.raises(asyncio.CancelledError):
        hooks.around(stubborn(), lambda: started.append(1), wait_for)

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
