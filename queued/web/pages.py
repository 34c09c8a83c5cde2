"""Serves the overview with its charts, the errors, the schedules and the services."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from flask import Blueprint, render_template, request

from queued.client.base import producer_of, rules_of, schedules_of
from queued.errors import InvalidInput
from queued.formatting import short_duration
from queued.reports.timings import Activity, ServiceTimings
from queued.store.queries import status
from queued.web.context import cached, queue
from queued.web.formats import number

MOST_LINES = 100
SCHEDULES_PER_PAGE = 50
# Advice that rests on counts older than this may no longer be true.
ADVICE_AGE = timedelta(seconds=15)
# The columns of figures on the services' page, and what each is sorted by.
SERVICE_COLUMNS: dict[str, tuple[str, Callable[[ServiceTimings], float | None]]] = {
    "runs": ("Runs", lambda each: each.run.count),
    "failed": ("Failed", lambda each: each.failure_rate),
    "total": ("Total", lambda each: each.run.seconds),
    "mean": ("Mean", lambda each: each.run.mean),
    "run50": ("Run, p50", lambda each: each.run.percentile(50)),
    "run95": ("Run, p95", lambda each: each.run.percentile(95)),
    "wait50": ("Wait, p50", lambda each: each.wait.percentile(50)),
    "wait95": ("Wait, p95", lambda each: each.wait.percentile(95)),
}

blueprint = Blueprint("pages", __name__)


@blueprint.get("/")
def overview() -> str:
    period = PERIODS[_period_name()]
    category = request.args.get("category") or None
    processors, paused = queue().processors(), queue().paused()
    # The counts' advice and states rest on these, so a change of them ends a cached count.
    alive = tuple((each.name, each.pid, each.workers) for each in processors if each.alive)
    key = "status", category, alive, tuple(paused)
    report = cached(key, lambda: queue().status(category, fold=not category))
    is_recent = datetime.now(UTC) - report.taken < ADVICE_AGE
    with producer_of(queue()).ready().session() as session:
        warnings = status.warnings(session, rules_of(queue(), session), category)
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
        processors=processors,
        notes=warnings + (report.value.advice if is_recent or not alive else []),
        periods=PERIODS,
        period=period,
        charts=charts(queue().activity(period.buckets, period.minutes_each), period),
        most_lines=MOST_LINES,
    )


def _period_name() -> str:
    if (name := request.args.get("period", "hour")) not in PERIODS:
        raise InvalidInput(f"period must be {' or '.join(PERIODS)}")
    return name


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
    found = schedules_of(queue(), follows_processors=True).page(
        1, search, offset, SCHEDULES_PER_PAGE + 1
    )
    return render_template(
        "schedules.html",
        schedules=found[:SCHEDULES_PER_PAGE],
        has_more=len(found) > SCHEDULES_PER_PAGE,
        page=page,
        search=search,
        now=datetime.now(UTC),
    )


@blueprint.get("/services")
def timings() -> str:
    """Compare each service's speed and failures with the period before."""
    period = _period_name()
    minutes = PERIODS[period].buckets * PERIODS[period].minutes_each
    report = cached(
        ("timings", period),
        lambda: (queue().timings(minutes), queue().timings(minutes, ago=minutes)),
    )
    latest, earlier = report.value
    services, sort = sorted(latest, key=lambda each: each.model), request.args.get("sort", "total")
    if sort in SERVICE_COLUMNS:
        services.sort(key=lambda each: (-(SERVICE_COLUMNS[sort][1](each) or 0), -each.run.mean))
    elif sort != "name":
        raise InvalidInput(f"sort must be name, {', '.join(SERVICE_COLUMNS)}")
    return render_template(
        "services.html",
        services=services,
        sort=sort,
        columns={key: label for key, (label, _) in SERVICE_COLUMNS.items()},
        earlier={each.model: each for each in earlier},
        taken=report.taken,
        periods=PERIODS,
        period=period,
    )


class Period(NamedTuple):
    """Describes the time that a chart spans, and how it is divided into bars."""

    buckets: int
    minutes_each: int
    bucket_name: str
    start_name: str


PERIODS = {
    "hour": Period(60, 1, "a minute", "1 hour ago"),
    "day": Period(48, 30, "in 30 minutes", "24 hours ago"),
}


class Bar(NamedTuple):
    """Holds one bar's time, height and label."""

    at: datetime
    height: float  # of 100
    text: str


@dataclass(frozen=True)
class Chart:
    """Holds what the template needs to draw one chart."""

    title: str
    tone: str
    headline: str
    unit: str
    # What the full height stands for; empty if there is nothing to draw.
    peak: str
    bars: list[Bar]


def charts(series: Sequence[Activity], period: Period) -> list[Chart]:
    """Compute the bars of the overview's charts. The template draws them."""

    def per_bucket(count: float) -> str:
        return f"{number(count)} {period.bucket_name}"

    def plot(values: Sequence[float], label: Callable[[float], str]) -> tuple[str, list[Bar]]:
        peak = max(values)
        bars = [
            # Rounded up, so that one failure beside thousands still shows.
            Bar(bucket.at, value and 2 * math.ceil(50 * value / peak), label(value))
            for bucket, value in zip(series, values, strict=True)
        ]
        return label(peak) if peak else "", bars

    completed = [bucket.completed for bucket in series]
    failed = [bucket.failed for bucket in series]
    waits = [bucket.waited / (bucket.waits or 1) for bucket in series]
    sampled = sum(bucket.waits for bucket in series)
    mean = short_duration(sum(bucket.waited for bucket in series) / sampled) if sampled else "None"
    return [
        Chart(
            "Throughput",
            "accent",
            number(sum(completed)),
            "completed",
            *plot(completed, per_bucket),
        ),
        Chart("Failures", "bad", number(sum(failed)), "failed trials", *plot(failed, per_bucket)),
        Chart(
            "Wait before the first start",
            "busy",
            mean,
            "on average" if sampled else "measured",
            *plot(waits, short_duration),
        ),
    ]
