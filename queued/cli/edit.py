"""Defines `queue edit`, which repairs payloads."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import fields_of, remark, say, say_json
from queued.errors import InvalidInput
from queued.formatting import counted, first_line, some
from queued.payloads.exact_numbers import dumps
from queued.payloads.keys import KeyEdits, parse_key, parse_rename, parse_setting

if TYPE_CHECKING:
    from queued.reports.types import Edits


@click.command()
@click.argument("ids", type=options.TASK_ID, nargs=-1, metavar="[ID]...")
@click.option(
    "--rename",
    "renames",
    type=options.Parsed("old=new", parse_rename),
    multiple=True,
    help="Move a value to another key, if the payload has it. Repeatable.",
)
@click.option(
    "--unset",
    "removals",
    type=options.Parsed("key", parse_key),
    multiple=True,
    help="Remove a key. Repeatable.",
)
@click.option(
    "--set",
    "settings",
    type=options.Parsed("key=json", parse_setting),
    multiple=True,
    help="Give a key this value. Repeatable.",
)
@options.filters
@options.everything
@options.dry_run
@options.as_json
@click.pass_obj
def edit(
    app: App, /, ids: tuple[int, ...], everything: bool, dry_run: bool, as_json: bool, **given: Any
) -> None:
    """Change the payloads of tasks that are not running.

    Choose them by id, by filters or with --all, among those that are Pending, in Error or
    Cancelled. It renames, then unsets, then sets; customer.id is a nested key. If one payload
    cannot be changed so, none is. `queue show` keeps the old payload. A failed task still needs
    `queue retry`.

    \b
    Example:
      queue edit --model shop.label --rename order_id=order --dry-run
      queue edit 18423 --set 'carrier="DHL"' --unset express
    """
    change = KeyEdits(*map(given.pop, KeyEdits._fields))
    has_filters = any(value is not None for value in given.values())
    if not any(change):
        raise InvalidInput("say what to change: give --set, --unset or --rename")
    options.check_selection("edit", ids, everything, has_filters)

    example: list[str] = []

    def change_noting_example(payload: dict[str, Any]) -> dict[str, Any]:
        if example:
            return change(payload)
        before = dumps(payload, ensure_ascii=False)
        after = dumps(change(payload), ensure_ascii=False)
        example.extend([before, after] if before != after else [])
        return payload

    edits = app.queue.edit(
        change_noting_example, ids or None, all=everything, dry_run=dry_run, **given
    )
    if as_json:
        say_json({**fields_of(edits), "dry_run": dry_run})
    else:
        _print_edits(edits, example, dry_run)
    _remark_on_those_left(edits)
    left = set() if has_filters else set(ids).difference(edits.ids, edits.skipped, edits.unreadable)
    for task in map(app.queue.get, sorted(left)):
        if task.status in ("Processing", "Complete"):
            remark(f"Task {task.id} is {task.status}, so it cannot be edited.")
    if edits.skipped or edits.unreadable or len(left) > edits.unchanged:
        raise SystemExit(1)


def _print_edits(edits: Edits, example: list[str], dry_run: bool) -> None:
    which = f": {some(edits.ids)}" if edits.ids else ""
    say(f"{'Would edit' if dry_run else 'Edited'} {counted(len(edits.ids), 'task')}{which}.")
    if dry_run and edits.ids:
        say(f"Task {edits.ids[0]} has: {first_line(example[0])}")
        say(f"It would have: {first_line(example[1])}")
    if edits.unchanged:
        say(f"{counted(edits.unchanged, 'task')} needed no change.")


def _remark_on_those_left(edits: Edits) -> None:
    if edits.skipped:
        remark(f"Not edited, because they started or changed meanwhile: {some(edits.skipped)}.")
    if edits.unreadable:
        remark(
            f"Not edited, because their payload is not a JSON object: {some(edits.unreadable)}. "
            "The dashboard can replace that of a failed task."
        )
