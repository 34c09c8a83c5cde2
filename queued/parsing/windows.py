"""Parses the hours in which a category's tasks may start, and finds the next opening."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from queued.errors import InvalidInput

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_GROUPS = {"": "mon-sun", "daily": "mon-sun", "weekdays": "mon-fri", "weekends": "sat-sun"}
_24_HOURS = r"\d\d?:[0-5]\d|\d\d[0-5]\d"
_12_HOURS = r"(?:0?[1-9]|1[0-2])(?::[0-5]\d)? ?[ap]m"
# Both ends use one clock, because the start of "9:00-11pm" could be before noon or after it.
_HOURS = re.compile(
    "|".join(rf"({clock})\s*(?:-|to)\s*({clock})$" for clock in (_24_HOURS, _12_HOURS))
)
_DAY_MINUTES = 24 * 60


class Window(NamedTuple):
    """Holds the weekdays on which a window opens, and its hours."""

    days: frozenset[int]
    # Minutes from the midnight that begins the opening's day.
    opens: int
    closes: int


@cache
def parse_window(text: str) -> Window:
    """Read days, a range of hours, or both. Whichever is left out means all of them."""
    wrong = InvalidInput(
        f'"{text}" is not a window; write one like "Mon-Fri 22:00-06:00" or "Sat,Sun 00:00-24:00"'
    )
    names = text.strip().lower().replace("\u2013", "-")
    opens, closes = 0, _DAY_MINUTES
    if hours := _HOURS.search(names):
        opens, closes = (_minutes(clock) for clock in hours.groups() if clock)
        names = names[: hours.start()].strip()
    if not text.strip() or opens >= _DAY_MINUTES or closes > _DAY_MINUTES or opens == closes:
        raise wrong
    days: set[int] = set()
    for part in _GROUPS.get(names, names).split(","):
        ends = [_day(name.strip()) for name in part.split("-")]
        if len(ends) > 2 or -1 in ends:
            raise wrong
        days.update((ends[0] + offset) % 7 for offset in range((ends[-1] - ends[0]) % 7 + 1))
    return Window(frozenset(days), opens, closes if closes > opens else closes + _DAY_MINUTES)


def _minutes(clock: str) -> int:
    digits = re.sub(r"\D", "", clock)
    hour, minute = divmod(int(digits), 100) if len(digits) > 2 else (int(digits), 0)
    if clock.endswith("m"):
        hour = hour % 12 + (12 if clock.endswith("pm") else 0)
    return hour * 60 + minute


def _day(name: str) -> int:
    return next((n for n, day in enumerate(_DAYS) if len(name) >= 2 and day.startswith(name)), -1)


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
