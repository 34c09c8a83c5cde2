"""Prints results on stdout and remarks on stderr, with control characters escaped."""

import shlex
import sys
from datetime import datetime
from typing import Any

import click

from queued.formatting import printable
from queued.payloads.exact_numbers import dumps


def say(text: str = "") -> None:
    click.echo(printable(text))


def remark(text: str = "") -> None:
    click.echo(printable(text), err=True)


def say_json(value: object) -> None:
    click.echo(_json(value, indent=2))


def report(as_json: bool, value: object, text: str) -> None:
    """Print a command's result: the value for programs, or else the text."""
    if as_json:
        say_json(value)
    else:
        say(text)


def say_json_line(value: object) -> None:
    click.echo(_json(value))


def _json(value: object, indent: int | None = None) -> str:
    """Encode as JSON: in ASCII for programs, and in Unicode on a terminal if all is printable."""
    if sys.stdout.isatty():
        readable = dumps(value, indent=indent, default=fields_of, ensure_ascii=False)
        if readable.replace("\n", "").isprintable():
            return readable
    return dumps(value, indent=indent, default=fields_of)


def fields_of(value: Any) -> Any:
    """Return a record's fields by name, one level deep."""
    from dataclasses import fields

    if isinstance(value, datetime):
        return value.isoformat()
    return {field.name: getattr(value, field.name) for field in fields(value)}


def duration(seconds: float | None) -> str:
    import humanize

    return "" if seconds is None else humanize.naturaldelta(seconds)


def command_line(*words: object, **options: object) -> str:
    """Return a `queue` command, quoted so that it can be pasted into a shell."""
    flags = [
        f"--{name.replace('_', '-')}={value}"
        for name, given in options.items()
        for value in (given if isinstance(given, list) else [given])
        if value
    ]
    return shlex.join(["queue", *map(str, words), *flags])
