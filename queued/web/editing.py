"""Serves "Edit and retry", which replaces the payload of one failed task and runs it again."""

import json
from typing import Any
from urllib.parse import quote

from flask import Blueprint, Response, render_template, request

from queued.client.base import producer_of
from queued.domain.audit import action_of
from queued.domain.selection import Selection
from queued.domain.task import TaskRecord
from queued.errors import InvalidInput
from queued.payloads.exact_numbers import dumps
from queued.payloads.values import USER_INPUT, VERBATIM, dump_object, load_json, load_object
from queued.store.audit import Recorder
from queued.store.tasks.editing import apply, checksum
from queued.web import formats, navigation
from queued.web.access import author
from queued.web.confirming import report_change
from queued.web.context import queue
from queued.web.tasks import stored_document

# As a form sends it. This leaves room for changes within the limit of a request.
LARGEST_PAYLOAD = 48 * 1024
_FAILED = ("Error", "Cancelled")
_CHANGED = "the task has changed since this form was opened, so nothing was stored; open it again"

blueprint = Blueprint("editing", __name__, url_prefix="/tasks")


@blueprint.route("/<int:task_id>/edit", methods=["GET", "POST"])
def edit(task_id: int) -> Response | tuple[str, int]:
    details, problem = queue().details(task_id), None
    task = details.task
    if request.method == "POST":
        text, seen = request.form.get("payload", ""), request.form.get("checksum", "")
        try:
            return _store_and_retry(task, text, seen)
        except InvalidInput as error:
            problem = formats.sentence(error)
    elif task.status not in _FAILED:
        raise InvalidInput(f"task {task_id} is {task.status}; only a failed task is edited here")
    else:
        stored = stored_document(task_id, "payload")
        text, seen = _editable(stored), checksum(stored)
        if len(quote(text, safe=" ", errors="replace")) + 3 * text.count("\n") > LARGEST_PAYLOAD:
            raise InvalidInput("this payload is too large for a form; change it with `queue edit`")
    html = render_template(
        "edit.html",
        task=task,
        records=len(details.checkpoints),
        children=sum(details.tree.child_counts.values()),
        text=text,
        checksum=seen,
        problem=problem,
        back=navigation.back(),
    )
    return html, 400 if problem else 200


def _store_and_retry(task: TaskRecord, text: str, seen: str) -> Response:
    typed = load_json(text, "the payload", USER_INPUT)
    if not isinstance(typed, dict):
        raise InvalidInput('the payload must be a JSON object such as {"order": 7}')
    payload, afresh = dump_object(typed, "the payload"), "afresh" in request.form
    is_as_shown = task.status in _FAILED and checksum(stored_document(task.id, "payload")) == seen
    if afresh and task.executed and is_as_shown:
        new_id = _add_copy(task, typed)
        # Or a failed task of the old tree could hold the category against the new one.
        queue().cancel(task.id, **author())
        return report_change(f"Added task #{new_id}, and cancelled #{task.id}.")
    if _replace_payload(task.id, payload, seen):
        retried = queue().retry(task.id, status=_FAILED, from_start=afresh, **author())
        ending = "and retried it" if retried else "which someone else has retried"
    elif stored_document(task.id, "payload") == payload:  # The form was sent twice.
        ending = "and retried it"
    else:
        raise InvalidInput(_CHANGED)
    return report_change(f"Edited task #{task.id}, {ending}.")


def _add_copy(task: TaskRecord, payload: dict[str, Any]) -> int:
    """Add a task like one whose `run` has succeeded, since no retry repeats that step."""
    names = ("run_category", "meta_data", "priority", "max_executions", "timeout")
    options = {name: getattr(task, name) for name in (*names, "break_on_child_fail")}
    # The key makes a form that is sent twice add one task.
    key = f"in place of {task.id}: {checksum(dump_object(payload, 'the payload'))}"
    new_id = queue().add(task.model, payload, unique_key=key, unique_for=10, **options)
    subject = f"task {task.id}, as the new task {new_id}"
    recorder = Recorder(action_of(**author(), action="retry", subject=subject))
    producer_of(queue()).write(lambda session: recorder.note(session, [task.id, new_id]))
    return new_id


def _replace_payload(task_id: int, payload: str, seen: str) -> bool:
    """Store a payload, if the task is still failed and has the one whose checksum is `seen`."""

    def rewrite(stored: str | None) -> str | None:
        return payload if checksum(stored) == seen else None

    database, selection = producer_of(queue()).ready(), Selection(ids=(task_id,), statuses=_FAILED)
    recorder = Recorder(action_of(**author(), action="edit", subject=f"task {task_id}"))
    return bool(apply(database, selection, rewrite, dry_run=False, recorder=recorder))


def _editable(stored: str | None) -> str:
    """Lay a payload out, with JSON's own escapes for the characters that a form would change."""
    try:
        text = dumps(load_object(stored, "payload", VERBATIM), ensure_ascii=False, indent=2)
    except InvalidInput:
        return stored or ""
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)
