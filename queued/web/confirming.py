"""Asks for the confirmation of a change, and reports it afterwards.

GET asks, and gives the count. POST to the same address makes the change.
"""

from collections.abc import Mapping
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
    limits: Mapping[str, str] = {},
    asks_for_value: bool = False,
    problem: str | None = None,
    offers: Mapping[str, str] = {},
) -> str:
    """Render a confirmation.

    Without a `button` it only explains; `limits` are added to the form's address. `offers` are
    the labels and addresses of what the visitor may want instead.
    """
    arguments = {**request.args.to_dict(flat=False), **limits}
    return render_template(
        "confirm.html",
        title=title,
        effects=effects,
        button=button,
        scope=scope,
        asks_for_value=asks_for_value,
        problem=problem,
        offers=offers,
        address=f"?{urlencode(arguments, doseq=True)}",
        back=navigation.back_with_ticks(),
    )


def report_change(notice: str, *, is_warning: bool = False, to: str | None = None) -> Response:
    cache().clear()
    return navigation.go_back(notice, is_warning=is_warning, to=to)
