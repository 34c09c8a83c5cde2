"""Computes when a schedule fires."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from queued.model.errors import InvalidInput

_ANY_TIME = datetime(2000, 1, 1)


def ticks(cron: str, timezone: str, after: float) -> Iterator[datetime]:
    """Yield the ticks after an instant. A time of day fires once, even when the clocks change.

    A line for every hour follows elapsed time instead. cronsim's own rule for clock changes goes
    by a line's spelling, so it is given either no zone, or a `*` for the hour.
    """
    zone = ZoneInfo(timezone)
    start = datetime.fromtimestamp(after, zone)
    if len(parse_cron(cron).hours) == 24:
        fields = cron.split()
        fields[-4] = "*"
        return _later_than(after, CronSim(" ".join(fields), start))
    return _later_than(after, _in_zone(CronSim(cron, start.replace(tzinfo=None, fold=0)), zone))


def parse_cron(cron: str) -> CronSim:
    try:
        return CronSim(cron, _ANY_TIME)
    except CronSimError as error:
        raise InvalidInput(
            f'"{cron}" is not a cron line ({str(error).lower()}); write one like "*/10 * * * *"'
        ) from None


def meaning(cron: str) -> tuple[object, ...]:
    """Return a value that is equal for two spellings of the same line."""
    line = parse_cron(cron)
    weekdays = {day % 7 if isinstance(day, int) else day for day in line.weekdays}
    times = line.seconds, line.minutes, line.hours, line.months
    every_day, every_weekday = len(line.days) >= 31, weekdays >= set(range(7))
    if every_day or every_weekday:
        # A day may have to match both fields, or just one, and then any day does.
        is_daily = (every_day and every_weekday) or not line.day_and
        return times if is_daily else (*times, line.days, weekdays)
    return *times, line.days, weekdays, line.day_and


def _in_zone(clock_times: Iterator[datetime], zone: ZoneInfo) -> Iterator[datetime]:
    """Yield each time's first occurrence, or the end of the jump that skips it."""
    jump_end = datetime.min
    for clock in clock_times:
        if clock < jump_end:
            continue
        tick = clock.replace(tzinfo=zone, fold=0)
        while tick.astimezone(UTC).astimezone(zone) != tick:
            tick = tick.replace(second=0) + timedelta(minutes=1)
            jump_end = tick.replace(tzinfo=None)
        yield tick


def _later_than(instant: float, upcoming: Iterator[datetime]) -> Iterator[datetime]:
    """Leave out the ticks that are over, and those that fall on the same instant as the last."""
    for tick in upcoming:
        if tick.timestamp() > instant:
            instant = tick.timestamp()
            yield tick
