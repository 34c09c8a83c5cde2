"""An order as a saga: each step is a task, and a failure or a cancel undoes the earlier ones."""

import os
from dataclasses import dataclass
from decimal import Decimal

import httpx

from queued import Fail, current_task, service

PARTNER = os.environ.get("PARTNER_URL", "http://127.0.0.1:8098")
CARRIERS = ("post", "courier")


@dataclass
class Order:
    id: int
    total: Decimal


@dataclass
class Parcel:
    order: int
    carrier: str


@service("shop.fulfil")
def fulfil(order: Order) -> str:
    task = current_task()
    task.undo("release", release_stock, order)
    task.call("reserve", reserve_stock, order)
    task.undo("refund", refund, order)
    task.call("charge", charge, order)
    parcels = [Parcel(order.id, carrier) for carrier in CARRIERS]
    prices = task.call_many(
        "quotes", [{"model": quote, "payload": p, "run_category": p.carrier} for p in parcels]
    )
    task.wait_for(f"packed:{order.id}", timeout="2d")
    cheapest = parcels[prices.index(min(prices))]
    return task.checkpoint("label", ask, "label", order=order.id, carrier=cheapest.carrier)


@service("shop.reserve")
def reserve_stock(order: Order) -> str:
    return ask("reserve", order=order.id)


@service("shop.release")
def release_stock(order: Order) -> str:
    return ask("release", order=order.id)


@service("shop.charge")
def charge(order: Order) -> str:
    return ask("charge", order=order.id, amount=str(order.total))


@service("shop.refund")
def refund(order: Order) -> str:
    """Give back whatever was charged, which may be nothing."""
    return ask("refund", order=order.id)


@service("shop.quote")
def quote(parcel: Parcel) -> Decimal:
    return Decimal(ask("quote", order=parcel.order, carrier=parcel.carrier))


def ask(action: str, **request: object) -> str:
    # A request can repeat after a crash. The key lets the partner notice that.
    headers = {"Idempotency-Key": f"{current_task().id}:{action}"}
    response = httpx.post(f"{PARTNER}/{action}", json=request, headers=headers)
    if response.status_code == httpx.codes.PAYMENT_REQUIRED:
        raise Fail("the card was declined")
    return response.raise_for_status().json()
