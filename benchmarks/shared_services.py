"""The services that run in shared workers."""

from benchmarks.handler import handle, handle_async
from queued import service


@service("bench.thread", shared=True)
def on_thread(payload: dict) -> None:
    handle(payload["n"])


@service("bench.async", shared=True)
async def on_loop(payload: dict) -> None:
    await handle_async(payload["n"])
