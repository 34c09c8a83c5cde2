"""Serves "Edit and retry", which replaces the payload of one failed task and runs it again."""

import json
from urllib.parse import quote

from flask import Blueprint, Response, render_template, request

from queued.client.base import producer_of
from queued.domain.selection import Selection
from queued.errors import InvalidInput
from queued.payloads.exact_numbers import dumps
from queued.payloads.values import USER_INPUT, VERBATIM, dump_object, load_json, load_object
from queued.store.queries import search
from queued.store.tasks.editing import apply, checksum
from queued.web import formats, navigation
from queued.web.context import cache, queue

# As a form sends it. This leaves room for changes within the limit of a request.
LARGEST_PAYLOAD = 48 * 1024
_FAILED = ("Error", "Cancelled")
_CHANGED = "the task has changed since this form was opened, so nothing was stored; open it again"

blueprint = Blueprint("editing", __name__, url_prefix="/tasks")


@blueprint.route("/<int:task_id>/edit", methods=["GET", "POST"])
def edit(task_id: int) -> Response | tuple[str, int]:
    task = queue().get(task_id)
    if task.status not in _FAILED:
        raise InvalidInput(f"task {task_id} is {task.status}; only a failed task is edited here")
    problem = None
    if request.method == "POST":
        text, seen = request.form.get("payload", ""), request.form.get("checksum", "")
        try:
            return _store_and_retry(task_id, text, seen)
        except InvalidInput as error:
            problem = formats.sentence(error)
    else:
        with producer_of(queue()).ready().session() as session:
            stored = search.document(session, task_id, "payload")
        text, seen = _editable(stored), checksum(stored)
        if len(quote(text, safe=" ", errors="replace")) + 3 * text.count("\n") > LARGEST_PAYLOAD:
            raise InvalidInput("this payload is too large for a form; change it with `queue edit`")
    html = render_template(
        "edit.html", task=task, text=text, checksum=seen, problem=problem, back=navigation.back()
    )
    return html, 400 if problem else 200


def _store_and_retry(task_id: int, text: str, seen: str) -> Response:
    typed = load_json(text, "the payload", USER_INPUT)
    if not isinstance(typed, dict):
        raise InvalidInput('the payload must be a JSON object such as {"order": 7}')
    payload = dump_object(typed, "the payload")
    if not _replace_payload(task_id, payload, seen):
        raise InvalidInput(_CHANGED)
    retried = queue().retry(task_id, status=_FAILED)
    cache().clear()
    ending = "and retried it" if retried else "which someone else has retried"
    return navigation.go_back(f"Edited task #{task_id}, {ending}.")


def _replace_payload(task_id: int, payload: str, seen: str) -> bool:
    """Store a payload, if the task is still failed and has the one whose checksum is `seen`."""

    def rewrite(stored: str | None) -> str | None:
        return payload if checksum(stored) == seen else None

    selection = Selection(ids=(task_id,), statuses=_FAILED)
    return bool(apply(producer_of(queue()).ready(), selection, rewrite, dry_run=False))


def _editable(stored: str | None) -> str:
    """Lay a payload out, with JSON's own escapes for the characters that a form would change."""
    try:
        text = dumps(load_object(stored, "payload", VERBATIM), ensure_ascii=False, indent=2)
    except InvalidInput:
        return stored or ""
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)
