"""Turns a span into JSON in a worker, and back into a span in the processor, which exports it.

It goes where the `OTEL_*` variables say, from a thread that nothing waits for.
"""

import json
import os
from collections.abc import Mapping
from functools import lru_cache
from importlib.metadata import entry_points
from threading import Thread
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import (
    Link,
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    TraceState,
    get_current_span,
)

from queued.domain.execution import Outcome
from queued.errors import ConfigError
from queued.payloads.values import storable
from queued.tracing import PROPAGATOR
from queued.tracing.trials import SCOPE, Start, ending, exception_event

_encode = json.JSONEncoder(
    default=lambda it: dict(it) if isinstance(it, Mapping) else str(it)
).encode
_scope = lru_cache(InstrumentationScope)

_SHUTDOWN_SECONDS = 2.0
# The SDK's own 2,048 is less than a processor can start while one batch of spans is being sent.
_QUEUE_SIZE = 20_000
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def dump_span(span: ReadableSpan) -> str:
    scope, status = span.instrumentation_scope, span.status
    fields = {
        # Invalid Unicode in a name would make the exporter drop its whole batch.
        "name": storable(span.name),
        "context": _dump_context(span.context),
        "parent": _dump_context(span.parent),
        "kind": span.kind.value,
        "attributes": dict(span.attributes or {}),
        "events": [(storable(e.name), e.attributes, e.timestamp) for e in span.events],
        "links": [(_dump_context(link.context), link.attributes) for link in span.links],
        "status": (status.status_code.value, status.description and storable(status.description)),
        "scope": (scope.name, scope.version, scope.schema_url) if scope else (SCOPE,),
        "start": span.start_time,
        "end": span.end_time,
    }
    return _encode(fields)


def dump_start(start: Start, context: SpanContext, at: int) -> str:
    """Describe a trial's span that has only begun, whichever provider has made it."""
    parent = get_current_span(PROPAGATOR.extract(start.parent)).get_span_context()
    fields = {
        "name": start.name,
        "context": _dump_context(context),
        "parent": _dump_context(parent),
        "kind": SpanKind.CONSUMER.value,
        "attributes": start.attributes,
        "start": at,
    }
    return _encode(fields)


def load_span(text: str, resource: Resource, outcome: Outcome | None = None) -> ReadableSpan:
    """Rebuild a span. That of a trial is completed with the outcome that the processor stores."""
    fields = json.loads(text)
    attributes = fields["attributes"]
    events = [Event(*event) for event in fields.get("events", ())]
    code, description = fields.get("status", (StatusCode.UNSET.value, None))
    status = Status(StatusCode(code), description)
    end = fields.get("end")
    if outcome:
        end = end or fields["start"] + int(outcome.duration * 1e9)
        added, error = ending(outcome)
        attributes |= added
        if error:
            status = error
            events.append(Event("exception", exception_event(outcome), end))
    links = [(_load_context(context), about) for context, about in fields.get("links", ())]
    return ReadableSpan(
        fields["name"],
        _load_context(fields["context"]),
        _load_context(fields["parent"]),
        resource,
        attributes,
        events,
        [Link(context, about) for context, about in links if context],
        SpanKind(fields["kind"]),
        status=status,
        start_time=fields["start"],
        end_time=end,
        instrumentation_scope=_scope(*fields.get("scope", (SCOPE,))),
    )


def _dump_context(context: SpanContext | None) -> tuple[Any, ...] | None:
    if context is None or not context.is_valid:
        return None
    state = list(context.trace_state.items())
    return context.trace_id, context.span_id, context.is_remote, int(context.trace_flags), state


def _load_context(fields: list[Any] | None) -> SpanContext | None:
    if fields is None:
        return None
    trace_id, span_id, is_remote, flags, state = fields
    return SpanContext(trace_id, span_id, is_remote, TraceFlags(flags), TraceState(state))


class Exporter:
    """Queues spans in memory and sends them in batches. It drops those that do not fit."""

    def __init__(self) -> None:
        size = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else _QUEUE_SIZE
        try:
            self._provider = TracerProvider(shutdown_on_exit=False)
            self._queues = [BatchSpanProcessor(each, size) for each in _configured_exporters()]
        except (ValueError, OSError) as error:
            raise ConfigError(
                f"cannot set up tracing: {error}; check the OTEL_* variables"
            ) from None
        for queue in self._queues:
            self._provider.add_span_processor(queue)
        self.resource = self._provider.resource
        self.tracer = self._provider.get_tracer(SCOPE)

    def export(self, span: ReadableSpan) -> None:
        for queue in self._queues:
            queue.on_end(span)

    def close(self) -> None:
        """Send what is left, and give up after a moment if the receiver is slow."""
        thread = Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        thread.join(_SHUTDOWN_SECONDS)


def _configured_exporters() -> list[SpanExporter]:
    names = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().replace(",", " ").split()
    return [_exporter(name) for name in names if name != "none"]


def _exporter(name: str) -> SpanExporter:
    if name == "otlp":
        protocol = (
            os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
            or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
            or "http/protobuf"
        ).strip()
        name = _OTLP_EXPORTERS.get(protocol, protocol)
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise ConfigError(
        f'the trace exporter "{name}" is not installed; install its package, or change '
        "OTEL_TRACES_EXPORTER or OTEL_EXPORTER_OTLP_PROTOCOL"
    )
