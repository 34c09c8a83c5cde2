"""Serves the list of tasks, and the page of one task."""

import re
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, cast

from flask import Blueprint, Response, make_response, redirect, render_template, request, url_for

from queued.client.base import producer_of
from queued.domain.selection import Filters, Selection
from queued.domain.task import Status, TaskRecord
from queued.errors import InvalidInput, TaskNotFound, suggest
from queued.parsing.patterns import is_prefix, stem
from queued.store.queries.scanning import search_within
from queued.store.queries.search import BRIEF, document
from queued.store.queries.search import tasks as read_tasks
from queued.web import formats
from queued.web.context import queue

PAGE_SIZE = 50
LARGEST_PAGE = 200
# One request searches payloads for this long. The browser asks for more while anyone is waiting.
SEARCH_SECONDS = 2.0
SHOWN_CHARACTERS = 20_000
SHOWN_TRIALS = 20
SHOWN_CHECKPOINTS = 100
DOCUMENTS = {"payload": "Payload", "result": "Result", "meta_data": "Meta data"}

blueprint = Blueprint("tasks", __name__, url_prefix="/tasks")

LABELS = {
    "status": "Status",
    "category": "Category",
    "model": "Service",
    "payload": "Payload",
    "error_type": "Error type",
    "error": "Error contains",
    "parent": "Parent id",
    "since": "Since",
}
_IDS = ("parent", "before", "after")


class Page(NamedTuple):
    """Holds one page of the list, and whether there are pages beside it."""

    tasks: list[TaskRecord]
    has_newer: bool
    has_older: bool
    # The address at which a search by payload goes on, if its time has run out.
    go_on: str | None = None


@blueprint.get("")
def search() -> tuple[str, int, dict[str, str]]:
    # As typed, so that a filter that is refused stays in the form.
    query = {name: text for name in LABELS if (text := request.args.get(name))}
    page = None
    read_at = queue().now()
    problem = None
    try:
        filters = read_filters("limit", "ticked")
        if len(list(filters.get("payload") or ())) > 1:
            raise InvalidInput("give one payload filter here; `queue list` takes several")
        if "status" in query:
            query["status"] = ",".join(filters.get("status") or ())
        page = _page(filters, _page_size())
    except InvalidInput as error:
        problem = formats.sentence(error)
    html = render_template(
        "tasks.html", query=query, labels=LABELS, page=page, problem=problem, read_at=read_at
    )
    headers = {"Refresh": f"0; url={page.go_on}"} if page and page.go_on and not page.tasks else {}
    return html, 400 if problem else 200, headers


def _page_size() -> int:
    size = request.args.get("limit", 0, int) if request.args.get("limit") else PAGE_SIZE
    if not 1 <= size <= LARGEST_PAGE:
        raise InvalidInput(f"limit must be a number from 1 to {LARGEST_PAGE}")
    return size


def _page(filters: Filters, size: int) -> Page:
    """Read one page. Paging is by id, so a deep page is as cheap as the first, and none shifts."""
    towards_newer = "after" in filters
    found, reached = _list_briefly(filters, size + 1, newest_first=not towards_newer)
    go_on = None
    if reached is not None:
        arguments: dict[str, Any] = request.args.to_dict(flat=False)
        arguments["after" if towards_newer else "before"] = reached
        go_on = url_for(".search", **arguments)
    tasks = found[:size]
    has_more = len(found) > size
    if towards_newer:
        return Page(tasks[::-1], has_newer=has_more, has_older=True, go_on=go_on)
    return Page(tasks, has_newer="before" in filters, has_older=has_more, go_on=go_on)


def _list_briefly(
    filters: Filters, limit: int, *, newest_first: bool
) -> tuple[list[TaskRecord], int | None]:
    """List tasks. If a search by payload runs out of time, also return the id that it reached."""
    wanted = Selection.of(**filters)
    with producer_of(queue()).ready().session() as session:
        found, reached = search_within(
            session, wanted, SEARCH_SECONDS, limit, newest_first=newest_first
        )
        return read_tasks(session, found, limit, newest_first=newest_first, columns=BRIEF), reached


@blueprint.get("/find")
def find() -> Response:
    """Lead from the search box to a task, to a category, or to the tasks with a value."""
    text = request.args.get("q", "").strip()
    if not text:
        address = url_for(".show", task_id=read_id(request.args.get("id", "")))
    elif re.fullmatch(r"#?[0-9]{1,18}", text):
        address = url_for(".show", task_id=read_id(text))
    elif "=" in text:
        address = url_for(".search", payload=text)
    elif is_prefix(text):
        address = url_for(".search", category=text)
    else:
        address = url_for("trails.category", name=stem(text))
    return make_response(redirect(address))


@blueprint.get("/<int:task_id>")
def show(task_id: int) -> str:
    read_at = queue().now()
    details = queue().details(task_id)
    trials = details.history[::-1]
    return render_template(
        "task.html",
        task=details.task,
        details=details,
        trials=trials if request.args.get("trials") == "all" else trials[:SHOWN_TRIALS],
        checkpoints=details.checkpoints[-SHOWN_CHECKPOINTS:],
        read_at=read_at,
        ended_parent=_ended_parent(details.task),
        stored=partial(_stored, task_id),
        documents=DOCUMENTS,
        shown_characters=SHOWN_CHARACTERS,
    )


def _ended_parent(task: TaskRecord) -> TaskRecord | None:
    """Return the task's parent, if that has ended without a success of this task."""
    with suppress(TaskNotFound):
        if task.parent_id is not None and (parent := queue().get(task.parent_id)).final:
            started, ended = task.last_processed, parent.finished
            if task.status != "Complete" or (started and ended and started > ended):
                return parent
    return None


def stored_document(task_id: int, name: str) -> str | None:
    with producer_of(queue()).ready().session() as session:
        return document(session, task_id, name)


def _stored(task_id: int, name: str) -> str:
    text = stored_document(task_id, name)
    return ("null" if name == "result" else "{}") if text is None else text


@blueprint.get(f"/<int:task_id>/<any({', '.join(DOCUMENTS)}):name>")
def whole(task_id: int, name: str) -> Response:
    return Response(formats.whole_document(_stored(task_id, name)), mimetype="application/json")


def read_filters(*others: str) -> Filters:
    """Return the request's filters. `others` are the page's own parameters.

    Any other parameter is refused, because a misspelt filter must not select every task.
    """
    known = [*Filters.__annotations__, *others]
    for name in request.args.keys() - known:
        remedy = suggest(name, known) or f"; the filters are {', '.join(LABELS)}"
        raise InvalidInput(f'unknown filter "{name}"{remedy}')
    filters: dict[str, Any] = {
        name: read_id(text) if name in _IDS else text
        for name in Filters.__annotations__
        if (text := request.args.get(name))
    }
    if "unchanged_since" in filters:
        # Our own forms give an instant on the database's clock, which may be ahead of this one.
        with suppress(ValueError):
            filters["unchanged_since"] = datetime.fromisoformat(filters["unchanged_since"])
    if "payload" in filters:
        filters["payload"] = list(filter(None, request.args.getlist("payload")))
    given = ",".join(request.args.getlist("status")).split(",")
    if statuses := [Status.parse(name) for name in given if name]:
        filters["status"] = statuses
    return cast(Filters, filters)


def read_id(text: str) -> int:
    digits = text.strip().removeprefix("#")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 20):
        raise InvalidInput(f'"{text}" is not a task id; give a number such as 42')
    return int(digits)
