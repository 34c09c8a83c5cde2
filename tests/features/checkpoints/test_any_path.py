"""Generated workflows have the same effects and result, wherever they are suspended or killed."""

import asyncio
import itertools
import random
from dataclasses import dataclass
from decimal import Decimal

import pytest

from queued import TaskFailed, current_task, service, testing
from queued.processor.inline_executor import InlineExecutor

pytestmark = [pytest.mark.any_database, pytest.mark.usefixtures("no_services_yet")]


@dataclass
class Approved:
    price: Decimal


@dataclass
class Rejected:
    price: Decimal


class Killed(BaseException):
    pass


def generate(choices, depth=2):
    """Return a list of steps. Each is a kind, and the lists of steps that it chooses from."""
    kinds = ["effect", "call"] + [
        "caught",
        "typed",
        "race",
        "signal",
        "loop",
        "failed call",
    ] * depth
    return [
        (
            kind,
            *([] if kind in ("effect", "call") else [generate(choices, depth - 1) for _ in "ab"]),
        )
        for kind in choices.choices(kinds, k=choices.randint(1, 2))
    ]


class Workflow:
    """Runs steps. An outside thing answers otherwise if it is asked again after a later effect."""

    def __init__(self, queue, steps, sleeps):
        self.effects, self._queue, self._steps, self._sleeps = [], queue, steps, sleeps

    async def run(self):
        self._aio, self._id = current_task().aio, current_task().id
        return await self._run_all(self._steps, "")

    async def _run_all(self, steps, path):
        results = []
        for number, (kind, *branches) in enumerate(steps):
            name = f"{path}/{number}"
            results.append(await getattr(self, kind.replace(" ", "_"))(name, *branches))
            if self._sleeps:
                await self._aio.sleep(f"{name} sleep", "1h")
        return results

    def _act(self, name):
        """Note an effect, and tell whether it is repeated after another one."""
        is_late = name in self.effects[:-1]
        if self.effects[-1:] != [name]:  # A kill may come between a call and its commit.
            self.effects.append(name)
        return is_late

    async def _branch(self, name, is_first, first, second):
        name += "a" if is_first else "b"
        await self.effect(name)
        return await self._run_all(first if is_first else second, name)

    async def effect(self, name):
        return await self._aio.checkpoint(name, self._act, name)

    async def call(self, name):
        return str(await self._aio.call(name, "child", {"price": "1.10"}) * 3)

    async def failed_call(self, name, *branches):
        try:
            await self._aio.call(name, "child", {"price": "none"}, max_executions=1)
        except TaskFailed:
            return await self._branch(name, False, *branches)

    async def caught(self, name, *branches):
        def pay():
            if not self._act(name):
                raise ConnectionError

        try:
            await self._aio.checkpoint(name, pay)
        except ConnectionError:
            return await self._branch(name, False, *branches)
        return await self._branch(name, True, *branches)

    async def typed(self, name, *branches):
        def decide() -> Approved | Rejected:
            self._act(name)
            return Rejected(Decimal("1.10"))

        verdict = await self._aio.checkpoint(name, decide)
        return str(verdict.price * 3), await self._branch(
            name, type(verdict) is Approved, *branches
        )

    async def race(self, name, *branches):
        async def slow():
            await asyncio.sleep(0 if f"{name}b" in self.effects else 3600)

        racers = [self._aio.checkpoint(f"{name} slow", slow), self.effect(f"{name} fast")]
        return await self._branch(name, await self._first_wins(racers), *branches)

    async def signal(self, name, *branches):
        signal = f"{self._id}{name}"
        racers = [self._aio.wait_for(signal), self._aio.sleep(name, "1h" if self._sleeps else 0)]
        has_come = await self._first_wins(racers)
        await self._aio.checkpoint(f"{name} send", lambda: self._queue.signal(signal) and None)
        return await self._branch(name, has_come, *branches)

    async def loop(self, name, body, _):
        return [await self._run_all(body, f"{name}.{turn}") for turn in range(2)]

    async def _first_wins(self, racers):
        first, second = map(asyncio.ensure_future, racers)
        try:
            done, _ = await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        finally:
            first.cancel()
        for each in done:
            each.result()
        return first in done


@pytest.mark.parametrize("seed", range(12))
def test_effects_and_result_do_not_depend_on_interruptions(project, monkeypatch, seed):
    steps, queue, ask = generate(random.Random(seed)), project.queue, InlineExecutor.ask
    service("child")(lambda payload: Decimal(payload["price"]))
    current = None

    @service("flow", max_executions=0)
    async def flow():
        return await current.run()

    def finish(*, sleeps=False, kill_every=None, offset=0):
        """Run the workflow, and kill it after one in so many of its writes."""
        nonlocal current
        current, writes, dead = Workflow(queue, steps, sleeps), itertools.count(offset), set()

        def ask_or_die(executor, request):
            trial = executor._running[request.task_id].cycle
            if trial in dead:
                raise Killed
            answer = ask(executor, request)
            if kill_every and hasattr(request, "notes") and next(writes) % kill_every == 0:
                dead.add(trial)
                raise Killed
            return answer

        monkeypatch.setattr(InlineExecutor, "ask", ask_or_die)
        task_id = queue.add(flow)
        with project._forgetting_imports():
            testing.drain(queue, raise_errors=False)
        task = queue.get(task_id)
        children = len(queue.list(parent=task_id, limit=None))
        return task.status, task.result, current.effects, children

    monkeypatch.setattr(testing, "_MAX_STARTS", 1000)
    straight = finish()
    assert straight[0] == "Complete"
    assert len(straight[2]) == len(set(straight[2]))
    assert finish(sleeps=True) == straight
    for offset in range(3):
        assert finish(kill_every=3, offset=offset) == straight
