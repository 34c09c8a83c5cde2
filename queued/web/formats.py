"""Formats values for the pages. The functions return plain text, which the templates escape."""

import json
import re
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

import humanize

from queued.formatting import (
    counted,
    first_line,
    log_line,
    printable,
    relative,
    replace_invalid,
    short_duration,
    utc,
)
from queued.parsing.patterns import exactly
from queued.payloads.exact_numbers import dumps, load_marked, unmarked
from queued.reports.types import LogLine


def number(value: float) -> str:
    return humanize.intcomma(round(value))


def amount(value: float) -> str:
    return humanize.intcomma(value, 0 if value == round(value) else 2)


def sentence(error: Exception) -> str:
    text = str(error).rstrip(".")
    return text[:1].upper() + text[1:] + ("" if text.endswith("?") else ".")


def around_commands(message: str) -> list[str]:
    """Split a message into text and backticked `queue` commands, which alternate."""
    return re.split(r"`(queue [a-z -]+)`", message)


def document(stored: str, limit: int) -> str:
    """Indent stored JSON, and cut it soon after `limit` characters. Indenting 8 MiB takes seconds.

    Numbers keep their spelling, and text that is not JSON is shown as it is.
    """
    parts = []
    length = 0
    try:
        value = load_marked(replace_invalid(stored))
        for part in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
            parts.append(unmarked(part))
            length += len(parts[-1])
            if length > limit:
                break
    except (ValueError, RecursionError):
        return stored
    # A lone surrogate's escape is spelt as JSON spells it.
    return "".join(parts).encode(errors="backslashreplace").decode()


def whole_document(stored: str) -> str:
    """Return stored JSON as it is, and any other text as a JSON string."""
    text = replace_invalid(stored)
    try:
        load_marked(text)
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    return text


def old_payload(value: object) -> str:
    return value if isinstance(value, str) else dumps(value, ensure_ascii=False, indent=2)


def visible(value: object) -> object:
    """Escape characters that would hide or reorder text on a page, or cannot be encoded."""
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return printable(replace_invalid(value).replace("\r\n", "\n"), lines=True)
    return value


def line_of(line: LogLine) -> str:
    return log_line(line.at, line.level, line.text)


def log_tone(level: str) -> str:
    return {"warning": "warn", "error": "bad", "critical": "bad"}.get(level, "")


def in_zone(instant: datetime, zone: str) -> str:
    """Return an instant as a schedule's zone has it, or in UTC if this host lacks that zone."""
    try:
        return f"{instant.astimezone(ZoneInfo(zone)):%a %Y-%m-%d %H:%M:%S %Z}"
    except (KeyError, ValueError, OSError):
        return utc(instant)


FILTERS = {
    "in_zone": in_zone,
    "log_line": line_of,
    "log_tone": log_tone,
    "old_payload": old_payload,
    "amount": amount,
    "around_commands": around_commands,
    "counted": counted,
    "document": document,
    "duration": short_duration,
    "exactly": exactly,
    "first_line": partial(first_line, most=300),
    "number": number,
    "relative": relative,
    "utc": utc,
}
