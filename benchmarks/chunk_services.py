"""The services that take their tasks in chunks."""

import time

from sqlalchemy import text

from benchmarks.handler import handle, handle_chunk
from queued import current_task, service

INSERT = text("INSERT INTO ledger (n) SELECT unnest(CAST(:numbers AS integer[]))")


@service("bench.ledger", chunk=500, transactional=True)
def ledger(payloads: list[dict]) -> None:
    numbers = [payload["n"] for payload in payloads]
    current_task().connection.execute(INSERT, {"numbers": numbers})
    handle_chunk(numbers)


@service("bench.bulk", chunk=100)
def bulk(payloads: list[dict]) -> None:
    time.sleep(0.1)
    handle_chunk([payload["n"] for payload in payloads])


@service("bench.picky", chunk=100, backoff="10ms")
def picky(payloads: list[dict]) -> None:
    """Raises for a chunk that has the task 50. Only its calls are traced."""
    handle(len(payloads))
    if any(payload["n"] == 50 for payload in payloads):
        raise ValueError("one of these is bad")
