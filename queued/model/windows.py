"""Parses the hours in which a category's tasks may start, and finds the next opening."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from queued.model.errors import InvalidInput

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WINDOW = re.compile(r"(.*?)\s*(\d\d?):([0-5]\d)\s*-\s*(\d\d?):([0-5]\d)")
_DAY_MINUTES = 24 * 60


class Window(NamedTuple):
    """Holds the weekdays on which a window opens, and its hours."""

    days: frozenset[int]
    # Minutes from the midnight that begins the opening's day.
    opens: int
    closes: int


def not_a_window(text: str) -> InvalidInput:
    return InvalidInput(
        f'"{text}" is not a window; write one like "Mon-Fri 22:00-06:00" or "Sat,Sun 00:00-24:00"'
    )


@cache
def parse_window(text: str) -> Window:
    wrong = not_a_window(text)
    match = _WINDOW.fullmatch(text.strip())
    if not match:
        raise wrong
    opens, closes = (int(match[hour]) * 60 + int(match[hour + 1]) for hour in (2, 4))
    if opens >= _DAY_MINUTES or closes > _DAY_MINUTES or opens == closes:
        raise wrong
    days: set[int] = set()
    for part in (match[1] or "mon-sun").lower().split(","):
        ends = [_day(name.strip()) for name in part.split("-")]
        if len(ends) > 2 or -1 in ends:
            raise wrong
        days.update((ends[0] + offset) % 7 for offset in range((ends[-1] - ends[0]) % 7 + 1))
    return Window(frozenset(days), opens, closes if closes > opens else closes + _DAY_MINUTES)


def _day(name: str) -> int:
    return next((n for n, day in enumerate(_DAYS) if len(name) >= 3 and day.startswith(name)), -1)


def next_opening(windows: Iterable[str], timezone: str, now: float) -> float:
    """Return `now` if a window is open, else the instant at which the next one opens."""
    today = datetime.fromtimestamp(now, ZoneInfo(timezone)).replace(
        hour=0, minute=0, second=0, microsecond=0, fold=0
    )
    return min(
        max(now, (day + timedelta(minutes=window.opens)).timestamp())
        for window in map(parse_window, windows)
        for day in (today + timedelta(days=offset) for offset in range(-1, 9))
        if day.weekday() in window.days
        and now < (day + timedelta(minutes=window.closes)).timestamp()
    )
