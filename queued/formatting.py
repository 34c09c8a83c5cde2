"""Formats values as plain text, for the command line, the dashboard and the log."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}
_CONTROLS |= {code: f"\\u{code:04x}" for code in (*range(0x202A, 0x202F), *range(0x2066, 0x206A))}
_CONTROLS_BUT_LINES = _CONTROLS | {ord("\n"): "\n", ord("\t"): "\t"}
_UNDECODED = re.compile("[\udc80-\udcff]+")


def printable(text: str, *, lines: bool = False) -> str:
    """Escape control characters and invalid Unicode, so that the text cannot control a terminal."""
    escaped = text.translate(_CONTROLS_BUT_LINES if lines else _CONTROLS)
    return escaped.encode(errors="backslashreplace").decode()


def replace_invalid(text: str) -> str:
    """Put U+FFFD where a text that was read from SQLite had bytes that are not UTF-8."""
    return _UNDECODED.sub(lambda run: _bytes_of(run[0]).decode(errors="replace"), text)


def _bytes_of(undecoded: str) -> bytes:
    return undecoded.encode(errors="surrogateescape")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun, as in "3 tasks"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def some(names: Sequence[object], most: int = 10) -> str:
    """Join the first few names, and say how many more there are."""
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def first_line(text: str | None, most: int = 200) -> str:
    line = (text or "").strip().partition("\n")[0]
    return line if len(line) <= most else f"{line[: most - 1]}…"


def utc(instant: datetime | None) -> str:
    return f"{instant.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if instant else ""


def log_line(at: datetime, level: str, text: str) -> str:
    """Return a line of a task's log, safe to show. Further lines of its text are indented."""
    line = f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S} {level:7} {text}"
    return printable(line, lines=True).replace("\n", "\n    ")


def relative(instant: datetime | None) -> str:
    """Return the distance from now, as in "3 minutes ago"."""
    import humanize

    return humanize.naturaltime(datetime.now(UTC) - instant) if instant else ""


def short_duration(seconds: float) -> str:
    """Return a length of time, as in "250 ms" or "3 minutes"."""
    import humanize

    if seconds < 60:
        return humanize.metric(max(seconds, 0.001), "s", precision=2)
    return humanize.naturaldelta(seconds)
