"""Defines the commands that change tasks, and `signal`, `pause`, `resume` and `cleanup`."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.options import Command
from queued.cli.output import command_line, fields_of, remark, report, say, say_json
from queued.domain.audit import Author
from queued.errors import InvalidInput, QueuedError
from queued.formatting import counted, first_line, some, utc
from queued.parsing.patterns import covers
from queued.payloads.exact_numbers import dumps
from queued.payloads.keys import KeyEdits, parse_key, parse_rename, parse_setting
from queued.payloads.values import USER_INPUT, load_json

if TYPE_CHECKING:
    from queued.reports.types import Changes, Edits

_PAST_TENSE = {"retry": "Retried", "cancel": "Cancelled"}
# The command does not fail for a task that already has this status.
_TARGET_STATUS = {"retry": "Pending", "cancel": "Cancelled"}


def _selection_options(command: Command) -> Command:
    for option in (
        click.pass_obj,
        options.as_json,
        options.audited,
        options.dry_run,
        options.everything,
        options.filters,
        click.argument("ids", type=options.TASK_ID, nargs=-1, metavar="[ID]..."),
    ):
        command = option(command)  # type: ignore[assignment]
    return command


@click.command()
@click.option(
    "--from-start", is_flag=True, help="Drop their checkpoints, so that all is done again."
)
@_selection_options
def retry(app: App, **given: Any) -> None:
    """Run failed tasks again, with a fresh set of trials.

    Choose them by id, by filters or with --all. Filters choose among the tasks in Error, unless
    --status says otherwise. The history, the count of trials and the checkpoints are kept. A
    Complete task without children is skipped, unless you give --from-start or --status complete.
    It then runs without its checkpoints.

    \b
    Example:
      queue retry --model shop.label --error-type ConnectionError
    """
    _change(app, "retry", **given)


@click.command()
@_selection_options
def cancel(app: App, **given: Any) -> None:
    """Cancel tasks and their descendants, and stop those that run.

    Choose them by id, by filters or with --all, among those that are unfinished or in Error.

    \b
    Example:
      queue cancel 18423
      queue cancel --category 'import:*' --dry-run
    """
    _change(app, "cancel", **given)


def _change(
    app: App,
    verb: str,
    ids: tuple[int, ...],
    everything: bool,
    dry_run: bool,
    as_json: bool,
    author: Author,
    from_start: bool = False,
    **filters: Any,
) -> None:
    has_filters = any(value is not None for value in filters.values())
    _check_selection(verb, ids, everything, has_filters)
    change = partial(app.queue.retry, from_start=True) if from_start else getattr(app.queue, verb)
    changes = change(ids or None, all=everything, dry_run=dry_run, **author, **filters)
    if as_json:
        say_json({**fields_of(changes), "dry_run": dry_run})
    else:
        _print_changes(changes, verb, dry_run)
    if changes.skipped:
        again = command_line("retry", "--from-start", *map(str, changes.skipped[:10]))
        remark(f"Skipped what is Complete: {some(changes.skipped)}. To do its work again: {again}")
    if changes.replaced:
        remark(f"Replaced by a newer debounced task, so not retried: {some(changes.replaced)}.")
    if changes.undoing:
        remark(f"Not retried until their undo tasks have ended: {some(changes.undoing)}.")
    if changes.left_behind:
        remark(
            f"Not retried, as their workflow has gone on or was undone: "
            f"{some(changes.left_behind)}. Retry the workflow instead."
        )
    if not any(filters.values()):
        refused = {*changes.skipped, *changes.undoing, *changes.left_behind}
        others = set(ids).difference(changes.ids, refused, changes.replaced)
        left = [app.queue.get(task_id) for task_id in sorted(others)]
        for task in left:
            remark(f"Task {task.id} is {task.status}, so there is nothing to {verb}.")
        if refused or any(task.status != _TARGET_STATUS[verb] for task in left):
            raise SystemExit(1)


def _check_selection(verb: str, ids: tuple[int, ...], everything: bool, has_filters: bool) -> None:
    """Refuse a command that is to change tasks, and does not say clearly which."""
    if not (ids or everything or has_filters):
        raise InvalidInput(
            f"say which tasks to {verb}: give ids, a filter such as --model, or --all"
        )
    if ids and everything:
        raise InvalidInput("give ids or --all, not both")


def _print_changes(changes: Changes, verb: str, dry_run: bool) -> None:
    did = f"Would {verb}" if dry_run else _PAST_TENSE[verb]
    below = f" and {counted(changes.descendants, 'descendant')}" if changes.descendants else ""
    which = f": {some(changes.ids)}" if changes.ids else ""
    say(f"{did} {counted(len(changes.ids), 'task')}{below}{which}.")
    if changes.stopping:
        say(f"{'Would stop' if dry_run else 'Stopping'} what runs now: {some(changes.stopping)}.")
    if changes.repeated:
        runs = "would run" if dry_run else "runs"
        say(f"What had succeeded {runs} again: {some(changes.repeated)}.")
    if changes.final_parents:
        parents = command_line("retry", *map(str, changes.final_parents[:10]))
        say(f"A parent that has ended stays as it is. To run its hooks again: {parents}")
    if changes.failed_ancestors:
        say(
            f"Because of break_on_child_fail, that {'would fail' if dry_run else 'fails'} "
            f"{some(changes.failed_ancestors)} too, and {'cancel' if dry_run else 'cancels'} "
            f"{counted(changes.relatives, 'more task')} of the tree."
        )
    if changes.released:
        held = counted(len(changes.released), "held category", "held categories")
        say(f"That {'would release' if dry_run else 'releases'} {held}: {some(changes.released)}.")


def _json_value(text: str) -> object:
    from queued.payloads.values import NotJson

    try:
        return load_json(text, "it", USER_INPUT)
    except NotJson as error:
        examples = """'{"reference": "A1"}' or '"text"'"""
        raise InvalidInput(f"{error}; quote it for the shell, as in {examples}") from None


@click.command()
@click.argument("name")
@click.argument("value", type=options.Parsed("json", _json_value), required=False, metavar="[JSON]")
@options.audited
@options.as_json
@click.pass_obj
def signal(app: App, name: str, value: object, author: Author, as_json: bool) -> None:
    """Send a signal to the tasks that wait for it.

    It also reaches tasks that begin to wait later. The first value wins: sending a signal again
    changes nothing.

    \b
    Example:
      queue signal paid:7 '{"reference": "A1"}'
    """
    sent = app.queue.signal(name, value, **author)
    text = f"Sent {name}." if sent else f"{name} was sent already, and keeps its first value."
    report(as_json, {"signal": name, "sent": sent}, text)


@click.command()
@click.argument("category", shell_complete=options.complete_category)
@options.audited
@options.as_json
@click.pass_obj
def pause(app: App, category: str, author: Author, as_json: bool) -> None:
    """Start no more tasks in a category.

    Running tasks finish, and tasks can still be added. A trailing * matches a prefix, so '*' pauses
    everything.

    \b
    Example:
      queue pause 'order:*'
    """
    changed = app.queue.pause(category, **author)
    text = f"Paused {category}." if changed else f"{category} is paused already."
    report(as_json, {"category": category, "changed": changed}, text)
    if not app.queue.list(category=category, limit=1, brief=True):
        remark(f"No task is in {category} so far. To undo: {command_line('resume', category)}")


@click.command()
@click.argument("category", shell_complete=options.complete_category)
@options.audited
@options.as_json
@click.pass_obj
def resume(app: App, category: str, author: Author, as_json: bool) -> None:
    """Lift the pause of a category.

    A prefix lifts every pause that it covers.

    \b
    Example:
      queue resume 'order:*'
    """
    lifted = app.queue.resume(category, **author)
    paused = app.queue.paused()
    wider = [pattern for pattern in paused if covers(pattern, category)]
    if as_json:
        say_json({"resumed": lifted, "paused": paused})
    elif lifted:
        say(f"Resumed {some(lifted)}.")
    elif not wider:
        say(f"{category} is not paused." + (f" These are: {some(paused)}." if paused else ""))
    if wider:
        raise QueuedError(
            f"{category} stays paused as part of {wider[0]}; "
            f"lift that with: {command_line('resume', wider[0])}"
        )


@click.command()
@click.option(
    "--older-than",
    type=options.PAST,
    required=True,
    help='An age (30d, "6 months ago") or a date (UTC).',
)
@options.dry_run
@options.audited
@options.as_json
@click.pass_obj
def cleanup(app: App, older_than: str, dry_run: bool, author: Author, as_json: bool) -> None:
    """Delete old finished tasks, and old signals.

    A task's history, log and checkpoints go with it. Only whole trees are deleted, and never a
    task that holds its category.

    \b
    Example:
      queue cleanup --older-than '6 months ago'
    """
    from queued.parsing.times import parse_past

    before = parse_past(older_than, datetime.now(UTC))
    count = app.queue.cleanup(older_than, dry_run=dry_run, **author)
    did = "Would delete" if dry_run else "Deleted"
    text = f"{did} {counted(count, 'task')} that finished before {utc(before)}."
    report(as_json, {"deleted": count, "before": before, "dry_run": dry_run}, text)


@click.command()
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
@_selection_options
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
    author = given.pop("author")
    change = KeyEdits(*map(given.pop, KeyEdits._fields))
    has_filters = any(value is not None for value in given.values())
    if not any(change):
        raise InvalidInput("say what to change: give --set, --unset or --rename")
    _check_selection("edit", ids, everything, has_filters)

    example: list[str] = []

    def change_noting_example(payload: dict[str, Any]) -> dict[str, Any]:
        if example:
            return change(payload)
        before = dumps(payload, ensure_ascii=False)
        after = dumps(change(payload), ensure_ascii=False)
        example.extend([before, after] if before != after else [])
        return payload

    edits = app.queue.edit(
        change_noting_example, ids or None, all=everything, dry_run=dry_run, **author, **given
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
