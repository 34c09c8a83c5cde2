"""Opens a span around each task in a worker, and passes finished spans to the processor.

They go down the pipe, which outlives the worker. An exporter in the worker would lose what it had
gathered whenever a task timed out or crashed.
"""

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator
from time import time_ns

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from queued.domain.execution import Outcome
from queued.domain.trace_headers import TRACEPARENT
from queued.services.runner import RunResult
from queued.services.task import Task, context_of
from queued.tracing import current_headers
from queued.tracing.transfer import dump_span, dump_start
from queued.tracing.trials import SCOPE, Start, close_span, end_span, has_provider
from queued.worker.channel import ProcessorChannel
from queued.worker.protocol import SpanReport


class WorkerTracing(SpanProcessor):
    """Traces a worker's tasks. A provider that the services have set up exports its own spans."""

    def __init__(self, channel: ProcessorChannel) -> None:
        self._channel = channel
        self._pid = os.getpid()
        # By the id of a trial's open span: its task, and its traceparent.
        self._trials: dict[int, tuple[int, str]] = {}
        self._forwards = not has_provider()
        if self._forwards:
            provider = TracerProvider(shutdown_on_exit=False)
            provider.add_span_processor(self)
            trace.set_tracer_provider(provider)
        self._tracer = trace.get_tracer(SCOPE)

    def run(self, run: Callable[[Task], RunResult], task: Task) -> RunResult:
        with self._span_of(task) as span:
            result = run(task)
            self._close(span, result[0])
        return result

    async def run_async(self, run: Callable[[Task], Awaitable[Outcome]], task: Task) -> Outcome:
        with self._span_of(task) as span:
            outcome = await run(task)
            self._close(span, outcome)
        return outcome

    def on_end(self, span: ReadableSpan) -> None:
        # A forked process must not write to the pipe.
        if span.context and span.context.trace_flags.sampled and os.getpid() == self._pid:
            task_id, traceparent = self._trials.get(span.context.span_id, (None, ""))
            with contextlib.suppress(OSError, TypeError, ValueError):
                self._channel.send(SpanReport(task_id, traceparent, dump_span(span)))

    @contextlib.contextmanager
    def _span_of(self, task: Task) -> Iterator[trace.Span]:
        """Make the task's span current. The processor is told, in case the worker never ends it."""
        context = context_of(task)
        start, at = Start.of(context.row, context.inherited, context.members), time_ns()
        span = start.open_span(self._tracer, at)
        ids = span.get_span_context()
        with trace.use_span(span):
            context.trace = current_headers()
            if context.trace:
                traceparent = context.trace[TRACEPARENT]
                self._trials[ids.span_id] = task.id, traceparent
                text = dump_start(start, ids, at) if span.is_recording() else None
                self._channel.send(SpanReport(task.id, traceparent, text))
            yield span
        self._trials.pop(ids.span_id, None)

    def _close(self, span: trace.Span, outcome: Outcome) -> None:
        if self._forwards:
            end_span(span)  # The processor adds the outcome, which it may overrule.
            return
        close_span(span, outcome)
        if trial := self._trials.get(span.get_span_context().span_id):
            self._channel.send(SpanReport(*trial, None))
