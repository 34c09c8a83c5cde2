"""Values as pages show them. These return plain text, which the templates escape."""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import humanize

from queued.logs import printable


def number(value: float) -> str:
    return humanize.intcomma(round(value))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{number(count)} {noun if count == 1 else plural or noun + 's'}"


def amount(value: float) -> str:
    return humanize.intcomma(value, 0 if value == round(value) else 2)


def some(names: Sequence[str], most: int = 10) -> str:
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {number(len(names) - most)} more"


def sentence(error: Exception) -> str:
    text = str(error).rstrip(".")
    return text[:1].upper() + text[1:] + ("" if text.endswith("?") else ".")


def around_commands(message: str) -> list[str]:
    """Words and `queue` commands in turns. The client's messages put those between backticks."""
    return re.split(r"`(queue [a-z -]+)`", message)


def first_line(text: str | None, most: int = 300) -> str:
    line = (text or "").strip().partition("\n")[0]
    return line if len(line) <= most else f"{line[: most - 1]}…"


def duration(seconds: float) -> str:
    if seconds < 60:
        return humanize.metric(max(seconds, 0.001), "s", precision=2)
    return humanize.naturaldelta(seconds)


def relative(instant: datetime) -> str:
    return humanize.naturaltime(datetime.now(UTC) - instant)


def utc(instant: datetime) -> str:
    return f"{instant.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def document(value: Any, limit: int) -> str:
    """Indented JSON, which stops soon after `limit` characters: indenting 8 MiB takes seconds."""
    parts, length = [], 0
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
    """Escapes what would hide or reorder text on a page, or could not be sent at all."""
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return printable(value.replace("\r\n", "\n"), lines=True)
    return value


FILTERS = {
    "amount": amount,
    "around_commands": around_commands,
    "counted": counted,
    "document": document,
    "duration": duration,
    "first_line": first_line,
    "number": number,
    "relative": relative,
    "utc": utc,
}
