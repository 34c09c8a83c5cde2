"""Computes the bars of the overview's charts. The template draws them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from queued.formatting import short_duration
from queued.reports.types import Activity
from queued.web.formats import number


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
