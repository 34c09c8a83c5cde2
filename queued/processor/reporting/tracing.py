"""Completes and exports the spans of a processor's tasks. It is imported only with tracing on."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from queued.domain.batch import LaneResult, MetaUpdate, StatusChange
from queued.domain.execution import Outcome, OutcomeKind, TaskRow
from queued.domain.trace_headers import TRACEPARENT, TraceHeaders, log_fields
from queued.errors import DatabaseError, InvalidInput
from queued.logs.handler import StructlogHandler
from queued.payloads.values import dump_json, load_object
from queued.processor.results import ResultBuffer, Unstored
from queued.services.runner import RunResult
from queued.services.task import Task, context_of
from queued.store.database import Database
from queued.store.queries import search
from queued.store.tasks import trees

# This one comes first, because it says what to install.
from queued.tracing import current_headers

# isort: split
from opentelemetry import trace

from queued.tracing.transfer import Exporter, load_span
from queued.tracing.trials import SCOPE, Start, close_span, has_provider
from queued.worker.protocol import SpanReport


class TracingBuffer(ResultBuffer):
    """Buffers results, and ends a trial's span when its outcome arrives."""

    def __init__(self, database: Database, log: Any, *, is_daemon: bool) -> None:
        super().__init__()
        self._database = database
        self._log = log
        # By task id: the latest report of a running task, and the context of an unstored outcome.
        self._reports: dict[int, SpanReport] = {}
        self._unstored: dict[int, TraceHeaders] = {}
        self._last_stored: dict[int, TraceHeaders] = {}
        # An application that has not set up OpenTelemetry, as in its tests, gets no exporter.
        is_asked_for = any(name.startswith("OTEL_") for name in os.environ)
        exports = is_daemon or (is_asked_for and not has_provider())
        self._exporter = Exporter() if exports else None
        self._tracer = self._exporter.tracer if self._exporter else trace.get_tracer(SCOPE)
        if is_daemon:
            logging.getLogger("opentelemetry").addHandler(StructlogHandler(lambda: log))

    def add_span(self, report: SpanReport) -> None:
        if report.task_id is None:
            self._export(report.span)
        else:
            self._reports[report.task_id] = report

    def add_result(self, result: LaneResult) -> None:
        for row, outcome in zip(result.started, result.outcomes, strict=True):
            if report := self._reports.pop(row.id, None):
                self._export(report.span, outcome)
                self._unstored[row.id] = {TRACEPARENT: report.traceparent}
                if not outcome.is_plain_success and _lacks_context(row, result.claim.inherited):
                    # Its retries and its on_failure task are to continue the trace that it began.
                    value = dump_json(report.traceparent, TRACEPARENT)
                    self.add_update(MetaUpdate(row.id, TRACEPARENT, value))
        super().add_result(result)

    def ack(self, stored: Unstored) -> None:
        super().ack(stored)
        ids = (row.id for result in stored.results.values() for row in result.started)
        self._last_stored = {task_id: self._unstored.pop(task_id, {}) for task_id in ids}

    def cycle_log(self) -> "_TracedLog":
        """Return the log for the outcomes that the last cycle has stored."""
        return _TracedLog(self._log, self._last_stored)

    def run_here(self, run: Callable[[], RunResult], task: Task) -> RunResult:
        """Run a task of the in-process Processor in its span."""
        context = context_of(task)
        span = Start.of(context.row, context.inherited, context.members).open_span(self._tracer)
        with trace.use_span(span):
            context.trace = current_headers()
            result = run()
        close_span(span, result[0])
        if context.trace:
            self.add_span(SpanReport(task.id, context.trace[TRACEPARENT], None))
        return result

    def record_takeover(self, changes: Iterable[StatusChange]) -> "_TracedLog":
        """Make the spans that a dead processor owed, on any thread. Return the log for them."""
        headers = {}
        with contextlib.suppress(DatabaseError), self._database.session() as session:
            for change in changes:
                is_interrupted = change.outcome.kind == OutcomeKind.INTERRUPTED
                if is_interrupted and (task := search.task(session, change.id)):
                    about = change.id, change.model, change.category, change.trial, change.phase
                    start = Start(*about, trees.trace_headers(session, change.id))
                    began = task.last_processed
                    at = int(began.timestamp() * 1e9) if began else None
                    with trace.use_span(start.open_span(self._tracer, at)) as span:
                        headers[change.id] = current_headers()
                    close_span(span, change.outcome)
        return _TracedLog(self._log, headers)

    def close(self) -> None:
        if self._exporter:
            self._exporter.close()

    def _export(self, span: str | None, outcome: Outcome | None = None) -> None:
        if span and self._exporter:
            self._exporter.export(load_span(span, self._exporter.resource, outcome))


class _TracedLog:
    """Adds the ids of a task's span to the lines about that task."""

    def __init__(self, log: Any, headers: dict[int, TraceHeaders]) -> None:
        self.info = partial(self._write, log.info)
        self.warning = partial(self._write, log.warning)
        self.error = partial(self._write, log.error)
        self._headers = headers

    def _write(self, write: Callable[..., None], event: str, **fields: Any) -> None:
        write(event, **fields, **log_fields(self._headers.get(fields.get("id", 0), {})))


def _lacks_context(row: TaskRow, inherited: list[str]) -> bool:
    """Tell whether a traceparent can be stored for a task without replacing anything."""
    try:
        lineage = [load_object(text, "meta_data") for text in (*inherited, row.meta_data)]
    except InvalidInput:
        return False
    return not any(TRACEPARENT in meta_data for meta_data in lineage)
