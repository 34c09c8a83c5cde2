"""Defines the options and parameter types that several commands share."""

import contextlib
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, TypeVar

import click

from queued.cli.app import App
from queued.domain.audit import Author, local_user
from queued.errors import InvalidInput, QueuedError
from queued.formatting import printable

Command = TypeVar("Command", bound=Callable[..., Any])


STATUSES = ("Pending", "Processing", "Complete", "Error", "Cancelled")


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Parses a parameter with a function, and reports its errors under the option's name."""

    def __init__(self, name: str, read: Callable[[str], Any]) -> None:
        self.name = name
        self._read = read

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._read(value) if isinstance(value, str) else value
        except InvalidInput as error:
            self.fail(printable(str(error)), param, ctx)


def _duration(text: str) -> float:
    from queued.parsing.times import parse_duration

    return parse_duration(text)


def _past(text: str) -> Any:
    from queued.parsing.times import parse_past

    # Only checked here: an age is counted from the database's clock.
    parse_past(text, datetime.now(UTC))
    return text


def _statuses(text: str) -> list[str]:
    from queued.domain.task import Status

    return [Status.parse(name).value for name in text.split(",")]


def _payload_condition(text: str) -> str:
    from queued.payloads.keys import parse_condition

    parse_condition(text)
    return text


def _task_id(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) < 2**63):
        raise InvalidInput(f'"{text}" is not a task id; give the number that `queue add` printed')
    return int(text)


DURATION = Parsed("duration", _duration)
PAST = Parsed("when", _past)
TASK_ID = Parsed("id", _task_id)


def _completing(names: Callable[[App], Iterable[str]]) -> Callable[..., list[str]]:
    def complete(ctx: click.Context, _param: click.Parameter, typed: str) -> list[str]:
        # No database is opened: a key press must neither create one nor wait for one.
        with contextlib.suppress(QueuedError):
            known = names(App(**ctx.find_root().params))
            return [name for name in known if name.lower().startswith(typed.lower())]
        return []

    return complete


complete_model = _completing(lambda app: [known.model for known in app.services])
complete_category = _completing(lambda app: app.config.categories)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run = click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
everything = click.option(
    "--all", "everything", is_flag=True, help="Every task that it applies to."
)
category = click.option(
    "--category",
    metavar="NAME",
    shell_complete=complete_category,
    help="Only this category. A trailing * matches a prefix; double it for a star.",
)
_status = click.option(
    "--status",
    type=Parsed("status", _statuses),
    multiple=True,
    callback=lambda _ctx, _param, given: [name for names in given for name in names] or None,
    shell_complete=_completing(lambda _app: STATUSES),
    help=f"{', '.join(STATUSES)}, in any letter case. Repeatable.",
)
_FILTERS = (
    category,
    click.option(
        "--model",
        metavar="MODEL",
        shell_complete=complete_model,
        help="Only this service. A trailing * matches a prefix.",
    ),
    click.option(
        "--payload",
        type=Parsed("key=value", _payload_condition),
        multiple=True,
        callback=lambda _ctx, _param, given: list(given) or None,
        help="The payload has this value, as in order=18423 or customer.id=7. Repeatable.",
    ),
    click.option("--error-type", metavar="NAME", help="The class name of the last failure."),
    click.option("--error", metavar="TEXT", help="The last failure contains this text."),
    click.option("--parent", type=TASK_ID, help="Only the children of this task."),
    click.option("--since", type=PAST, help="Only since then: an age (2h) or a date (UTC)."),
    click.option(
        "--unchanged-since",
        type=PAST,
        help="Only tasks that have not started or ended since then.",
    ),
)


def audited(command: Command) -> Command:
    """Add --reason. The command gets it as `author`, with who is running it."""

    def author(_ctx: click.Context, _param: click.Parameter, reason: str | None) -> Author:
        return {"by": local_user(), "reason": reason}

    help_text = "Why, for the audit trail."
    option = click.option("--reason", "author", metavar="TEXT", callback=author, help=help_text)
    return option(command)


def error_filters(command: Command) -> Command:
    for option in reversed(_FILTERS):
        command = option(command)
    return command


def filters(command: Command) -> Command:
    """Add the filter options, under the names that the client's methods take."""
    return _status(error_filters(command))
