"""Parses durations and instants as people write them."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from warnings import catch_warnings

from queued.model.errors import InvalidInput

Duration = float | str | timedelta
Moment = datetime | date | str

MAX_DURATION = 100 * 365 * 86400
YEARS = range(1970, 9999)
# The tables take no instant outside these. The last second is left out, as it may be rounded up.
_EARLIEST = datetime(YEARS[0], 1, 1, tzinfo=UTC)
_LATEST = datetime(YEARS[-1], 12, 31, 23, 59, 59, tzinfo=UTC)

_NUMBER = re.compile(r"[-+]?[\d_]*\.?\d+\.?(e[-+]?\d+)?")
_TWO_PART_CLOCK = re.compile(r"\+?\s*(\d+):(\d\d)")
_UNIT_M = re.compile(r"([\d.]+)\s*(m)(?![a-z])", re.IGNORECASE)
# Beside these, an M can only be minutes.
_UNIT_OF_A_CLOCK = re.compile(r"\d\s*[hs]", re.IGNORECASE)
_YEARS_LAST = re.compile(r"\d\s*y[a-z]*[\s,]*$", re.IGNORECASE)
_BAD_NUMBER = re.compile(r"\.\d*\.|(?<![\da-z])\.(?!\d)|\|", re.IGNORECASE)


def parse_duration(value: Duration) -> float:
    """Return seconds, given a number, a timedelta or text such as "250ms" or "1h30m"."""
    seconds: object = value
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = _read_duration(value)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise InvalidInput(f'{value!r} is not a duration; write seconds, or text such as "10m"')
    if not 0 <= seconds <= MAX_DURATION:
        raise InvalidInput(f'{value!r} is not a duration from 0 to 100 years, such as "10m"')
    return float(seconds)


def _read_duration(text: str, *, as_timedelta: bool = False) -> object:
    """Return what the text says, or None if it is no duration. One with two meanings is refused."""
    import pytimeparse2

    text = text.strip()
    if clock := _TWO_PART_CLOCK.fullmatch(text):
        first, second = map(int, clock.groups())
        long, short = (f"{first}{a}{f'{second}{b}' if second else ''}" for a, b in ("hm", "ms"))
        raise InvalidInput(
            f'"{text}" can be read in two ways; write "{long}" for hours or "{short}" for minutes'
        )
    for unit in () if _UNIT_OF_A_CLOCK.search(text) else _UNIT_M.finditer(text):
        before, after = text[: unit.start()], text[unit.end() :]
        if (unit[2] == "M" or _YEARS_LAST.search(before)) and pytimeparse2.parse(text) is not None:
            minutes, months = (f"{before}{unit[1]}{name}{after}" for name in ("min", "mo"))
            if not before:
                minutes = f"{unit[1]}m{after}"
            elif not _YEARS_LAST.search(before):
                months = f"{unit[1]}mo {before}{after}"  # The larger unit goes first.
            raise InvalidInput(
                f'"{text}" can be read in two ways; write "{minutes}" for {unit[1]} minutes '
                f'or "{months}" for {unit[1]} months'
            )
    # pytimeparse2 would read "1.2.3h" as 0, and without the space, "1mo15d" as "1mo5d".
    if _BAD_NUMBER.search(text):
        return None
    spaced = re.sub(r"(?<=[a-df-z])(?=[\d.])", " ", text.lower())
    return pytimeparse2.parse(
        spaced.replace(" . ", " ").removesuffix(" ."), as_timedelta=as_timedelta
    )


def parse_instant(value: Moment, zone: tzinfo | None = None) -> datetime:
    """Return an aware datetime.

    A value with no offset is read in `zone`, or refused without one.
    """
    if isinstance(value, str):
        value = _read_date(value)
    if not isinstance(value, date):
        raise InvalidInput(f"{value!r} is not a date; give a datetime with a time zone")
    instant = value if isinstance(value, datetime) else datetime.combine(value, time())
    if instant.year not in YEARS:
        raise InvalidInput(f"{instant} is outside the years {YEARS[0]} to {YEARS[-1]}")
    if instant.utcoffset() is None:
        if zone is None:
            raise InvalidInput(f'{instant} has no time zone; add one, as in "{instant}+00:00"')
        instant = instant.replace(tzinfo=zone)
    if not _EARLIEST <= instant <= _LATEST:
        raise InvalidInput(f"{instant} is outside the years {YEARS[0]} to {YEARS[-1]} in UTC")
    return instant


def parse_past(value: Moment | timedelta, now: datetime) -> datetime:
    """Return an instant, given an age ("30d", "6 months ago") or a date (UTC unless it says)."""
    age: object = value if isinstance(value, timedelta) else None
    if isinstance(value, str):
        age = _read_age(re.sub(r"(?i)\s*ago$", "", value.strip()))
    try:
        instant = parse_instant(value if age is None else now - age, UTC)  # type: ignore[arg-type, operator]
    except InvalidInput as error:
        raise InvalidInput(f'{error}, or an age such as "30d" or "6 months ago"') from None
    except (OverflowError, ValueError):
        raise InvalidInput(f'"{value}" is too long ago; write an age such as "30d"') from None
    if instant > now:
        raise InvalidInput(f'"{value}" is in the future; write a past date, or an age like "30d"')
    return instant


def _read_age(text: str) -> object:
    """Return the age that the text gives, or None if it may be a date."""
    if _NUMBER.fullmatch(text.lower()) and text.strip("0."):
        # 30 could be days and 20260101 a date: read as seconds, either would delete too much.
        raise InvalidInput(
            f'"{text}" has no unit; write an age such as "30d" for days or "30s" for seconds, '
            "or a date such as 2026-01-31"
        )
    age = _read_duration(text, as_timedelta=True)
    if age is not None and re.fullmatch(r"[\d:.]*:[\d.]+", text):
        raise InvalidInput(
            f'"{text}" could be an age or a time of day; write an age such as "12h30m", '
            'or a date such as "2026-01-31 12:30"'
        )
    return age


def _read_date(text: str) -> datetime:
    from dateutil import parser, tz

    example = 'write a date such as "2026-01-31 22:00" or "2026-01-31T22:00+01:00"'
    text = text.strip()
    year_first = text[:4].isdigit()
    # Two readings with other defaults differ when a part is missing or the order is a guess.
    try:
        with catch_warnings(action="error", category=parser.UnknownTimezoneWarning):
            first = parser.parse(text, default=datetime(2000, 1, 1))
            second = parser.parse(text, default=datetime(2004, 3, 3), dayfirst=not year_first)
    except parser.UnknownTimezoneWarning:
        raise InvalidInput(f'"{text}" names a zone by an abbreviation; {example}') from None
    except (ValueError, OverflowError):
        raise InvalidInput(f'"{text}" is not a date; {example}') from None
    # dateutil reads "UTC+2" as POSIX does, two hours behind: the opposite of what people mean.
    posix_offset = any(zone + sign in text.upper() for zone in ("UTC", "GMT") for sign in "+-")
    if first != second or posix_offset or str(first.year) not in text:
        raise InvalidInput(f'"{text}" is incomplete or can be read in two ways; {example}')
    if isinstance(first.tzinfo, tz.tzlocal):
        return first.astimezone(UTC)
    return first


def from_epoch(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
