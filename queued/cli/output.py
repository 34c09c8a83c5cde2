"""Results on stdout and remarks on stderr. Whatever passes through here cannot steer a terminal."""

import json
import shlex
import sys
from datetime import UTC, datetime
from typing import Any

import click

from queued.logs import printable


def say(text: str = "") -> None:
    click.echo(printable(text))


def remark(text: str = "") -> None:
    click.echo(printable(text), err=True)


def say_json(value: object) -> None:
    click.echo(_json(value, indent=2))


def say_json_line(value: object) -> None:
    click.echo(_json(value))


def _json(value: object, indent: int | None = None) -> str:
    """ASCII for programs, whatever their locale. People get letters, if all are harmless."""
    if sys.stdout.isatty():
        readable = json.dumps(value, indent=indent, default=fields_of, ensure_ascii=False)
        if readable.replace("\n", "").isprintable():
            return readable
    return json.dumps(value, indent=indent, default=fields_of)


def fields_of(value: Any) -> Any:
    """A record's fields by name, one level deep."""
    from dataclasses import fields

    if isinstance(value, datetime):
        return value.isoformat()
    return {field.name: getattr(value, field.name) for field in fields(value)}


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def some(names: list[Any], most: int = 10) -> str:
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def first_line(text: str | None, most: int = 200) -> str:
    line = (text or "").strip().partition("\n")[0]
    return line if len(line) <= most else f"{line[: most - 1]}…"


def utc(instant: datetime | None) -> str:
    return f"{instant.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if instant else ""


def duration(seconds: float | None) -> str:
    import humanize

    return "" if seconds is None else humanize.naturaldelta(seconds)


def relative(instant: datetime | None) -> str:
    """As in "3 minutes ago"."""
    import humanize

    return humanize.naturaltime(datetime.now(UTC) - instant) if instant else ""


def command_line(*words: object, **options: object) -> str:
    """A `queue` command to paste into a shell."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]
    return shlex.join(["queue", *map(str, words), *flags])
