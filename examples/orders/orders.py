"""An order from payment to review request, as one task. The shop's partners are pretend."""

from dataclasses import dataclass
from decimal import Decimal

from queued import WaitTimeout, current_task, service


@dataclass
class Order:
    id: int
    total: Decimal


@dataclass
class Charge:
    reference: str
    amount: Decimal


@service("shop.fulfil")
def fulfil(order: Order) -> str:
    task = current_task()
    charge = task.checkpoint("charge", charge_card, order.id, amount=order.total)
    try:
        task.wait_for(f"paid:{order.id}", timeout="6h")
    except WaitTimeout:
        task.checkpoint("void", void, charge)
        return "unpaid"
    task.checkpoint("ship", ship, order.id)
    task.sleep("before review", "3d")
    task.checkpoint("ask", ask_for_review, order.id)
    return "shipped"


def charge_card(order_id: int, amount: Decimal) -> Charge:
    print(f"charging {amount} for order {order_id}")
    return Charge(f"C-{order_id}", amount)


def void(charge: Charge) -> None:
    print(f"voiding {charge.reference}")


def ship(order_id: int) -> str:
    print(f"shipping order {order_id}")
    return f"parcel-{order_id}"


def ask_for_review(order_id: int) -> None:
    print(f"asking for a review of order {order_id}")
