"""A slow service that reports its progress and logs as it goes."""

import logging
import time
from calendar import month_name

from queued import current_task, service

logger = logging.getLogger(__name__)


@service("shop.export", timeout="5m")
def export_sales() -> str:
    rows = ["month,orders"]
    for month in range(1, 13):
        time.sleep(0.3)  # It stands for a slow query.
        rows.append(f"{month_name[month]},{100 + month * 7}")
        logger.info("exported %s", month_name[month])
        current_task().progress(month, 12)
    return "\n".join(rows)
