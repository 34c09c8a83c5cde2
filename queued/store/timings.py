"""Keeps histograms of each service's run times and waiting times, by the ten minutes."""

from collections.abc import Mapping, Sequence

from sqlalchemy import bindparam, delete, func, select, update

from queued.reports.overview import OTHER
from queued.reports.timings import BUCKETS, Histogram, ServiceTimings
from queued.store.activity import KEPT_MINUTES
from queued.store.backends.portable import Upsert
from queued.store.session import Session
from queued.store.tables import TIMING_FIGURES, timings

SLOT_MINUTES = 10
# Later services are counted as "other", which bounds the number of series in /metrics.
MOST_SERVICES = 100
# The row of this minute counts everything, for ever.
_ALL_TIME = 0

_MINUTE, _MODEL = timings.c.minute, timings.c.model
_KNOWN = select(_MODEL).where(_MINUTE == _ALL_TIME)
_FORGET = delete(timings).where(_MINUTE > _ALL_TIME, bindparam("oldest") > _MINUTE)
_SUMS = (
    select(_MODEL, *(func.sum(timings.c[name]) for name in TIMING_FIGURES))
    .where(bindparam("first") <= _MINUTE, bindparam("last") >= _MINUTE)
    .group_by(_MODEL)
    .order_by(_MODEL)
)
_ADD = Upsert(
    timings,
    {column.name: bindparam(column.name) for column in timings.c},
    update(timings)
    .where(bindparam("minute") == _MINUTE, bindparam("model") == _MODEL)
    .values({name: timings.c[name] + bindparam(name) for name in TIMING_FIGURES}),
)


def figures_of(failed: int, run: Histogram, wait: Histogram) -> list[float]:
    """Return the values of a row, in the order of TIMING_FIGURES."""
    return [failed, run.seconds, wait.seconds, *run.counts, *wait.counts]


def add(session: Session, figures_by_model: Mapping[str, Sequence[float]]) -> None:
    """Add to the present figures and to the totals, and forget those that are too old."""
    slot = _present_slot(session)
    known = set(session.values(_KNOWN))
    named = []
    for model, figures in sorted(figures_by_model.items()):
        if len(known) < MOST_SERVICES:
            known.add(model)
        named.append((model if model in known else OTHER, figures))
    for minute in _ALL_TIME, slot:
        for model, figures in sorted(named):
            values = dict(zip(TIMING_FIGURES, figures, strict=True))
            session.backend.upsert(session, _ADD, minute=minute, model=model, **values)
    session.run(_FORGET, oldest=slot - KEPT_MINUTES)


def read(session: Session, minutes: int | None, ago: int = 0) -> list[ServiceTimings]:
    """Return the figures of all time, or of so many minutes, which ended `ago` minutes ago."""
    first = last = _ALL_TIME
    if minutes is not None:
        last = _present_slot(session) - ago
        first = max(_ALL_TIME + 1, last - minutes + 1)
    found = []
    for model, failed, run, wait, *counts in session.rows(_SUMS, first=first, last=last):
        counts = list(map(int, counts))
        histograms = Histogram(counts[:BUCKETS], run), Histogram(counts[BUCKETS:], wait)
        found.append(ServiceTimings(model, int(failed), *histograms))
    return found


def _present_slot(session: Session) -> int:
    return int(session.now() // 60) // SLOT_MINUTES * SLOT_MINUTES
