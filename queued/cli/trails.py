"""Defines `queue logs` and `queue audit`, which say what a task printed and who changed it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import remark, say_json, say_json_line
from queued.errors import DatabaseError
from queued.formatting import log_line, utc

if TYPE_CHECKING:
    from rich.console import RenderableType

    from queued.client.queue import Queue
    from queued.reports.types import AuditEntry, LogLine

_POLL_SECONDS = 0.5
# Whether the task has ended is asked after so many polls, which its last lines may also need.
_QUIET_POLLS = 3


@click.command()
@click.argument("task_id", type=options.TASK_ID, metavar="ID")
@click.option("--follow", "-f", is_flag=True, help="Print new lines until the task has ended.")
@click.option("--trial", type=click.IntRange(1), metavar="N", help="Only the lines of this trial.")
@options.as_json
@click.pass_obj
def logs(app: App, task_id: int, follow: bool, trial: int | None, as_json: bool) -> None:
    """Print what a task has logged and printed.

    Times are in UTC. With --follow, --json prints an object per line.

    \b
    Example:
      queue logs 18423 --follow
    """
    found = _followed(app.queue, task_id) if follow else app.queue.logs(task_id)
    lines = (line for line in found if trial in (None, line.trial))
    if as_json and not follow:
        say_json(list(lines))
        return
    shown = None
    with contextlib.suppress(KeyboardInterrupt):
        for line in lines:
            if as_json:
                say_json_line(line)
            else:
                heading = "" if line.trial == shown else f"Trial {line.trial}\n"
                click.echo(heading + log_line(line.at, line.level, line.text))
            shown = line.trial
        if shown is None:
            which = "" if trial is None else f" in trial {trial}"
            remark(f"No log is kept of task {task_id}{which}.")


def _followed(queue: Queue, task_id: int) -> Iterator[LogLine]:
    """Yield a task's lines as they come. An outage of the database only delays them."""
    lines, after, quiet_polls, has_ended = queue.logs(task_id), 0, 0, queue.get(task_id).final
    while True:
        yield from lines
        after = lines[-1].id if lines else after
        quiet_polls = 0 if lines else quiet_polls + 1
        try:
            if quiet_polls >= _QUIET_POLLS:
                if has_ended:
                    return
                quiet_polls, has_ended = 0, queue.get(task_id).final
            time.sleep(_POLL_SECONDS)
            lines = queue.logs(task_id, after)
        except DatabaseError as error:
            remark(f"Waiting for the database: {error}")
            time.sleep(5)
            lines, quiet_polls = [], 0


@click.command()
@click.option("--task", "task_id", type=options.TASK_ID, help="Only what was done to this task.")
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    default=50,
    metavar="N",
    help="The most entries to show. Default: 50.",
)
@options.as_json
@click.pass_obj
def audit(app: App, task_id: int | None, limit: int, as_json: bool) -> None:
    """List who has changed the queue and why, the newest first.

    \b
    Example:
      queue audit --task 18423
    """
    from queued.cli.tables import draw

    found = app.queue.audit(task_id, limit=limit + 1)
    if as_json:
        say_json(found[:limit])
    elif found:
        draw(audit_table(found[:limit]))
    else:
        remark("Nothing is recorded" + (f" about task {task_id}." if task_id else "."))
    if len(found) > limit:
        remark(f"These are the newest {limit:,}. --limit shows more.")


def audit_table(entries: list[AuditEntry]) -> RenderableType:
    from queued.cli.tables import Column, table

    columns: list[Column | str] = [Column("When", is_exact=True), "Who", "Action", "What"]
    rows = [
        (utc(each.at), each.by, each.action, each.subject, each.tasks or "", each.reason or "")
        for each in entries
    ]
    return table([*columns, Column("Tasks", is_number=True), "Reason"], rows)
