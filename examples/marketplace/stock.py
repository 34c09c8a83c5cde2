"""Push stock to a marketplace, a hundred rows at a time and in order for each product."""

import os
from dataclasses import asdict, dataclass

import httpx

from queued import Fail, Snooze, service

MARKETPLACE = os.environ.get("MARKETPLACE_URL", "http://127.0.0.1:8097")


@dataclass
class StockUpdate:
    sku: str
    count: int


@service("stock.push", chunk=100, chunk_wait="2s", limit="marketplace", timeout="30s")
def push(updates: list[StockUpdate]) -> list[Fail | None]:
    try:
        response = httpx.post(MARKETPLACE, json=[asdict(update) for update in updates])
    except httpx.ConnectError:
        raise Snooze("1m", limit=True) from None
    if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
        wait = response.headers.get("Retry-After", "")
        raise Snooze(int(wait) if wait.isdecimal() else 60, limit=True)
    problems = response.raise_for_status().json()
    return [Fail(problem) if problem else None for problem in problems]
