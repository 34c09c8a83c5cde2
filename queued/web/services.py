"""Serves the page that compares each service's speed and failures with the period before."""

from flask import Blueprint, render_template, request

from queued.errors import InvalidInput
from queued.web.context import cached, queue

_MINUTES = {"hour": 60, "day": 24 * 60}

blueprint = Blueprint("services", __name__)


@blueprint.get("/services")
def timings() -> str:
    period = request.args.get("period", "hour")
    if period not in _MINUTES:
        raise InvalidInput(f"period must be {' or '.join(_MINUTES)}")
    minutes = _MINUTES[period]
    report = cached(
        ("timings", period),
        lambda: (queue().timings(minutes), queue().timings(minutes, ago=minutes)),
    )
    latest, earlier = report.value
    return render_template(
        "services.html",
        services=sorted(latest, key=lambda each: -each.run.seconds),
        earlier={each.model: each for each in earlier},
        taken=report.taken,
        periods=_MINUTES,
        period=period,
    )
