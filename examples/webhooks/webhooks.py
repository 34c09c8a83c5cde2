"""Deliver webhooks. Each customer is a category, so its events arrive in order."""

import httpx

from queued import Fail, Snooze, current_task, service


@service("webhook.deliver", shared=True, timeout="30s", max_executions=20)
class Deliver:
    def __init__(self) -> None:
        # It is built once per worker, and all of the worker's tasks use it. The limit equals
        # tasks_per_worker, so that no task waits for a connection.
        self.client = httpx.AsyncClient(timeout=10, limits=httpx.Limits(max_connections=100))

    async def execute(self, payload: dict) -> int:
        # A delivery can repeat after a crash. The id lets the receiver notice that.
        headers = {"Webhook-Id": str(current_task().id)}
        response = await self.client.post(payload["url"], json=payload["event"], headers=headers)
        if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            # This uses no trial, and closes this customer's quota for as long.
            wait = response.headers.get("Retry-After", "")
            raise Snooze(int(wait) if wait.isdecimal() else 60, limit=True)
        if response.status_code == httpx.codes.GONE:
            raise Fail("the customer has removed this endpoint")
        response.raise_for_status()
        return response.status_code
