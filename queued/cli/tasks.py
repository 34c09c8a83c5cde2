"""Defines the commands that look at tasks: list, errors and show."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import command_line, fields_of, remark, say, say_json
from queued.formatting import first_line, relative
from queued.payloads.exact_numbers import dumps

if TYPE_CHECKING:
    from collections.abc import Callable

    from queued.cli.options import Command
    from queued.domain.task import TaskRecord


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
    from queued.client.queue import producer_of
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

    Final counts those that will not be retried unless you ask.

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
                group.model,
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
