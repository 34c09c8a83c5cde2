"""Writes the reference parts of docs/cli.md and docs/configuration.md from the code.

Run it with `python -m tests.features.cli.references`.
"""

import inspect
import json
import re
from collections import Counter
from pathlib import Path

import click

from queued.cli import main
from queued.config import settings

DOCS = Path(__file__).parents[3] / "docs"
MARK = "<!-- The rest is written by `python -m tests.features.cli.references`. -->\n"

SECTIONS = {
    "Top level": settings.Config,
    "`[processor]`": settings.ProcessorSettings,
    "`[defaults]`": settings.Defaults,
    '`[categories."NAME"]`': settings.CategorySettings,
    "`[limits.NAME]`": settings.LimitSettings,
    '`[services."MODEL"]`': settings.ServiceSettings,
    "`[hooks]`": settings.Hooks,
    "`[schedules.NAME]`": settings.ScheduleSettings,
    "`[rabbitmq]`": settings.RabbitMQ,
    "`[[rabbitmq.consume]]`": settings.Consume,
}


def commands(command=main, name="queue"):
    yield name, command
    if isinstance(command, click.Group):
        for inner in command.list_commands(None):
            yield from commands(command.get_command(None, inner), f"{name} {inner}")


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        f"| {' | '.join(c.replace('|', chr(92) + '|') for c in row)} |" for row in lines
    )


def _prose(text):
    """Help text as Markdown: flags, sections and patterns become code."""
    code = r"'[^' ]+'|(?<![\w-])--[a-z][a-z-]*|\[\w+\]|[\w:]*\*|\b[a-zA-Z]+_\w+"
    return re.sub(code, r"`\g<0>`", " ".join(text.split()))


def _options(command):
    context = click.Context(command)
    return [
        (f"`{option.get_help_record(context)[0]}`", _prose(option.help))
        for option in command.params
        if isinstance(option, click.Option)
    ]


def command_reference():
    leaves = {name: each for name, each in commands() if not isinstance(each, click.Group)}
    uses = Counter(row for command in leaves.values() for row in _options(command))
    shared = [row for row, count in uses.items() if count > 2]
    yield "### Options of several commands"
    yield _table(("Option", "Meaning"), shared)
    for name, command in leaves.items():
        context = click.Context(command, info_name=name)
        usage = [word for word in command.collect_usage_pieces(context) if word != "[OPTIONS]"]
        yield f"### {name}"
        if usage:
            yield f"`{name} {' '.join(usage)}`"
        for paragraph in inspect.cleandoc(command.help).split("\n\n"):
            if not paragraph.startswith("\b"):
                yield _prose(paragraph)
            elif paragraph.startswith("\b\nExample"):
                yield "\n".join(["```sh", *map(str.strip, paragraph.split("\n")[2:]), "```"])
        rows = _options(command)
        if own := [row for row in rows if row not in shared]:
            yield _table(("Option", "Meaning"), own)
        if flags := [f"`{row[0].strip('`').split()[0]}`" for row in rows if row in shared]:
            yield f"[Shared options](#options-of-several-commands): {', '.join(flags)}."


def _default(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None:
        return "unset"
    is_duration = "parse_duration" in repr(field.metadata)
    return f'`"{value:g}s"`' if is_duration else f"`{json.dumps(value, default=str)}`"


def _is_section(parent, name):
    return parent is settings.Config and any(re.match(rf"`\[{name}\b", title) for title in SECTIONS)


def settings_reference():
    for title, section in SECTIONS.items():
        yield f"### {title}"
        inherited = section.__base__.model_fields if section is not settings.Defaults else {}
        if inherited:
            yield "The keys of `[defaults]` but for `keep_logs`, and:"
        rows = [
            (f"`{field.alias or name}`", _default(field), field.description)
            for name, field in section.model_fields.items()
            if name not in inherited and not _is_section(section, name)
        ]
        yield _table(("Key", "Default", "Meaning"), rows)


PAGES = {DOCS / "cli.md": command_reference, DOCS / "configuration.md": settings_reference}


def renewed(page):
    return "\n".join([page.read_text().partition(MARK)[0] + MARK, "\n\n".join(PAGES[page]()), ""])


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(renewed(each))
