import logging

from orders.models import Order
from queued import service

logger = logging.getLogger(__name__)


@service("orders.label", timeout=30)
def print_label(payload: dict) -> str:
    order = Order.objects.get(pk=payload["order"])
    logger.info("printing a label for %s", order.item)
    order.label = f"labels/{order.pk}.pdf"
    order.save(update_fields=["label"])
    return order.label
