"""Serves the pages that send a signal, pause and resume categories, and run a schedule."""

from flask import Response, request

from queued.client.base import schedules_of
from queued.domain.audit import action_of
from queued.errors import InvalidInput
from queued.formatting import counted, some
from queued.parsing.patterns import covers, is_prefix, stem
from queued.payloads.values import USER_INPUT, check_name, check_pattern, load_json
from queued.store.audit import Recorder
from queued.web import formats
from queued.web.access import author
from queued.web.confirming import ask, report_change
from queued.web.context import queue


def signal() -> Response | tuple[str, int]:
    name, problem = check_name(request.args.get("signal", ""), "the name of a signal"), None
    if request.method == "POST":
        try:
            value = load_json(
                request.form.get("value", "").strip() or "null", "the value", USER_INPUT
            )
            is_new = queue().signal(name, value, **author())
        except InvalidInput as error:
            problem = formats.sentence(error)
        else:
            notice = f"Sent {name}." if is_new else f"{name} was already sent."
            return report_change(notice, is_warning=not is_new)
    html = ask(
        f"Send the signal {name}?",
        ["It reaches every task that waits for this name, now or later, and cannot be undone."],
        button="Send the signal",
        asks_for_value=True,
        problem=problem,
    )
    return html, 400 if problem else 200


def pause() -> Response | str:
    category = _category()
    if request.method == "POST":
        is_new = queue().pause(category, **author())
        return report_change(
            f"Paused {_named(category)}." if is_new else f"{category} was already paused."
        )
    waiting = _waiting_in(category)
    return ask(
        f"Pause {_named(category)}?",
        [f"{waiting} and any new ones will wait until you resume. Running tasks finish."],
        button="Pause",
    )


def resume() -> Response | str:
    category = _category()
    if request.method == "POST":
        lifted = queue().resume(category, **author())
        return report_change(
            f"Resumed {some(lifted)}." if lifted else f"{category} was not paused."
        )
    pauses = queue().paused()
    lifted = [name for name in pauses if covers(category, name)]
    wider = [name for name in pauses if name not in lifted and covers(name, category)]
    still = [f"It stays paused until you resume {some(wider)}."] if wider else []
    if not lifted:
        return ask("Nothing to resume", still or [f"{category} is not paused."])
    return ask(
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
    schedules = schedules_of(queue(), follows_processors=True)
    found = next((each for each in schedules.page(1, name, 0, None) if each.name == name), None)
    if found is None:
        return ask("Nothing to run", [f"There is no schedule {name}."])
    if request.method == "POST":
        task_id = schedules.run_now(
            name, Recorder(action_of(**author(), action="run_schedule", subject=name))
        )
        if task_id == found.last_task_id:
            return report_change(
                f"Added nothing: task #{task_id} of {name} is unfinished.", is_warning=True
            )
        return report_change(f"Added task #{task_id} for {name}.")
    effects = [
        f"This adds one {found.model} task to {found.run_category}. The next tick stays as it is.",
        "It adds nothing while the schedule's last task is unfinished.",
    ]
    return ask(f"Run {name} now?", effects, button="Run now")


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
