"""Computes when a schedule fires."""

from collections.abc import Iterator
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from queued.model.errors import InvalidInput


def ticks(cron: str, timezone: str, after: float) -> Iterator[datetime]:
    """Yield the ticks after an instant. A time of day fires once, even when the clocks change."""
    try:
        upcoming = CronSim(cron, datetime.fromtimestamp(after, ZoneInfo(timezone)))
    except CronSimError as error:
        raise InvalidInput(
            f'"{cron}" is not a cron line ({str(error).lower()}); write one like "*/10 * * * *"'
        ) from None
    # In the hour that repeats, cronsim can name that hour's first pass, which is already over.
    return (tick for tick in upcoming if tick.timestamp() > after)
