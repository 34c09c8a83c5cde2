"""Serves the metrics for Prometheus, and a health check."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import accumulate

from flask import Blueprint, Response, abort, current_app
from prometheus_client import Metric, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    SummaryMetricFamily,
)

from queued.client.base import producer_of, rules_of, schedules_of
from queued.domain.task import Status
from queued.errors import QueuedError
from queued.reports.overview import OTHER
from queued.reports.timings import BOUNDS, Activity
from queued.reports.types import CategoryStatus, ProcessorStatus
from queued.store.queries import health as health_queries
from queued.web.context import cached, check_database, queue

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_MOST_SCHEDULES = 100

blueprint = Blueprint("monitoring", __name__)


@blueprint.get("/healthz")
def health() -> Response:
    try:
        check_database()
    except QueuedError as error:
        # No password guards this page, so the cause goes to the log alone.
        current_app.logger.warning("health check failed: %s", error)
        abort(503, "The database does not answer.")
    return Response("ok\n", mimetype="text/plain")


@blueprint.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(_Collector()), content_type=_TEXT_FORMAT)


def _with_empty_lines(lines: list[CategoryStatus]) -> list[CategoryStatus]:
    """Add the configured categories that have no task, so that their series are 0, not missing."""
    missing = {*rules_of(queue()).categories, OTHER} - {line.run_category for line in lines}
    zeros = dict.fromkeys(map(str, Status), 0)
    return lines + [CategoryStatus(name, 0, zeros, None, 0, 0, None) for name in sorted(missing)]


class _Collector:
    """Turns the queue's counts into Prometheus metrics.

    The label `category` is a pattern from the configuration, or "other".
    """

    def collect(self) -> Iterator[Metric]:
        status = cached("metrics", lambda: queue().status(fold="configured")).value
        lines = _with_empty_lines(status.categories)
        yield from self._backlog(lines)
        yield from self._outcomes(lines)
        yield from self._services()
        age = datetime.now(UTC) - status.finished_as_of if status.finished_as_of else timedelta()
        yield GaugeMetricFamily(
            "queued_finished_age_seconds",
            "The age of the Complete and Cancelled counts in queued_tasks.",
            max(0, age.total_seconds()),
        )
        alive = [processor for processor in queue().processors() if processor.alive]
        workers = sum(processor.workers for processor in alive)
        yield GaugeMetricFamily("queued_processors", "Live processors.", len(alive))
        yield GaugeMetricFamily("queued_workers", "Workers that they may start.", workers)
        slots = sum(processor.slots for processor in alive)
        in_use = sum(processor.slots_in_use for processor in alive)
        yield GaugeMetricFamily("queued_slots", "Shared tasks that they may run at once.", slots)
        yield GaugeMetricFamily("queued_slots_in_use", "Shared tasks that they run.", in_use)
        yield self._problems(alive)
        yield from self._schedules()
        yield GaugeMetricFamily(
            "queued_unsent_events", "Messages that wait to go to RabbitMQ.", status.unsent_messages
        )

    def _problems(self, alive: list[ProcessorStatus]) -> Metric:
        problems = GaugeMetricFamily(
            "queued_problems", "Work that is not getting done.", labels=["kind"]
        )
        kinds = [problem.kind for processor in alive for problem in processor.problems]
        with producer_of(queue()).ready().session() as session:
            kinds += [
                each.kind
                for each in health_queries.problems(session, rules_of(queue(), session), None)
            ]
        for kind in "worker", "database", "task", "schedule", "takeover", "overdue", "hung":
            problems.add_metric([kind], kinds.count(kind))
        return problems

    def _schedules(self) -> list[Metric]:
        """Describe the first schedules by name, and the latest of the others as "other"."""
        overdue = GaugeMetricFamily(
            "queued_schedule_overdue_seconds", "How late its next tick is.", labels=["schedule"]
        )
        success = GaugeMetricFamily(
            "queued_schedule_last_success_timestamp_seconds",
            "When a task of it last succeeded, or 0.",
            labels=["schedule"],
        )
        page = schedules_of(queue(), follows_processors=True).page(1, None, 0, _MOST_SCHEDULES)
        named = {each.name: each for each in reversed(page)}
        late = dict.fromkeys([*named, OTHER], 0.0)
        with producer_of(queue()).ready().session() as session:
            now = session.now()
            for name, _, tick in health_queries.late_ticks(session, 0, 2 * _MOST_SCHEDULES):
                label = name if name in named else OTHER
                late[label] = max(late[label], now - tick)
        for name, seconds in sorted(late.items()):
            overdue.add_metric([name], seconds)
        for name, each in sorted(named.items()):
            success.add_metric([name], each.last_success.timestamp() if each.last_success else 0)
        return [overdue, success]

    def _backlog(self, lines: list[CategoryStatus]) -> list[Metric]:
        tasks = GaugeMetricFamily(
            "queued_tasks", "Tasks in the table.", labels=["category", "status"]
        )
        wait = GaugeMetricFamily(
            "queued_oldest_wait_seconds", "The longest wait of a due task.", labels=["category"]
        )
        blocked = GaugeMetricFamily(
            "queued_blocked",
            "1 if any of the categories is blocked.",
            labels=["category", "reason"],
        )
        runnable = GaugeMetricFamily(
            "queued_runnable_categories",
            "Categories that run a task, or could start one.",
            labels=["category"],
        )
        for line in lines:
            runnable.add_metric([line.run_category], line.runnable)
            for status, count in line.counts.items():
                tasks.add_metric([line.run_category, status], count)
            wait.add_metric([line.run_category], line.oldest_wait or 0)
            reasons = {"paused": line.paused, "held": line.held, "window": line.opens_at}
            for reason, applies in reasons.items():
                blocked.add_metric([line.run_category, reason], int(bool(applies)))
        return [tasks, wait, blocked, runnable]

    def _services(self) -> list[Metric]:
        labels = ["service"]
        run = HistogramMetricFamily("queued_service_run_seconds", "Time per run.", labels=labels)
        wait = HistogramMetricFamily(
            "queued_service_wait_seconds", "Time from due to the first start.", labels=labels
        )
        failures = CounterMetricFamily("queued_service_failures", "Failed runs.", labels=labels)
        for each in queue().timings():
            for family, histogram in (run, each.run), (wait, each.wait):
                buckets = zip(
                    [*map(str, BOUNDS), "+Inf"], accumulate(histogram.counts), strict=True
                )
                family.add_metric([each.model], list(buckets), histogram.seconds)
            failures.add_metric([each.model], each.failed)
        return [run, wait, failures]

    def _outcomes(self, lines: list[CategoryStatus]) -> list[Metric]:
        outcomes = CounterMetricFamily(
            "queued_outcomes", "Completed tasks and failed trials.", labels=["category", "outcome"]
        )
        duration = SummaryMetricFamily(
            "queued_duration_seconds", "Time spent running.", labels=["category"]
        )
        wait = SummaryMetricFamily(
            "queued_wait_seconds", "Time until the first start.", labels=["category"]
        )
        final = CounterMetricFamily(
            "queued_final_errors", "Tasks that have failed for good.", labels=["category"]
        )
        nothing = Activity(datetime.now(UTC), 0, 0, 0, 0, 0)
        totals = {line.run_category: nothing for line in lines} | queue().totals()
        for label, total in sorted(totals.items()):
            outcomes.add_metric([label, "completed"], total.completed)
            outcomes.add_metric([label, "failed"], total.failed)
            final.add_metric([label], total.final_errors)
            duration.add_metric([label], total.completed + total.failed, total.duration)
            wait.add_metric([label], total.waits, total.waited)
        return [outcomes, final, duration, wait]
