"""What a small shop does after a sale. The payment provider and the carrier are pretend."""

import asyncio
import time

from queued import current_task, service


@service("shop.charge", max_executions=1)  # at most once: never charge a card twice
def charge(payload: dict) -> dict:
    time.sleep(0.2)
    return {"receipt": f"R-{payload['order']}", "total": payload["total"]}


@service("shop.label", max_executions=5, timeout=30)
class PrintLabel:
    def __init__(self) -> None:
        self.carrier = "parcel-post"  # built once per worker: the place to open a session

    def execute(self, payload: dict) -> str:
        time.sleep(0.1)
        if payload["order"] == 1002 and current_task().number_of_trials == 1:
            raise ConnectionError(f"{self.carrier} did not answer")
        return f"labels/{payload['order']}.pdf"


@service("shop.notify")
async def notify(payload: dict) -> str:
    await asyncio.sleep(0.1)
    return f"told {payload['email']} that order {payload['order']} has shipped"
