"""The question before a change, and the notice after it."""

from urllib.parse import urlencode

from flask import Response, render_template, request

from queued.web import navigation
from queued.web.context import cache


def ask(
    title: str,
    effects: list[str],
    *,
    button: str | None = None,
    scope: dict[str, str] | None = None,
    before: int | None = None,
) -> str:
    """Without a `button`, it only explains. `before` limits the change to lower ids."""
    arguments = request.args.to_dict(flat=False)
    if before is not None:
        arguments["before"] = [str(before)]
    return render_template(
        "confirm.html",
        title=title,
        effects=effects,
        button=button,
        scope=scope,
        address=f"?{urlencode(arguments, doseq=True)}",
        back=navigation.back(),
    )


def done(notice: str) -> Response:
    cache().clear()
    return navigation.go_back(notice)
