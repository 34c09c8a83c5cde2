"""Serves the list of limits, and the form that changes one."""

from flask import Blueprint, Response, render_template, request

from queued.errors import InvalidInput
from queued.web import formats, navigation
from queued.web.access import author
from queued.web.context import cache, cached, queue
from queued.web.pages import MOST_LINES

blueprint = Blueprint("limits", __name__, url_prefix="/limits")


@blueprint.get("")
def listing() -> str:
    search = request.args.get("search") or None
    report = cached(("limits", search), lambda: queue().limits(search=search, limit=MOST_LINES))
    return render_template(
        "limits.html", limits=report.value, taken=report.taken, search=search, most=MOST_LINES
    )


@blueprint.route("/change", methods=["GET", "POST"])
def change() -> Response | tuple[str, int]:
    name, problem = request.args.get("name", ""), None
    given = request.form if request.method == "POST" else request.args
    typed = {field: given.get(field, "").strip() for field in ("key", "rate", "running")}
    if request.method == "POST":
        try:
            notice = _store(name, typed)
            cache().clear()
            return navigation.go_back(notice)
        except InvalidInput as error:
            problem = formats.sentence(error)
    limit = next((each for each in queue().limits(limit=0) if each.name == name), None)
    if limit is None:
        raise InvalidInput(f'there is no limit "{name}"')
    html = render_template(
        "limit.html", limit=limit, typed=typed, problem=problem, back=navigation.back()
    )
    return html, 400 if problem else 200


def _store(name: str, typed: dict[str, str]) -> str:
    key, running = typed["key"] or None, typed["running"]
    what = f"the limit {name}" + (f" for {key}" if key else "")
    if "reset" in request.form:
        was_set = queue().reset_limit(name, key, **author())
        return f"Reset {what}." if was_set else f"Nothing was set for {what}."
    if running and not (running.isascii() and running.isdigit() and len(running) < 12):
        raise InvalidInput(f'"{running}" is not a number of tasks; give one such as 10')
    at_once = int(running) if running else None
    queue().set_limit(name, key, rate=typed["rate"] or None, running=at_once, **author())
    return f"Set {what}."
