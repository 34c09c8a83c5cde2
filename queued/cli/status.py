"""Defines `queue status`, which shows the counts once or keeps them up to date."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Any

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import fields_of, say, say_json, say_json_line
from queued.errors import DatabaseError

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from queued.reports.types import QueueStatus


@click.command()
@options.category
@click.option("--no-fold", is_flag=True, help="Give every category a line of its own.")
@click.option(
    "--exact", is_flag=True, help="Count the finished tasks now, even if they are very many."
)
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option(
    "--interval", type=options.DURATION, default="2s", help="How often to look. Default: 2s."
)
@options.as_json
@click.pass_obj
def status(
    app: App,
    category: str | None,
    no_fold: bool,
    exact: bool,
    watch: bool,
    interval: float,
    as_json: bool,
) -> None:
    """Count the tasks in each category, and list the processors.

    Many categories with one prefix share a line, such as order:*. With --watch, --json prints an
    object per line.

    \b
    Example:
      queue status --category 'order:*' --watch
    """
    from queued.cli.status_view import describe
    from queued.cli.tables import draw

    def read() -> QueueStatus:
        return app.queue.status(category, fold=not no_fold, exact=exact)

    if watch:
        try:
            _watch(_poll(read, interval), as_json)
        except KeyboardInterrupt:
            return
    elif as_json:
        say_json(_flattened(read()))
    else:
        draw(*describe(read()))


def _flattened(found: QueueStatus) -> dict[str, Any]:
    """Return the status for JSON, with each count as a key of its category's object."""
    lines = [fields_of(line) for line in found.categories]
    return {**fields_of(found), "categories": [line | line.pop("counts") for line in lines]}


def _poll(
    read: Callable[[], QueueStatus], interval: float
) -> Iterator[QueueStatus | DatabaseError]:
    """Yield the status at each interval, for ever.

    After the first reading, a database error is yielded too: people watch during outages.
    """
    yield read()
    while True:
        time.sleep(max(interval, 0.1))
        try:
            yield read()
        except DatabaseError as error:
            yield error


def _watch(readings: Iterator[QueueStatus | DatabaseError], as_json: bool) -> None:
    from rich.console import Group
    from rich.live import Live

    from queued.cli.status_view import describe_now
    from queued.cli.tables import console, draw

    if as_json:
        for found in readings:
            failed = isinstance(found, DatabaseError)
            say_json_line({"error": str(found)} if failed else _flattened(found))  # type: ignore[arg-type]
    elif sys.stdout.isatty():
        with Live(console=console(), auto_refresh=False) as live:
            for found in readings:
                live.update(Group(*describe_now(found)), refresh=True)
    else:
        for found in readings:
            draw(*describe_now(found))
            say()
