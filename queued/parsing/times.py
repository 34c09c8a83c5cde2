"""Parses durations and instants as people write them."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from warnings import catch_warnings

from queued.errors import InvalidInput

Duration = float | str | timedelta
Moment = datetime | date | str

MAX_DURATION = 100 * 365 * 86400
YEARS = range(1970, 9999)
# The tables take no instant outside these. The last second is left out, as it may be rounded up.
_EARLIEST = datetime(YEARS[0], 1, 1, tzinfo=UTC)
_LATEST = datetime(YEARS[-1], 12, 31, 23, 59, 59, tzinfo=UTC)

# 12:00; or 6M and 1y6m, unless hours or seconds beside the M show that it is minutes.
_TWO_MEANINGS = re.compile(
    r"[+\s]*\d+:[\d.]+$"
    r"|(?!.*\d\s*[hs])(?=[+\s]*[\d.]).*\d\s*((?-i:M)|y[a-z]*[\s,]*[\d.]+\s*m)(?![a-z])",
    re.IGNORECASE,
)
_BAD_NUMBER = re.compile(r"\.\d*\.|(?<![\da-z])\.(?!\d)|\|", re.IGNORECASE)
_UNIT = re.compile(r"\d\s*[ymwdhs]", re.IGNORECASE)
# dateutil reads "UTC+2" as POSIX does, two hours behind: the opposite of what people mean.
_POSIX_OFFSET = re.compile(r"(UTC|GMT)[-+]", re.IGNORECASE)
# Straight after a date, it reads an offset as the time of day.
_OFFSET = re.compile(r"\s[-+]\d|[-+]\d\d?:\d\d")


class AmbiguousDuration(InvalidInput):
    """Reports a duration that has two meanings."""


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
    if _TWO_MEANINGS.match(text):
        raise AmbiguousDuration(
            f'"{text}" can be read in two ways; write each unit, as in "6mo", "6min" or "1h30m"'
        )
    # pytimeparse2 would read "1.2.3h" as 0, and without the space, "1mo15d" as "1mo5d".
    if _BAD_NUMBER.search(text):
        return None
    spaced = re.sub(r"(?<=[a-df-z])(?=\.?\d)", " ", text.lower())
    return pytimeparse2.parse(spaced, as_timedelta=as_timedelta)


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
    # Only an age with a unit counts: "30" may mean days, and as seconds would delete too much.
    if isinstance(value, str) and (_UNIT.search(value) or value == "0"):
        age = _read_duration(re.sub(r"(?i)\s*ago\s*$", "", value), as_timedelta=True)
    try:
        instant = parse_instant(value if age is None else now - age, UTC)  # type: ignore[arg-type, operator]
    except InvalidInput as error:
        raise InvalidInput(f'{error}, or an age such as "30d" or "6 months ago"') from None
    except (OverflowError, ValueError):
        raise InvalidInput(f'"{value}" is too long ago; write an age such as "30d"') from None
    if instant > now:
        raise InvalidInput(f'"{value}" is in the future; write a past date, or an age like "30d"')
    return instant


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
    is_misread = _POSIX_OFFSET.search(text) or (first.tzinfo is None and _OFFSET.search(text))
    if first != second or is_misread or str(first.year) not in text:
        raise InvalidInput(f'"{text}" is incomplete or can be read in two ways; {example}')
    if isinstance(first.tzinfo, tz.tzlocal):
        return first.astimezone(UTC)
    return first


def from_epoch(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
