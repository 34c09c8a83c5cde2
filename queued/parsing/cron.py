"""Reads cron lines, and computes when a schedule fires."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from queued.errors import InvalidInput

_ANY_TIME = datetime(2000, 1, 1)
_NICKNAMES = {
    "minutely": "* * * * *",
    "hourly": "0 * * * *",
    "daily": "0 0 * * *",
    "midnight": "0 0 * * *",
    "weekly": "0 0 * * 0",
    "monthly": "0 0 1 * *",
    "quarterly": "0 0 1 */3 *",
    "yearly": "0 0 1 1 *",
    "annually": "0 0 1 1 *",
}
_DAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
# The values of each field, from the second to the day of the week, and their names.
_FIELDS = (
    *((range(count), ()) for count in (60, 60, 24)),
    (range(1, 32), ()),
    (range(1, 13), _MONTHS),
    (range(7), _DAYS),
)


def standard_cron(text: str) -> str:
    """Return the line in the spelling that cronsim reads, which is the one that is stored."""
    line = text.strip().lower()
    fields = _NICKNAMES.get(line.removeprefix("@"), line.removeprefix("cron(").rstrip(")")).split()
    # AWS writes five fields and a year; Quartz writes six, and may add a year.
    is_aws = len(fields) == 6 and ("?" in (fields[2], fields[4]) or line.startswith("cron("))
    has_year = is_aws or len(fields) == 7
    if has_year and fields.pop() != "*":
        raise _not_a_line(text, "a field after the day of the week can only be *")
    if len(fields) not in (5, 6):
        raise _not_a_line(text, "it needs five fields, or six with seconds first")
    is_quartz = len(fields) == 6 and fields[3] == "?"
    if (has_year or is_quartz) and re.search(r"(?<![#/\d])[1-7]", fields[-1]):
        raise _not_a_line(text, "Quartz and AWS count Sunday as 1, so name the days, as in MON")
    try:
        standard = " ".join(
            ",".join(_standard_term(term, *kind) for term in field.split(","))
            for field, kind in zip(fields, _FIELDS[-len(fields) :], strict=True)
        )
        CronSim(standard, _ANY_TIME)
    except (CronSimError, ValueError) as error:
        raise _not_a_line(text, str(error).lower()) from None
    return text if standard.split() == line.split() else standard.upper()


def _standard_term(term: str, values: range, names: tuple[str, ...]) -> str:
    """Rewrite what cronsim lacks: `?`, long names, `FRIL`, and ranges that wrap such as 22-2."""
    span, slash, step = term.partition("/")
    if step.isdecimal() and not 0 < int(step) <= len(values):
        raise ValueError(f"the step in {term} must be from 1 to {len(values)}")
    if span == "?" or (slash and not span):
        return f"*{slash}{step}"
    for value, name in zip(values, names, strict=False):
        term = term.replace(name, name[:3]).replace(f"{name[:3]}l", f"{value}l")
    numbers = {name[:3]: str(value) for value, name in zip(values, names, strict=False)}
    if ends := re.fullmatch(r"(\w+)-(\w+)(?:/(\d+))?", term):
        first, last = (numbers.get(end, end) for end in ends.group(1, 2))
        highest = 7 if names is _DAYS else values[-1]
        if (first + last).isdecimal() and values.start <= int(last) < int(first) <= highest:
            around = [*range(int(first), values.stop), *range(values.start, int(last) + 1)]
            return ",".join(map(str, around[:: int(step or 1)]))
    return term


def _not_a_line(text: str, cause: str) -> InvalidInput:
    return InvalidInput(f'"{text}" is not a cron line ({cause}); write one like "*/10 * * * *"')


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
        raise _not_a_line(cron, str(error).lower()) from None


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
