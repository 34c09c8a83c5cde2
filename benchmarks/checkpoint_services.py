"""The services that use checkpoints, sleeps and signals."""

import time

from benchmarks.handler import handle, handle_async
from queued import Fail, current_task, service


def _nothing() -> None:
    pass


async def _nothing_async() -> None:
    pass


@service("bench.steps", shared=True)
def steps(payload: dict) -> None:
    task = current_task()
    for step in range(4):
        task.checkpoint(f"step {step}", _nothing)
    task.checkpoint("last", handle, payload["n"])


@service("bench.steps_async", shared=True)
async def steps_async(payload: dict) -> None:
    aio = current_task().aio
    for step in range(4):
        await aio.checkpoint(f"step {step}", _nothing_async)
    await aio.checkpoint("last", handle_async, payload["n"])


@service("bench.signalled")
def signalled(payload: dict) -> None:
    current_task().wait_for(f"go:{payload['n']}")
    handle(payload["n"])


@service("bench.long")
def long(payload: dict) -> dict:
    """Returns the seconds that its checkpoints took to record, and then to skip."""
    task, began = current_task(), time.monotonic()
    for step in range(payload["checkpoints"]):
        task.checkpoint(f"step {step}", _nothing)
    seconds = time.monotonic() - began
    first = task.checkpoint("seconds", float, seconds)
    task.sleep("pause", 0.05)
    return {"first": first, "resumed": seconds}


@service("bench.child", shared=True)
async def child(payload: dict) -> int:
    return payload["step"]


@service("bench.caller", shared=True)
async def caller(payload: dict) -> list[int]:
    aio = current_task().aio
    results = [await aio.call(f"call {step}", "bench.child", {"step": step}) for step in range(3)]
    await handle_async(payload["n"])
    return results


@service("bench.many")
def many(payload: dict) -> float:
    """Returns the seconds from its first start until it has the results. Each run is traced."""
    task = current_task()
    handle(0)
    began = task.checkpoint("began", time.time)
    children = [{"model": "bench.leaf", "payload": {"step": n}} for n in range(payload["children"])]
    if task.call_many("all", children) != list(range(len(children))):
        raise Fail("the results are out of order")
    return time.time() - began


@service("bench.leaf")
def leaf(payload: dict) -> int:
    return payload["step"]
