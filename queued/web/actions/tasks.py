"""Retry and cancel."""

from collections.abc import Callable
from typing import NamedTuple

from flask import Response, request

from queued.model.reports import Changes
from queued.model.selection import Filters
from queued.web.actions.confirmation import ask, done
from queued.web.context import queue
from queued.web.formats import counted, some
from queued.web.query import LABELS, read_filters, read_id

# Above this, tasks are only counted: a dry run reads each one.
MOST_REHEARSED = 1000


class Verb(NamedTuple):
    name: str
    past: str
    # The statuses that a filter can select, and those that it does if it names none.
    statuses: tuple[str, ...]
    usual: tuple[str, ...]
    explanation: str


_UNSETTLED = ("Pending", "Processing", "Error")
RETRY = Verb(
    "Retry",
    "Retried",
    ("Error", "Cancelled", "Complete"),
    ("Error",),
    "A retry grants a fresh set of trials and keeps the history.",
)
CANCEL = Verb(
    "Cancel",
    "Cancelled",
    _UNSETTLED,
    _UNSETTLED,
    "A cancelled task stays in the table and can be retried. A running one is stopped.",
)


def retry() -> Response | str:
    return _steer(RETRY, queue().retry)


def cancel() -> Response | str:
    return _steer(CANCEL, queue().cancel)


def _steer(verb: Verb, change: Callable[..., Changes]) -> Response | str:
    filters = read_filters("id", "selected", "back")
    ids = [read_id(text) for text in request.args.getlist("id")] or None
    if ids is None:
        if "selected" in request.args:
            return ask("No task is selected", ["Tick the box beside each task first."])
        filters["status"] = [s for s in filters.get("status") or verb.usual if s in verb.statuses]
        if not filters["status"]:
            return _nothing_to(verb)
    if request.method == "POST":
        changes = change(ids, **filters)
        return done(" ".join([f"{verb.past} {counted(len(changes), 'task')}.", *_effects(changes)]))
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
    if count <= MOST_REHEARSED:
        changes = change(ids, dry_run=True, **filters)
        count, effects = len(changes), _effects(changes)
        scope["Ids"] = some([f"#{task_id}" for task_id in changes.ids])
    if not count:
        return _nothing_to(verb)
    if ids and (others := len(set(ids)) - count):
        effects.append(f"Left alone because of their status: {others} of those selected.")
    request_text = f"{verb.name} {counted(count, 'task')}"
    return ask(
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
    return ask(f"Nothing to {verb.name.lower()}", [f"None of these tasks is {statuses}."])
