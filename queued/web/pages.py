"""Serves the overview, the errors and the schedules."""

import re
from collections import Counter
from datetime import UTC, datetime

from flask import Blueprint, render_template, request

from queued.errors import InvalidInput
from queued.web.charts import PERIODS, charts
from queued.web.context import cached, queue

MOST_LINES = 100
SCHEDULES_PER_PAGE = 50

blueprint = Blueprint("pages", __name__)


@blueprint.get("/")
def overview() -> str:
    period = PERIODS.get(request.args.get("period", "hour"))
    if period is None:
        raise InvalidInput(f"period must be {' or '.join(PERIODS)}")
    category = request.args.get("category") or None
    report = cached(("status", category), lambda: queue().status(category, fold=not category))
    lines = report.value.categories
    listed = [line for line in lines if line.held] if request.args.get("held") else lines
    page = _page_number()
    per_page = MOST_LINES if category else len(lines)
    waits = (line.oldest_wait for line in lines if line.oldest_wait is not None)
    return render_template(
        "overview.html",
        status=report.value,
        taken=report.taken,
        category=category,
        lines=listed[(page - 1) * per_page : page * per_page],
        listed=len(listed),
        page=page,
        has_more=len(listed) > page * per_page,
        totals=sum((Counter(line.counts) for line in lines), Counter[str]()),
        oldest_wait=max(waits, default=None),
        processors=queue().processors(),
        periods=PERIODS,
        period=period,
        charts=charts(queue().activity(period.buckets, period.minutes_each), period),
        most_lines=MOST_LINES,
    )


def _page_number() -> int:
    number = request.args.get("page", "1")
    if not re.fullmatch(r"[1-9][0-9]{0,6}", number):
        raise InvalidInput("page must be a number from 1")
    return int(number)


@blueprint.get("/errors")
def errors() -> str:
    report = cached("errors", lambda: queue().errors(limit=MOST_LINES + 1))
    return render_template(
        "errors.html", groups=report.value, taken=report.taken, most_lines=MOST_LINES
    )


@blueprint.get("/schedules")
def schedules() -> str:
    search = request.args.get("search") or None
    page = _page_number()
    offset = (page - 1) * SCHEDULES_PER_PAGE
    found = queue().schedules(1, search=search, offset=offset, limit=SCHEDULES_PER_PAGE + 1)
    return render_template(
        "schedules.html",
        schedules=found[:SCHEDULES_PER_PAGE],
        has_more=len(found) > SCHEDULES_PER_PAGE,
        page=page,
        search=search,
        now=datetime.now(UTC),
    )
