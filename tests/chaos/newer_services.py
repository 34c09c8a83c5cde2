"""The services for what the release lacks: shared workers, checkpoints, debouncing and ticks."""

import asyncio
import time

from queued import current_task, service
from tests.chaos import journal, processes
from tests.chaos.services import BEAT, act, begin, finish, witnessed


@service("awaiting", shared=True)
async def awaiting(payload):
    task = current_task()
    with witnessed(task) as start:
        if payload.get("blocks_loop"):
            return act(task, start)
        until = begin(task)
        while time.monotonic() < until:
            await asyncio.sleep(BEAT)
            journal.write("beat", *start)
        return finish(task)


@service("process")
def process():
    return processes.run(current_task())


@service("process.thread", shared=True)
def process_on_thread():
    return processes.run(current_task())


@service("process.async", shared=True)
async def process_on_loop():
    return await processes.run_async(current_task())


@service("debounced")
def debounced(payload):
    time.sleep(0.03)
    journal.write("debounce", "ran", payload["key"], payload["version"], current_task().id)


@service("tick")
def tick(payload):
    pass
