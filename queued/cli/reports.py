"""Defines the commands that look at the queue: status, list, errors and show."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.options import Command
from queued.cli.output import command_line, fields_of, remark, say, say_json, say_json_line
from queued.errors import DatabaseError
from queued.formatting import first_line, relative
from queued.payloads.exact_numbers import dumps

if TYPE_CHECKING:
    from collections.abc import Callable

    from queued.domain.task import TaskRecord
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


def _limit(what: str) -> Callable[[Command], Command]:
    return click.option(
        "--limit",
        type=click.IntRange(0, 2**31 - 2),
        default=50,
        metavar="N",
        help=f"The most {what} to show; 0 is all. Default: 50.",
    )


@click.command("list")
@options.filters
@_limit("tasks")
@options.as_json
@click.pass_obj
def list_tasks(app: App, /, limit: int, as_json: bool, **filters: Any) -> None:
    """List tasks, the newest first.

    Details are a failed task's error, or else its payload -> its result.

    \b
    Example:
      queue list --status error --category 'order:*' --since 2h
    """
    from queued.client.base import producer_of
    from queued.domain.selection import Selection
    from queued.store.queries import scanning, search

    wanted = Selection.of(**filters)
    most = limit + 1 if limit else None
    columns = search.RECORD if as_json else search.PREVIEW
    with producer_of(app.queue).ready().session() as session:
        wanted = scanning.without_payload(session, wanted, limit=most, newest_first=True)
        found = search.tasks(session, wanted, most, newest_first=True, columns=columns)
    tasks = found[: limit or None]
    if as_json:
        say_json(tasks)
    elif tasks:
        _draw_tasks(tasks)
    else:
        remark("No tasks match." if any(filters.values()) else "There are no tasks.")
    if len(found) > len(tasks):
        remark(f"These are the newest {limit:,}. --limit shows more.")


def _draw_tasks(tasks: list[TaskRecord]) -> None:
    from queued.cli.tables import Column, draw, status_text, table

    columns: list[Column | str] = [
        Column("Id", is_number=True),
        "Status",
        "Model",
        "Category",
        Column("Trials", is_number=True, is_optional=True),
        Column("Added", is_optional=True),
        Column("Details", shrinks=True),
    ]
    rows = [
        (
            task.id,
            status_text(task.status),
            task.model,
            task.run_category,
            task.number_of_trials,
            relative(task.created),
            _detail(task),
        )
        for task in tasks
    ]
    draw(table(columns, rows))


def _detail(task: TaskRecord) -> str:
    if task.status == "Error" or task.result_lost:
        retry = f"(retry {relative(task.run_at)}) " if task.run_at else ""
        return f"{retry}{task.error_type or 'Error'}: {first_line(task.error)}"
    payload, result = (
        first_line(dumps(value, ensure_ascii=False)) for value in (task.payload, task.result)
    )
    if task.result is not None:
        return f"{payload} -> {result}"
    return payload if task.payload else ""


@click.command()
@options.error_filters
@_limit("groups")
@options.as_json
@click.pass_obj
def errors(app: App, /, limit: int, as_json: bool, **filters: Any) -> None:
    """Group the failed tasks by service and type of error.

    Final counts those that will not be retried unless you ask. Failed undo tasks come first.

    \b
    Example:
      queue errors --since 6h
    """
    from queued.cli.tables import Column, draw, table

    found = app.queue.errors(limit=limit + 1 if limit else None, **filters)
    groups = found[: limit or None]
    if as_json:
        say_json(groups)
    elif not groups:
        say("No failed tasks match." if any(filters.values()) else "No tasks are in Error.")
    else:
        columns: list[Column | str] = [
            Column("Tasks", is_number=True),
            Column("Final", is_number=True),
            "Model",
            "Error type",
            Column("Last failed", is_optional=True),
            Column("Example", is_number=True),
            Column("Message", shrinks=True),
        ]
        rows = [
            (
                f"{group.count:,}",
                f"{group.final:,}",
                f"{group.model} (undo)" if group.undos else group.model,
                group.error_type or "",
                relative(group.last_failed),
                group.last_id,
                first_line(group.message),
            )
            for group in groups
        ]
        draw(table(columns, rows))
        first = filters | {"model": groups[0].model, "error_type": groups[0].error_type}
        remark()
        remark(f"To see one:             {command_line('show', groups[0].last_id)}")
        if groups[0].error_type:
            remark(f"To replay the top line: {command_line('retry', **first)}")
    if len(found) > len(groups):
        remark(f"These are the largest {limit:,}. --limit shows more.")


@click.command()
@click.argument("task_id", type=options.TASK_ID, metavar="ID")
@options.as_json
@click.pass_obj
def show(app: App, task_id: int, as_json: bool) -> None:
    """Show one task: why it waits, its history and its tree.

    \b
    Example:
      queue show 18423
    """
    details = app.queue.details(task_id)
    if as_json:
        extras = fields_of(details)
        say_json(fields_of(extras.pop("task")) | extras)
    else:
        from queued.cli.tables import draw
        from queued.cli.task_view import describe

        draw(*describe(details))
