"""The service. It imports nothing of the web application, so workers start quickly."""

import logging
from decimal import Decimal

from pydantic import BaseModel

from queued import service

logger = logging.getLogger(__name__)


class Invoice(BaseModel):
    order: int
    email: str
    total: Decimal


@service("shop.invoice", timeout=30)
async def send_invoice(invoice: Invoice) -> dict[str, str]:
    logger.info("sending an invoice to %s", invoice.email)
    gross = (invoice.total * Decimal("1.20")).quantize(Decimal("0.01"))
    return {"number": f"INV-{invoice.order}", "gross": str(gross)}
