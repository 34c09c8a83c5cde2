"""Formats values for the pages. The functions return plain text, which the templates escape."""

import json
import re
from functools import partial
from typing import Any

import humanize

from queued import timeline
from queued.formatting import counted, first_line, printable, relative, utc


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


def duration(seconds: float) -> str:
    if seconds < 60:
        return humanize.metric(max(seconds, 0.001), "s", precision=2)
    return humanize.naturaldelta(seconds)


def document(value: Any, limit: int) -> str:
    """Return indented JSON, cut soon after `limit` characters. Indenting 8 MiB takes seconds."""
    parts = []
    length = 0
    for part in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
        parts.append(part)
        length += len(part)
        if length > limit:
            break
    return "".join(parts)


def whole_document(value: Any) -> bytes:
    # A lone surrogate's escape is spelt as JSON spells it.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def visible(value: object) -> object:
    """Escape characters that would hide or reorder text on a page, or cannot be encoded."""
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return printable(value.replace("\r\n", "\n"), lines=True)
    return value


FILTERS = {
    "amount": amount,
    "around_commands": around_commands,
    "counted": counted,
    "document": document,
    "duration": duration,
    "first_line": partial(first_line, most=300),
    "number": number,
    "outcome": timeline.outcome,
    "relative": relative,
    "took": timeline.took,
    "utc": utc,
}
