"""Reads windows as people write them for other programs."""

import re
from contextlib import suppress

from queued.model.errors import InvalidInput
from queued.model.windows import not_a_window, parse_window

_TIME = r"(\d\d?)(?:[:.h]?([0-5]\d)(?::00)?|h)?\s*(?:([ap])\.?m\.?)?"
_HOURS = re.compile(rf"(?<![\d:.]){_TIME}-{_TIME}(?![\d:])")
_DASH = re.compile(r"\s*(?:[-\u2010-\u2015\u2212]|\.\.|\b(?:to|through|thru|until)\b)\s*")
_WORDS = {
    r"weekdays?": "mon-fri",
    r"weekends?": "sat,sun",
    r"daily|every\s*day|from|between|on|at": "",
    r"all\s*day|24/7": "00:00-24:00",
    r"23:59:59": "24:00",
    r"noon": "12:00pm",
    r"midnight": "12:00am",
}
_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_NUMBERED_DAYS = re.compile(r"\s*[0-7]([-,][0-7])*(?=\s+\d\d?:)")
_DAY_AND_TIME = rf"({'|'.join(_DAYS)})[a-z]*[\s:]+(\d\d?:\d\d)"
_SPAN = re.compile(rf"\s*{_DAY_AND_TIME}-{_DAY_AND_TIME}\s*")


def standard_window(text: str) -> str:
    """Return the window as `parse_window` reads it, or refuse it with the spelling that works.

    This spelling is what is stored in the rules.
    """
    with suppress(InvalidInput):
        parse_window(text)
        return text
    loose = text.lower()
    for word, meaning in _WORDS.items():
        loose = re.sub(rf"\b(?:{word})\b", meaning, loose)
    loose = _DASH.sub("-", loose)
    if zone := re.search(r"\s(UTC|[A-Z]\w+/[A-Z]\w{3}[\w/]*)\s*$", text):
        rest = standard_window(text[: zone.start()])
        raise InvalidInput(f'"{text}" is not a window; write "{rest}" and timezone = "{zone[1]}"')
    if numbered := _NUMBERED_DAYS.match(loose):
        days = re.sub(r"\d", lambda day: _DAYS[int(day[0]) - 1].title(), numbered[0])
        named = standard_window(days + loose[numbered.end() :])
        raise InvalidInput(f'"{text}" is not a window; name the days. If 1 is Monday: "{named}"')
    windows = _spanning_days(loose) or _windows_in(loose)
    try:
        for window in windows or [text]:
            parse_window(window)
    except InvalidInput:
        raise not_a_window(text) from None
    if len(windows) > 1:
        listed = ", ".join(f'"{window}"' for window in windows)
        raise InvalidInput(f'"{text}" is several windows; write windows = [{listed}]')
    hours = _HOURS.search(loose)
    if hours and _is_a_guess(hours):
        raise InvalidInput(f'"{text}" is not a window; if you mean "{windows[0]}", write that')
    return windows[0]


def _spanning_days(loose: str) -> list[str]:
    """Return the windows that cover a span such as "fri 22:00-mon 06:00", if the text is one."""
    if not (span := _SPAN.fullmatch(loose)):
        return []
    first, opens, closes = _DAYS.index(span[1]), span[2].zfill(5), span[4].zfill(5)
    nights = (_DAYS.index(span[3]) - first) % 7 or (7 if closes <= opens else 0)
    days = [_DAYS[(first + night) % 7].title() for night in range(nights + 1)]
    if nights == 0 or (nights == 1 and closes < opens):
        return [f"{days[0]} {opens}-{closes}"]
    whole = [f"{','.join(days[1:-1])} 00:00-24:00"] if nights > 1 else []
    last = [f"{days[-1]} 00:00-{closes}"] if closes != "00:00" else []
    return [f"{days[0]} {opens}-24:00", *whole, *last]


def _windows_in(loose: str) -> list[str]:
    """Return a window for each range of hours, with the days before it or after the only one."""
    ranges = list(_HOURS.finditer(loose))
    if not ranges:
        return [f"{days} 00:00-24:00"] if (days := _days(loose)) else []
    if len(ranges) == 1:
        days = _days(f"{loose[: ranges[0].start()]} {loose[ranges[0].end() :]}")
        return [f"{days} {_hours(ranges[0])}".strip()]
    windows = []
    days, end = "", 0
    for hours in ranges:
        days = _days(loose[end : hours.start()]) or days
        end = hours.end()
        windows.append(f"{days} {_hours(hours)}".strip())
    return [] if loose[end:].strip() else windows


def _days(text: str) -> str:
    def full(name: re.Match[str]) -> str:
        short = name[0].removesuffix("s") if len(name[0]) > 3 else name[0]
        day = next((day for day in _DAYS if day == short or day[:2] == short), short)
        return day.title()

    parts = re.split(r"(?:[\s,;/&+:*]|\band\b)+", text.replace(".", ""))
    return re.sub("[a-z]+", full, ",".join(filter(None, parts)))


def _minutes(hour: str, minute: str | None, half: str | None) -> int:
    hours = int(hour) % 12 + 12 * (half == "p") if half and int(hour) <= 12 else int(hour)
    return hours * 60 + int(minute or 0)


def _hours(hours: re.Match[str]) -> str:
    opens, closes = _minutes(*hours.group(1, 2, 3)), _minutes(*hours.group(4, 5, 6))
    if _is_a_guess(hours) and not hours[6] and closes < opens <= 12 * 60:
        closes += 12 * 60  # 9-5
    closes = closes or 24 * 60
    return "-".join(f"{minutes // 60:02}:{minutes % 60:02}" for minutes in (opens, closes))


def _is_a_guess(hours: re.Match[str]) -> bool:
    """Tell whether a time may be before noon or after it, as in "9-5" and "9-11pm"."""
    if hours[3] or hours[6]:
        return not (hours[3] and hours[6])
    return not (hours[2] and hours[5]) and "h" not in hours[0]
