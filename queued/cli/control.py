"""Defines the commands that change the queue: retry, cancel, signal, pause, resume and cleanup."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from queued.cli import options
from queued.cli.app import App
from queued.cli.output import command_line, fields_of, remark, say, say_json
from queued.errors import InvalidInput, QueuedError
from queued.formatting import counted, some, utc

if TYPE_CHECKING:
    from queued.cli.options import Command
    from queued.reports.types import Changes

_PAST_TENSE = {"retry": "Retried", "cancel": "Cancelled"}
# The command does not fail for a task that already has this status.
_TARGET_STATUS = {"retry": "Pending", "cancel": "Cancelled"}


def _selection_options(command: Command) -> Command:
    for option in (
        click.pass_obj,
        options.as_json,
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
    from_start: bool = False,
    **filters: Any,
) -> None:
    has_filters = any(value is not None for value in filters.values())
    options.check_selection(verb, ids, everything, has_filters)
    change = partial(app.queue.retry, from_start=True) if from_start else getattr(app.queue, verb)
    changes = change(ids or None, all=everything, dry_run=dry_run, **filters)
    if as_json:
        say_json({**fields_of(changes), "dry_run": dry_run})
    else:
        _print_changes(changes, verb, dry_run)
    if changes.skipped:
        again = command_line("retry", "--from-start", *map(str, changes.skipped[:10]))
        remark(f"Skipped what is Complete: {some(changes.skipped)}. To do its work again: {again}")
    if changes.replaced:
        remark(f"Replaced by a newer debounced task, so not retried: {some(changes.replaced)}.")
    if not any(filters.values()):
        others = set(ids).difference(changes.ids, changes.skipped, changes.replaced)
        left = [app.queue.get(task_id) for task_id in sorted(others)]
        for task in left:
            remark(f"Task {task.id} is {task.status}, so there is nothing to {verb}.")
        if changes.skipped or any(task.status != _TARGET_STATUS[verb] for task in left):
            raise SystemExit(1)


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
    from queued.payloads.values import USER_INPUT, NotJson, load_json

    try:
        return load_json(text, "it", USER_INPUT)
    except NotJson as error:
        examples = """'{"reference": "A1"}' or '"text"'"""
        raise InvalidInput(f"{error}; quote it for the shell, as in {examples}") from None


@click.command()
@click.argument("name")
@click.argument("value", type=options.Parsed("json", _json_value), required=False, metavar="[JSON]")
@options.as_json
@click.pass_obj
def signal(app: App, name: str, value: object, as_json: bool) -> None:
    """Send a signal to the tasks that wait for it.

    It also reaches tasks that begin to wait later. The first value wins: sending a signal again
    changes nothing.

    \b
    Example:
      queue signal paid:7 '{"reference": "A1"}'
    """
    sent = app.queue.signal(name, value)
    if as_json:
        say_json({"signal": name, "sent": sent})
    else:
        say(f"Sent {name}." if sent else f"{name} was sent already, and keeps its first value.")


@click.command()
@click.argument("category", shell_complete=options.complete_category)
@options.as_json
@click.pass_obj
def pause(app: App, category: str, as_json: bool) -> None:
    """Start no more tasks in a category.

    Running tasks finish, and tasks can still be added. A trailing * matches a prefix, so '*' pauses
    everything.

    \b
    Example:
      queue pause 'order:*'
    """
    changed = app.queue.pause(category)
    if as_json:
        say_json({"category": category, "changed": changed})
    else:
        say(f"Paused {category}." if changed else f"{category} is paused already.")
    if not app.queue.list(category=category, limit=1, brief=True):
        remark(f"No task is in {category} so far. To undo: {command_line('resume', category)}")


@click.command()
@click.argument("category", shell_complete=options.complete_category)
@options.as_json
@click.pass_obj
def resume(app: App, category: str, as_json: bool) -> None:
    """Lift the pause of a category.

    A prefix lifts every pause that it covers.

    \b
    Example:
      queue resume 'order:*'
    """
    from queued.parsing.patterns import covers

    lifted = app.queue.resume(category)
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
@options.as_json
@click.pass_obj
def cleanup(app: App, older_than: str, dry_run: bool, as_json: bool) -> None:
    """Delete old finished tasks, and old signals.

    A task's history and checkpoints go with it. Only whole trees are deleted, and never a task that
    holds its category.

    \b
    Example:
      queue cleanup --older-than '6 months ago'
    """
    from datetime import UTC, datetime

    from queued.parsing.times import parse_past

    before = parse_past(older_than, datetime.now(UTC))
    count = app.queue.cleanup(older_than, dry_run=dry_run)
    if as_json:
        say_json({"deleted": count, "before": before, "dry_run": dry_run})
    else:
        did = "Would delete" if dry_run else "Deleted"
        say(f"{did} {counted(count, 'task')} that finished before {utc(before)}.")
