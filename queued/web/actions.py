"""Serves the pages that change the queue: retry, cancel, signal, pause, resume and run.

GET asks for confirmation and gives the count. POST to the same address makes the change.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple
from urllib.parse import urlencode

from flask import Blueprint, Response, render_template, request

from queued.domain.selection import Filters
from queued.domain.task import Status
from queued.errors import TaskNotFound
from queued.formatting import counted, some
from queued.parsing.patterns import covers, is_prefix, stem
from queued.payloads.values import USER_INPUT, check_name, check_pattern, load_json
from queued.reports.types import Changes
from queued.web import navigation
from queued.web.context import cache, queue
from queued.web.tasks import LABELS, read_filters, read_id

# Above this, tasks are only counted: a dry run reads each one.
DRY_RUN_LIMIT = 1000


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
    filters = read_filters("id", "selected", "back", "from_start", "shown")
    ids = sorted({read_id(text) for text in request.args.getlist("id")}) or None
    if ids is None:
        if "selected" in request.args:
            return _ask("No task is selected", ["Tick the box beside each task first."])
        filters["status"] = [s for s in filters.get("status") or verb.usual if s in verb.statuses]
        if not filters["status"]:
            return _nothing_to(verb)
    elif verb is CANCEL:
        # Only the status must be as shown, or a task that keeps snoozing could not be cancelled.
        filters.pop("unchanged_since", None)
    if request.method == "POST":
        return _carry_out(verb, change, ids, filters)
    return _ask_about_tasks(verb, change, ids, filters)


def _carry_out(
    verb: Verb, change: Callable[..., Changes], ids: list[int] | None, filters: Filters
) -> Response:
    """Change the tasks that are still as the confirmation showed them."""
    notes = []
    if ids is None:
        changes = change(None, **filters)
    else:
        statuses = _statuses(ids)
        shown = dict(zip(ids, request.args.get("shown", "").split(","), strict=False))
        same = [each for each, status in statuses.items() if shown.get(each) in (status, "", None)]
        filters.setdefault("status", {statuses[each] for each in same})
        changes = _change_existing(change, same, filters)
        notes = _left_out(ids, statuses, changes)
    done = f"{verb.past} {counted(len(changes), 'task')}."
    return _report_change(" ".join([done, *notes, *_effects(changes)]))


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
        count, effects = len(changes), _left_out(ids, statuses, changes) + _effects(changes)
        limits["shown"] = ",".join(statuses[each] if each in changes.ids else "-" for each in ids)
        for status in Status:
            scope[status] = _numbered([each for each in changes.ids if statuses[each] == status])
        if not count:
            if verb is not CANCEL and Status.PROCESSING in statuses.values():
                effects.append("A parent that waits runs its hooks once its children have ended.")
            return _ask(f"Nothing to {verb.name.lower()}", effects)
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
            return _nothing_to(verb)
    request_text = f"{verb.name} {counted(count, 'task')}"
    return _ask(
        f"{request_text}?",
        [verb.explanation, *effects],
        button=request_text,
        scope={label: value for label, value in scope.items() if value},
        limits=limits,
    )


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
    explained |= {*changes.undoing, *changes.left_behind}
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
        (changes.descendants, f"Descendants included: {changes.descendants:,}."),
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


def _nothing_to(verb: Verb) -> str:
    statuses = f"{', '.join(verb.statuses[:-1])} or {verb.statuses[-1]}"
    return _ask(f"Nothing to {verb.name.lower()}", [f"None of these tasks is {statuses}."])


def signal() -> Response | str:
    name = check_name(request.args.get("signal", ""), "the name of a signal")
    if request.method == "POST":
        text = request.form.get("value", "").strip() or "null"
        is_new = queue().signal(name, load_json(text, "the value", USER_INPUT))
        return _report_change(f"Sent {name}." if is_new else f"{name} was already sent.")
    return _ask(
        f"Send the signal {name}?",
        ["It reaches every task that waits for this name, now or later, and cannot be undone."],
        button="Send the signal",
        asks_for_value=True,
    )


def pause() -> Response | str:
    category = _category()
    if request.method == "POST":
        is_new = queue().pause(category)
        return _report_change(
            f"Paused {_named(category)}." if is_new else f"{category} was already paused."
        )
    waiting = _waiting_in(category)
    return _ask(
        f"Pause {_named(category)}?",
        [f"{waiting} and any new ones will wait until you resume. Running tasks finish."],
        button="Pause",
    )


def resume() -> Response | str:
    category = _category()
    if request.method == "POST":
        lifted = queue().resume(category)
        return _report_change(
            f"Resumed {some(lifted)}." if lifted else f"{category} was not paused."
        )
    pauses = queue().paused()
    lifted = [name for name in pauses if covers(category, name)]
    wider = [name for name in pauses if name not in lifted and covers(name, category)]
    still = [f"It stays paused until you resume {some(wider)}."] if wider else []
    if not lifted:
        return _ask("Nothing to resume", still or [f"{category} is not paused."])
    return _ask(
        f"Resume {_named(category)}?",
        [
            f"This lifts {counted(len(lifted), 'pause')}: {some(lifted)}.",
            f"It has {_waiting_in(category)}.",
            *still,
        ],
        button="Resume",
    )


def run() -> Response | str:
    name = check_name(request.args.get("schedule", ""), "schedule")
    found = next((each for each in queue().schedules(1, search=name) if each.name == name), None)
    if found is None:
        return _ask("Nothing to run", [f"There is no schedule {name}."])
    if request.method == "POST":
        task_id = queue().run_schedule(name)
        if task_id == found.last_task_id:
            return _report_change(f"Added nothing: task #{task_id} of {name} is unfinished.")
        return _report_change(f"Added task #{task_id} for {name}.")
    effects = [
        f"This adds one {found.model} task to {found.run_category}. The next tick stays as it is.",
        "It adds nothing while the schedule's last task is unfinished.",
    ]
    return _ask(f"Run {name} now?", effects, button="Run now")


def _category() -> str:
    """Return the category to pause or resume. An empty search box lists them all."""
    given = request.args.get("category")
    return "*" if given == "" else check_pattern(given or "")


def _waiting_in(category: str) -> str:
    retrying = sum(group.count - group.final for group in queue().errors(category=category))
    total = counted(queue().count(category=category, status="Pending") + retrying, "pending task")
    return f"{total} (of which {retrying:,} to be retried)" if retrying else total


def _named(category: str) -> str:
    if category == "*":
        return "every category"
    is_starred_name = category.endswith("*") and not is_prefix(category)
    return f"{stem(category)} alone" if is_starred_name else category


def _ask(
    title: str,
    effects: list[str],
    *,
    button: str | None = None,
    scope: dict[str, str] | None = None,
    limits: Mapping[str, str] = {},
    asks_for_value: bool = False,
) -> str:
    """Render a confirmation.

    Without a `button` it only explains; `limits` are added to the form's address.
    """
    arguments = {**request.args.to_dict(flat=False), **limits}
    return render_template(
        "confirm.html",
        title=title,
        effects=effects,
        button=button,
        scope=scope,
        asks_for_value=asks_for_value,
        address=f"?{urlencode(arguments, doseq=True)}",
        back=navigation.back(),
    )


def _report_change(notice: str) -> Response:
    cache().clear()
    return navigation.go_back(notice)


blueprint = Blueprint("actions", __name__)
for _view in retry, cancel, signal, pause, resume, run:
    blueprint.add_url_rule(f"/{_view.__name__}", view_func=_view, methods=["GET", "POST"])
