"""Pause and resume."""

from flask import Response, request

from queued.model.patterns import matches
from queued.model.values import check_name
from queued.web.actions.confirmation import ask, done
from queued.web.context import queue
from queued.web.formats import counted, some


def pause() -> Response | str:
    category = _category()
    if request.method == "POST":
        is_new = queue().pause(category)
        return done(f"Paused {_named(category)}." if is_new else f"{category} was already paused.")
    pending = counted(queue().count(category=category, status="Pending"), "pending task")
    return ask(
        f"Pause {_named(category)}?",
        [f"{pending} and any new ones will wait until you resume. Running tasks finish."],
        button="Pause",
    )


def resume() -> Response | str:
    category = _category()
    if request.method == "POST":
        lifted = queue().resume(category)
        return done(f"Resumed {some(lifted)}." if lifted else f"{category} was not paused.")
    pauses = queue().paused()
    lifted = [name for name in pauses if matches(category, name)]
    wider = [name for name in pauses if name not in lifted and matches(name, category)]
    still = [f"It stays paused until you resume {some(wider)}."] if wider else []
    if not lifted:
        return ask("Nothing to resume", still or [f"{category} is not paused."])
    pending = counted(queue().count(category=category, status="Pending"), "pending task")
    return ask(
        f"Resume {_named(category)}?",
        [
            f"This lifts {counted(len(lifted), 'pause')}: {some(lifted)}.",
            f"It has {pending}.",
            *still,
        ],
        button="Resume",
    )


def _category() -> str:
    return check_name(request.args.get("category", ""), "category")


def _named(category: str) -> str:
    return "every category" if category == "*" else category
