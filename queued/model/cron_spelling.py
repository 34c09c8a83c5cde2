"""Reads cron lines as people write them for other schedulers."""

import re
from contextlib import suppress

from queued.model.cron import parse_cron
from queued.model.errors import InvalidInput
from queued.model.times import parse_duration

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
_DAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_LONG_NAME = re.compile(
    r"\b(sunday|monday|tues(day)?|wednesday|thur(s|sday)?|friday|saturday|january|february|march"
    r"|april|june|july|august|sept(ember)?|october|november|december)\b",
    re.IGNORECASE,
)
# The name and the values of each field, from the second to the day of the week.
_FIELDS = (
    ("seconds", range(60)),
    ("minutes", range(60)),
    ("hours", range(24)),
    ("days", range(1, 32)),
    ("months", range(1, 13)),
    ("days of the week", range(7)),
)
_FIELD = re.compile(rf"([-\d*?/,#LW]|{'|'.join(_DAYS + _MONTHS)})+", re.IGNORECASE)
_DAY_NUMBER = re.compile(r"(?<![#/\d])\d")
_ZONE = re.compile(r"(?:CRON_)?TZ=(\S+)\s+(.*)|(.*)\s+([A-Z][a-z]+/[A-Z]\w\w\w[\w/]*|UTC)")
_INTERVAL = re.compile(r"(?:@?every|rate)\s*(.*)|(\d+\s*[a-z]+)", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"([A-Z,.-]+\s+)?(?:\*-\*-\*\s+)?(\d\d?):(\d\d)(?::00)?", re.IGNORECASE)


def standard_cron(text: str) -> str:
    """Return the line in the spelling that cronsim reads, or refuse it with the one that works."""
    line = text.strip().replace("\u2013", "-")
    if (nickname := line.lower().removeprefix("@")) in _NICKNAMES:
        return _NICKNAMES[nickname]
    try:
        fields = _fields_of(line)
        kinds = _FIELDS[-len(fields) :]
        if len(fields) in (5, 6):
            fields = [_field(field, *kind) for field, kind in zip(fields, kinds, strict=True)]
    except InvalidInput as error:
        raise InvalidInput(f'"{text}" is not a cron line here: {error}') from None
    # A valid line stays as it is, because a stored line whose text differs counts as changed.
    standard = text if fields == text.split() else " ".join(fields)
    parse_cron(standard)
    return standard


def _fields_of(line: str) -> list[str]:
    _refuse_other_notations(line)
    unwrapped = re.sub(r"(?i)^cron\s*\((.*)\)$", r"\1", line)
    fields = _LONG_NAME.sub(lambda name: name[0][:3], re.sub(r"\s*,\s*", ",", unwrapped)).split()
    if len(fields) >= 5 and any(re.match(r"H\b", field) for field in fields[:5]):
        fixed = " ".join(re.sub(r"^H(?=/)", "*", field) for field in fields)
        fixed = re.sub(r"H\((\d+)-\d+\)(?!/)", r"\1", fixed)
        fixed = re.sub(r"H\((.*?)\)", r"\1", fixed)
        fixed = re.sub(r"\bH\b", "1", fixed)
        raise InvalidInput(f'H is not supported; choose the values, as in "{fixed}"')
    if len(fields) > 5 and not all(map(_FIELD.fullmatch, fields[5:])):
        raise InvalidInput(f'leave out the user and the command: "{" ".join(fields[:5])}"')
    # AWS writes five fields and a year; Quartz writes six, and may add a year.
    is_aws = len(fields) == 6 and (
        "?" in (fields[2], fields[4]) or unwrapped != line or re.match(r"\d{4}", fields[5])
    )
    year = fields.pop() if is_aws or len(fields) == 7 else None
    is_quartz = len(fields) == 6 and fields[3] == "?"
    fields = ["*" if field == "?" else field for field in fields]
    numbers = _DAY_NUMBER.findall(fields[-1]) if fields else []
    if (year or is_quartz) and numbers and "0" not in numbers:
        sunday_first, monday_first = (_with_named_days(fields, first) for first in (1, 0))
        raise InvalidInput(
            f'schedulers number the days differently; write "{sunday_first}" if 1 is Sunday '
            f'(Quartz, AWS), or "{monday_first}" if 1 is Monday (cron, Spring)'
        )
    if year not in (None, "*", "?"):
        raise InvalidInput(f'a year is not supported; write "{" ".join(fields)}", for every year')
    return fields


def _with_named_days(fields: list[str], sunday: int) -> str:
    days = _DAY_NUMBER.sub(lambda number: _DAYS[(int(number[0]) - sunday) % 7], fields[-1])
    return " ".join([*fields[:-1], days])


def _refuse_other_notations(line: str) -> None:
    if line.lower() == "@reboot":
        raise InvalidInput("a schedule fires by the clock; run `queue add` at start-up instead")
    if zoned := _ZONE.fullmatch(line):
        zone, rest = zoned[1] or zoned[4], zoned[2] or zoned[3]
        raise InvalidInput(f'write cron = "{rest}" and timezone = "{zone}"')
    if interval := _INTERVAL.fullmatch(line):
        raise InvalidInput(_interval_remedy((interval[1] or interval[2]).strip("()")))
    if clock := _TIME_OF_DAY.fullmatch(line):
        days = (clock[1] or "*").strip().replace("..", "-")
        days = "*" if days.lower() == "daily" else days
        raise InvalidInput(f'write "{int(clock[3])} {int(clock[2])} * * {days}"')


def _interval_remedy(interval: str) -> str:
    """Return how to write "every so often", which a cron line can say only for some intervals."""
    seconds = 0.0
    with suppress(InvalidInput):
        seconds = parse_duration(interval if interval[:1].isdigit() else f"1 {interval}")
    spellings = (1, 60, "*/{} * * * * *"), (60, 60, "*/{} * * * *"), (3600, 24, "0 */{} * * *")
    for unit, most, spelling in spellings:
        count = seconds / unit
        if count.is_integer() and 0 < count < most and most % count == 0:
            return f'write "{spelling.format(int(count))}"'.replace("*/1 ", "* ")
    if seconds in (86400, 7 * 86400):
        return f'write "{_NICKNAMES["daily" if seconds == 86400 else "weekly"]}"'
    return (
        'a line names times on the clock; write one like "*/10 * * * *" or "0 */2 * * *", '
        "and use several schedules for an interval that does not divide the day that way"
    )


def _field(field: str, name: str, values: range) -> str:
    return ",".join(_term(term, name, values) for term in field.split(","))


def _term(term: str, name: str, values: range) -> str:
    term = f"*{term}" if term.startswith("/") else term
    span, _, step = term.partition("/")
    if step.isdecimal() and int(step) > len(values):
        unit = {"seconds": "s", "minutes": "m", "hours": "h"}.get(name)
        remedy = _interval_remedy(f"{step}{unit}" if unit else "0")
        raise InvalidInput(f"a step starts again after {len(values)} {name}; {remedy}")
    if name == "days" and re.fullmatch(r"(?i)\d+W|L-\d+", term):
        raise InvalidInput(f"{term} is not supported; write a day's number, L (the last) or LW")
    if last := re.fullmatch(rf"(?i)({'|'.join(_DAYS)})L", term):
        return f"{_DAYS.index(last[1].upper())}L"
    ends = [_number(end, values) for end in span.split("-")]
    if len(ends) == 2 and -1 not in ends and ends[0] > ends[1]:
        # A range such as FRI-MON or 22-2 wraps round.
        around = [*range(ends[0], values.stop), *range(values.start, ends[1] + 1)]
        if not step or (step.isdecimal() and int(step)):
            return ",".join(map(str, around[:: int(step or 1)]))
    return term


def _number(text: str, values: range) -> int:
    """Return the value that a number or a name stands for, or -1."""
    names = {7: _DAYS, 12: _MONTHS}.get(len(values), ())
    if text.upper() in names:
        return values[names.index(text.upper())]
    is_valid = text.isdecimal() and (int(text) in values or (names is _DAYS and text == "7"))
    return int(text) if is_valid else -1
