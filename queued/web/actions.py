"""Serves the pages that retry and cancel tasks, and gives all actions their addresses."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import urlencode

from flask import Blueprint, Response, request, url_for

from queued.domain.selection import Filters
from queued.domain.task import Status
from queued.errors import TaskNotFound
from queued.formatting import counted, some
from queued.reports.types import Changes
from queued.web import controls
from queued.web.access import author
from queued.web.confirming import ask, report_change
from queued.web.context import queue
from queued.web.tasks import LABELS, read_filters, read_id

# Above this, tasks are only counted: a dry run reads each one.
DRY_RUN_LIMIT = 1000
_OWN_PARAMETERS = ("id", "selected", "back", "from_start", "shown")


class Verb(NamedTuple):
    """Describes retry or cancel: its wording, and the statuses that it applies to."""

    name: str
    past: str
    # The statuses that a filter can select, and those that it does if it names none.
    statuses: tuple[str, ...]
    usual: tuple[str, ...]
    explanation: str
    # What it does in trees, for tasks that are too many to look at.
    in_trees: str


_CANCELLABLE = ("Pending", "Processing", "Error")
RETRY = Verb(
    "Retry",
    "Retried",
    ("Error", "Cancelled", "Complete"),
    ("Error",),
    "A retry grants a fresh set of trials and keeps the history.",
    "Their descendants are included. A parent that has ended stays as it is.",
)
RETRY_FROM_START = RETRY._replace(
    explanation=f"{RETRY.explanation} The checkpoints are dropped, so all their calls are repeated."
)
CANCEL = Verb(
    "Cancel",
    "Cancelled",
    _CANCELLABLE,
    _CANCELLABLE,
    "A cancelled task stays in the table and can be retried. A running one is stopped.",
    "Their descendants are included. A parent with break_on_child_fail fails, with its tree.",
)


def retry() -> Response | str:
    if request.args.get("from_start") == "1":
        return _change_tasks(RETRY_FROM_START, partial(queue().retry, from_start=True))
    return _change_tasks(RETRY, queue().retry)


def cancel() -> Response | str:
    return _change_tasks(CANCEL, queue().cancel)


def _change_tasks(verb: Verb, change: Callable[..., Changes]) -> Response | str:
    filters = read_filters(*_OWN_PARAMETERS)
    ids = sorted({read_id(text) for text in request.args.getlist("id")}) or None
    if ids is None:
        if "selected" in request.args:
            return ask("No task is selected", ["Tick the box beside each task first."])
        given = filters.copy()
        filters["status"] = [s for s in filters.get("status") or verb.usual if s in verb.statuses]
        if not filters["status"]:
            return _nothing_to(verb, given)
    elif verb is CANCEL:
        # Only the status must be as shown, or a task that keeps snoozing could not be cancelled.
        filters.pop("unchanged_since", None)
    if request.method == "POST":
        return _carry_out(verb, partial(change, **author()), ids, filters)
    return _ask_about_tasks(verb, change, ids, filters)


def _carry_out(
    verb: Verb, change: Callable[..., Changes], ids: list[int] | None, filters: Filters
) -> Response:
    """Change the tasks that are still as the confirmation showed them."""
    notes, offer = [], None
    if ids is None:
        changes = change(None, **filters)
    else:
        statuses = _statuses(ids)
        shown = dict(zip(ids, request.args.get("shown", "").split(","), strict=False))
        same = [each for each, status in statuses.items() if shown.get(each) in (status, "", None)]
        filters.setdefault("status", {statuses[each] for each in same})
        changes = _change_existing(change, same, filters)
        notes = _left_out(ids, statuses, changes)
        started = [each for each in statuses.keys() - same if statuses[each] == Status.PROCESSING]
        if verb is CANCEL and started:
            offer = url_for(".cancel", id=sorted(started), back=request.args.get("back"))
            notes.insert(0, f"{_numbered(sorted(started))} started meanwhile, and still runs.")
    done = f"{verb.past} {counted(_count(changes), 'task')}."
    notice = " ".join([done, *notes, *_effects(changes)])
    return report_change(notice, is_warning=bool(notes) or not _count(changes), to=offer)


def _count(changes: Changes) -> int:
    """Count the tasks that change. A parent that waits stays as it is, while its children do."""
    return len(changes) or changes.descendants


def _ask_about_tasks(
    verb: Verb, change: Callable[..., Changes], ids: list[int] | None, filters: Filters
) -> str:
    scope = {label: request.args.get(name) for name, label in LABELS.items()}
    limits = {}
    # What fails again while the question is on the screen was not counted, so it stays.
    if verb is not CANCEL or (ids is None and set(filters["status"] or ()) != set(verb.statuses)):
        limits["unchanged_since"] = str(filters.setdefault("unchanged_since", queue().now()))
    if ids:
        statuses = _statuses(ids)
        changes = _change_existing(partial(change, dry_run=True), list(statuses), filters)
        count, effects = _count(changes), _left_out(ids, statuses, changes) + _effects(changes)
        taken = {*changes.ids, *_waiting_parents(statuses, changes)}
        limits["shown"] = ",".join(statuses[each] if each in taken else "-" for each in ids)
        for status in Status:
            scope[status] = _numbered([each for each in changes.ids if statuses[each] == status])
        if not count:
            if verb is not CANCEL and Status.PROCESSING in statuses.values():
                effects.append("A parent that waits runs its hooks once its children have ended.")
            return ask(f"Nothing to {verb.name.lower()}", effects)
    else:
        scope["Status"] = ", ".join(filters["status"] or ())
        # So do tasks that are added meanwhile.
        newest = queue().list(limit=1, newest_first=True, brief=True)
        limits["before"] = str(filters.setdefault("before", newest[0].id + 1 if newest else 0))
        count, effects = queue().count(**filters), [verb.in_trees]
        if count <= DRY_RUN_LIMIT:
            changes = change(None, dry_run=True, **filters)
            count, effects = len(changes), _effects(changes)
            scope["Ids"] = _numbered(changes.ids)
        if not count:
            return _nothing_to(verb, read_filters(*_OWN_PARAMETERS))
    request_text = f"{verb.name} {counted(count, 'task')}"
    return ask(
        f"{request_text}?",
        [verb.explanation, *effects],
        button=request_text,
        scope={label: value for label, value in scope.items() if value},
        limits=limits,
    )


def _waiting_parents(statuses: dict[int, str], changes: Changes) -> list[int]:
    """Return the chosen tasks whose descendants may be what changes."""
    running = [each for each, status in statuses.items() if status == Status.PROCESSING]
    return running if changes.descendants and not changes.ids else []


def _statuses(ids: list[int]) -> dict[int, str]:
    """Return the status of each of the tasks that still exists."""
    found = (queue().list(brief=True, after=each - 1, before=each + 1) for each in ids if each)
    return {task.id: task.status for tasks in found for task in tasks}


def _change_existing(change: Callable[..., Changes], ids: list[int], filters: Filters) -> Changes:
    """Change tasks by id, without any that is deleted at the last moment."""
    while ids:
        try:
            return change(ids, **filters)
        except TaskNotFound as error:
            ids = [each for each in ids if each != error.args[0]]
    return Changes()


def _left_out(ids: list[int], statuses: dict[int, str], changes: Changes) -> list[str]:
    deleted = [each for each in ids if each not in statuses]
    explained = {*changes.ids, *changes.skipped, *changes.replaced}
    explained |= {*changes.undoing, *changes.left_behind, *_waiting_parents(statuses, changes)}
    others = [f"#{each} ({status})" for each, status in statuses.items() if each not in explained]
    why = "Left alone because of their status, or because they have changed since they were shown"
    found = [
        (deleted, f"Deleted meanwhile: {_numbered(deleted)}."),
        (
            changes.skipped,
            f"Skipped, as they are Complete: {_numbered(changes.skipped)}. "
            'To repeat one, choose "Run again" on its page.',
        ),
        (
            changes.replaced,
            f"Replaced by a newer debounced task, so not retried: {_numbered(changes.replaced)}.",
        ),
        (changes.undoing, f"Their undo tasks have yet to end: {_numbered(changes.undoing)}."),
        (
            changes.left_behind,
            f"Their workflow has gone on without them: {_numbered(changes.left_behind)}.",
        ),
        (others, f"{why}: {some(others)}."),
    ]
    return [sentence for applies, sentence in found if applies]


def _effects(changes: Changes) -> list[str]:
    found = [
        (
            changes.failed_ancestors,
            f"This ends the whole tree: {_numbered(changes.failed_ancestors)} failing with it, "
            f"because of break_on_child_fail, and {counted(changes.relatives, 'more task')} "
            "cancelled.",
        ),
        (changes.repeated, f"Already succeeded, and run again: {_numbered(changes.repeated)}."),
        (changes.descendants and changes.ids, f"Descendants included: {changes.descendants:,}."),
        (changes.stopping, f"Running, so to be stopped: {len(changes.stopping):,}."),
        (changes.released, f"No longer held: {some(changes.released)}."),
        (
            changes.final_parents,
            "A parent that has ended stays as it is, until you retry it too: "
            f"{_numbered(changes.final_parents)}.",
        ),
    ]
    return [sentence for applies, sentence in found if applies]


def _numbered(ids: list[int]) -> str:
    return some([f"#{task_id}" for task_id in ids])


def _nothing_to(verb: Verb, filters: Filters) -> str:
    """Say why no task that matches is changed, and offer those that only a status filter takes."""
    title, wanted = f"Nothing to {verb.name.lower()}", filters.get("status")
    found = [
        status
        for status in (Status if wanted is None else wanted)
        if queue().list(limit=1, brief=True, **filters | {"status": status})
    ]
    if not found:
        return ask(title, ["No task matches any more."])
    reasons = [f"The tasks that match are {' or '.join(found)}."]
    others = [status for status in found if status in verb.statuses and status not in verb.usual]
    if wanted is None and others:
        reasons.append(f"Without a status filter, only tasks in {verb.usual[0]} are taken.")
    elif set(found) & set(verb.statuses):
        reasons.append("Their tree or their workflow keeps them as they are. Their pages say more.")
    else:
        reasons.append(f"Only {', '.join(verb.statuses)} tasks can be {verb.past.lower()}.")
    given = request.args.to_dict(flat=False)
    offers = {
        f"{verb.name} the {status} ones": f"?{urlencode(given | {'status': status}, doseq=True)}"
        for status in (others if wanted is None else ())
    }
    return ask(title, reasons, offers=offers)


blueprint = Blueprint("actions", __name__)
for _view in retry, cancel, controls.signal, controls.pause, controls.resume, controls.run:
    blueprint.add_url_rule(f"/{_view.__name__}", view_func=_view, methods=["GET", "POST"])
