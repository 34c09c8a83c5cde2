"""Serves what has happened: a task's log, the audit trail, and the story of one category."""

from flask import Blueprint, Response, jsonify, render_template, request

from queued.client.base import producer_of, rules_of
from queued.parsing.patterns import exactly, matches
from queued.payloads.values import check_name
from queued.store.queries import category as category_queries
from queued.web import formats
from queued.web.context import queue
from queued.web.pages import MOST_LINES
from queued.web.tasks import read_id

blueprint = Blueprint("trails", __name__)


def _optional_id(name: str) -> int | None:
    return read_id(text) if (text := request.args.get(name)) else None


@blueprint.get("/tasks/<int:task_id>/log")
def log(task_id: int) -> Response:
    """Serve the whole log as text. With `after`, serve the new lines for a page that follows it."""
    after = _optional_id("after")
    lines = queue().logs(task_id, after)
    if after is not None:
        return jsonify(
            [
                {"id": each.id, "tone": formats.log_tone(each.level), "text": formats.line_of(each)}
                for each in lines
            ]
        )
    trials = dict.fromkeys(each.trial for each in lines)
    text = "".join(
        f"Trial {trial}\n" + "".join(f"{formats.line_of(e)}\n" for e in lines if e.trial == trial)
        for trial in trials
    )
    return Response(text, mimetype="text/plain")


@blueprint.get("/audit")
def audit() -> str:
    entries = queue().audit(
        _optional_id("task"), limit=MOST_LINES + 1, before=_optional_id("before")
    )
    has_more = len(entries) > MOST_LINES
    return render_template("audit.html", entries=entries[:MOST_LINES], has_more=has_more)


@blueprint.get("/category")
def category() -> str:
    name, before = check_name(request.args.get("name", ""), "category"), _optional_id("before")
    rules = rules_of(queue())
    story = (
        producer_of(queue())
        .ready()
        .read(lambda session: category_queries.read(session, rules, name, before))
    )
    pauses = [each for each in queue().paused() if matches(each, name)]
    return render_template(
        "category.html",
        name=name,
        pattern=exactly(name),
        story=story,
        pauses=pauses,
        on_error=rules.on_error(name),
        read_at=queue().now(),
    )
