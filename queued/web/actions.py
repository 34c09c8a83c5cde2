"""Serves the pages that change the queue: retry, cancel, signal, pause, resume and run.

GET asks for confirmation and gives the count. POST to the same address makes the change.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import urlencode

from flask import Blueprint, Response, render_template, request

from queued.formatting import counted, some
from queued.model.patterns import matches
from queued.model.reports import Changes
from queued.model.selection import Filters
from queued.model.values import USER_INPUT, check_name, load_json
from queued.web import navigation
from queued.web.context import cache, queue
from queued.web.query import LABELS, read_filters, read_id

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


_CANCELLABLE = ("Pending", "Processing", "Error")
RETRY = Verb(
    "Retry",
    "Retried",
    ("Error", "Cancelled", "Complete"),
    ("Error",),
    "A retry grants a fresh set of trials and keeps the history.",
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
)


def retry() -> Response | str:
    if request.args.get("from_start") == "1":
        return _change_tasks(RETRY_FROM_START, partial(queue().retry, from_start=True))
    return _change_tasks(RETRY, queue().retry)


def cancel() -> Response | str:
    return _change_tasks(CANCEL, queue().cancel)


def _change_tasks(verb: Verb, change: Callable[..., Changes]) -> Response | str:
    filters = read_filters("id", "selected", "back", "from_start")
    ids = [read_id(text) for text in request.args.getlist("id")] or None
    if ids is None:
        if "selected" in request.args:
            return _ask("No task is selected", ["Tick the box beside each task first."])
        filters["status"] = [s for s in filters.get("status") or verb.usual if s in verb.statuses]
        if not filters["status"]:
            return _nothing_to(verb)
    if request.method == "POST":
        changes = change(ids, **filters)
        return _report_change(
            " ".join([f"{verb.past} {counted(len(changes), 'task')}.", *_effects(changes)])
        )
    return _ask_about_tasks(verb, change, ids, filters)


def _ask_about_tasks(
    verb: Verb, change: Callable[..., Changes], ids: list[int] | None, filters: Filters
) -> str:
    scope = {label: request.args.get(name) for name, label in LABELS.items()}
    if ids is None:
        scope["Status"] = ", ".join(filters["status"] or ())
        # Tasks that are added while the question is on the screen were not counted, so they stay.
        newest = queue().list(limit=1, newest_first=True, brief=True)
        filters.setdefault("before", newest[0].id + 1 if newest else 0)
    count = len(ids) if ids else queue().count(**filters)
    effects = ["Their descendants are included."]
    if count <= DRY_RUN_LIMIT:
        changes = change(ids, dry_run=True, **filters)
        count = len(changes)
        effects = _effects(changes)
        scope["Ids"] = some([f"#{task_id}" for task_id in changes.ids])
    if not count:
        return _nothing_to(verb)
    if ids and (others := len(set(ids)) - count):
        effects.append(f"Left alone because of their status: {others} of those selected.")
    request_text = f"{verb.name} {counted(count, 'task')}"
    return _ask(
        f"{request_text}?",
        [verb.explanation, *effects],
        button=request_text,
        scope={label: value for label, value in scope.items() if value},
        before=filters.get("before"),
    )


def _effects(changes: Changes) -> list[str]:
    found = [
        (changes.descendants, f"Descendants included: {changes.descendants:,}."),
        (changes.stopping, f"Running, so to be stopped: {len(changes.stopping):,}."),
        (changes.released, f"No longer held: {some(changes.released)}."),
    ]
    return [sentence for applies, sentence in found if applies]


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
    pending = counted(queue().count(category=category, status="Pending"), "pending task")
    return _ask(
        f"Pause {_named(category)}?",
        [f"{pending} and any new ones will wait until you resume. Running tasks finish."],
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
    lifted = [name for name in pauses if matches(category, name)]
    wider = [name for name in pauses if name not in lifted and matches(name, category)]
    still = [f"It stays paused until you resume {some(wider)}."] if wider else []
    if not lifted:
        return _ask("Nothing to resume", still or [f"{category} is not paused."])
    pending = counted(queue().count(category=category, status="Pending"), "pending task")
    return _ask(
        f"Resume {_named(category)}?",
        [
            f"This lifts {counted(len(lifted), 'pause')}: {some(lifted)}.",
            f"It has {pending}.",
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
    return check_name(request.args.get("category", ""), "category")


def _named(category: str) -> str:
    return "every category" if category == "*" else category


def _ask(
    title: str,
    effects: list[str],
    *,
    button: str | None = None,
    scope: dict[str, str] | None = None,
    before: int | None = None,
    asks_for_value: bool = False,
) -> str:
    """Render a confirmation.

    Without a `button` it only explains; `before` limits it to lower ids.
    """
    arguments = request.args.to_dict(flat=False)
    if before is not None:
        arguments["before"] = [str(before)]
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
