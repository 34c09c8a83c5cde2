"""The task that every system runs. It imports little, as the workers' memory is measured."""

import os
import struct
import time

RECORD = struct.Struct("qdd")  # task number, start, end

# One append per task: the file's order is the order in which tasks ended, across processes.
_trace = os.open(os.environ.get("BENCH_TRACE", os.devnull), os.O_WRONLY | os.O_APPEND)
_sleep = float(os.environ.get("BENCH_SLEEP", 0))


def handle(number: int) -> None:
    start = time.monotonic()
    if _sleep:
        time.sleep(_sleep)
    os.write(_trace, RECORD.pack(number, start, time.monotonic()))


async def handle_async(number: int) -> None:
    start = time.monotonic()
    if _sleep:
        import asyncio

        await asyncio.sleep(_sleep)
    os.write(_trace, RECORD.pack(number, start, time.monotonic()))


def handle_chunk(numbers: list[int]) -> None:
    """Trace the tasks of one call, all with the same instant."""
    now = time.monotonic()
    os.write(_trace, b"".join(RECORD.pack(number, now, now) for number in numbers))
