"""The actions that every system is put through: `python -m benchmarks.drivers.NAME JSON`.

Standard library only, as this runs in the peers' environments.
"""

import asyncio
import json
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from benchmarks.handler import RECORD

Runner = Callable[[Coroutine[Any, Any, Any]], Any]


@dataclass
class Driver:
    url: str
    categories: int = 1
    ordered: bool = False
    concurrency: int | None = None  # None: the system's best for no-op tasks
    fails: bool = False  # only PGQueuer's driver heeds it

    def category(self, number: int) -> str:
        return f"k{number % self.categories}"

    @property
    def category_names(self) -> list[str]:
        return [self.category(number) for number in range(self.categories)]

    async def connect(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def install(self) -> None:
        """Create the tables, unless connecting has."""

    async def add(self, number: int) -> None:
        raise NotImplementedError

    async def add_many(self, numbers: range) -> None:
        raise NotImplementedError

    async def work(self) -> None:
        """Run tasks until killed."""
        raise NotImplementedError


async def work(driver: Driver) -> None:
    await driver.work()


async def load(driver: Driver, numbers: range, per_call: int = 1000) -> None:
    if per_call == 1:
        for number in numbers:
            await driver.add(number)
    else:
        for first in range(0, len(numbers), per_call):
            await driver.add_many(numbers[first : first + per_call])


async def fill(driver: Driver, tasks: int) -> None:
    await driver.install()
    await load(driver, range(tasks))


async def ping(driver: Driver, seconds: float, gap: float) -> list[float]:
    """Add tasks one by one to a queue that has gone idle, and return when each was sent."""
    sent: list[float] = []
    pauses = random.Random(0)  # uneven, so as not to fall in step with a polling worker

    async def send() -> None:
        sent.append(time.monotonic())
        await driver.add(len(sent) - 1)
        while os.path.getsize(os.environ["BENCH_TRACE"]) < len(sent) * RECORD.size:
            if time.monotonic() > sent[-1] + 60:
                raise TimeoutError("no worker took the task")
            await asyncio.sleep(0.01)

    await send()  # waits for the workers to start
    await asyncio.sleep(0.5)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        await asyncio.sleep(gap * pauses.uniform(0.5, 1.5))
        await send()
    return sent


def produce(driver: Driver, run: Runner, producers: int, each: int, per_call: int) -> float:
    """Tasks added per second by processes that start together, after one untimed call each."""
    context = multiprocessing.get_context("fork")
    ready, spans = context.Barrier(producers), context.SimpleQueue()

    async def timed(driver: Driver) -> None:
        await load(driver, range(per_call), per_call)
        ready.wait(timeout=60)
        start = time.monotonic()
        await load(driver, range(each), per_call)
        spans.put((start, time.monotonic()))

    processes = [
        context.Process(target=lambda: run(connected(driver, timed))) for _ in range(producers)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a producer failed")
    starts, ends = zip(*(spans.get() for _ in processes), strict=True)
    return producers * each / (max(ends) - min(starts))


async def connected(driver: Driver, action: Callable[..., Any], **arguments: Any) -> Any:
    await driver.connect()
    try:
        return await action(driver, **arguments)
    finally:
        await driver.close()


def main(kind: type[Driver], run: Runner = asyncio.run) -> None:
    request = json.loads(sys.argv[1])
    driver, arguments = kind(**request["driver"]), request["arguments"]
    if request["action"] == "produce":
        answer = produce(driver, run, **arguments)
    else:
        action = {"fill": fill, "work": work, "ping": ping}[request["action"]]
        answer = run(connected(driver, action, **arguments))
    print(json.dumps(answer))
