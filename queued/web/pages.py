"""Serves the overview, the errors and the schedules."""

from collections import Counter
from datetime import UTC, datetime

from flask import Blueprint, render_template, request

from queued.model.errors import InvalidInput
from queued.web.charts import PERIODS, charts
from queued.web.context import cached, queue

MOST_LINES = 100

blueprint = Blueprint("pages", __name__)


@blueprint.get("/")
def overview() -> str:
    period = PERIODS.get(request.args.get("period", "hour"))
    if period is None:
        raise InvalidInput(f"period must be {' or '.join(PERIODS)}")
    category = request.args.get("category") or None
    report = cached(("status", category), lambda: queue().status(category))
    lines = report.value.categories
    waits = (line.oldest_wait for line in lines if line.oldest_wait is not None)
    return render_template(
        "overview.html",
        status=report.value,
        taken=report.taken,
        category=category,
        totals=sum((Counter(line.counts) for line in lines), Counter[str]()),
        oldest_wait=max(waits, default=None),
        processors=queue().processors(),
        periods=PERIODS,
        period=period,
        charts=charts(queue().activity(period.buckets, period.minutes_each), period),
        most_lines=MOST_LINES,
    )


@blueprint.get("/errors")
def errors() -> str:
    report = cached("errors", lambda: queue().errors(limit=MOST_LINES + 1))
    return render_template(
        "errors.html", groups=report.value, taken=report.taken, most_lines=MOST_LINES
    )


@blueprint.get("/schedules")
def schedules() -> str:
    return render_template(
        "schedules.html", schedules=queue().schedules(upcoming=1), now=datetime.now(UTC)
    )
