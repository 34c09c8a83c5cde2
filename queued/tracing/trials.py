"""Describes one start of a task as a span, by the messaging conventions. It uses the API alone."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, Status, StatusCode, Tracer

from queued.domain.execution import RUN, Outcome, TaskRow
from queued.domain.trace_headers import TraceHeaders, stored_headers
from queued.tracing import PROPAGATOR

SCOPE = "queued"

_DESCRIPTION_LENGTH = 300


class Start(NamedTuple):
    """Holds what a span says about a start of a task."""

    id: int
    model: str
    category: str
    trial: int
    phase: str
    parent: TraceHeaders
    # The stored contexts of all tasks of the chunk that it stands for.
    chunk: Sequence[TraceHeaders] = ()

    @classmethod
    def of(cls, row: TaskRow, inherited: list[str], members: Iterable[Any] = ()) -> Self:
        parent = stored_headers([*inherited, row.meta_data])
        chunk = [
            stored_headers([*meta, each.meta_data]) for rows, meta, _ in members for each in rows
        ]
        return cls(row.id, row.model, row.run_category, row.trial, row.phase, parent, chunk)

    @property
    def name(self) -> str:
        return f"{'process' if self.phase == RUN else self.phase} {self.model}"

    @property
    def attributes(self) -> dict[str, Any]:
        # The destination is the service: there may be a category for every customer.
        return {
            "messaging.system": "queued",
            "messaging.operation.type": "process",
            "messaging.operation.name": "process" if self.phase == RUN else self.phase,
            "messaging.destination.name": self.model,
            "messaging.destination.partition.id": self.category,
            "messaging.message.id": str(self.id),
            "queued.trial": self.trial,
            **({"messaging.batch.message_count": len(self.chunk)} if self.chunk else {}),
        }

    def open_span(self, tracer: Tracer, at: int | None = None) -> Span:
        """Start its span under the stored context, and never under the caller's."""
        parent = PROPAGATOR.extract(self.parent)
        others = (trace.get_current_span(PROPAGATOR.extract(each)) for each in self.chunk if each)
        links = [trace.Link(each.get_span_context()) for each in others]
        return tracer.start_span(self.name, parent, SpanKind.CONSUMER, self.attributes, links, at)


def has_provider() -> bool:
    """Tell whether the application has set up OpenTelemetry in this process."""
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def ending(outcome: Outcome) -> tuple[dict[str, Any], Status | None]:
    """Return the attributes that an outcome adds to its span, and the status if it is an error."""
    attributes = {"queued.outcome": outcome.kind.name.lower()}
    if outcome.error_type is None:
        return attributes, None
    description = (outcome.error or "").partition("\n")[0][:_DESCRIPTION_LENGTH]
    return attributes | {"error.type": outcome.error_type}, Status(StatusCode.ERROR, description)


def exception_event(outcome: Outcome) -> dict[str, Any]:
    """Return the attributes of the `exception` event of a failed start."""
    text = outcome.error or ""
    return {
        "exception.type": outcome.error_type,
        "exception.message": text.partition("\n")[0],
        "exception.stacktrace": text,
    }


def close_span(span: Span, outcome: Outcome) -> None:
    attributes, status = ending(outcome)
    span.set_attributes(attributes)
    if status:
        span.set_status(status)
        span.add_event("exception", exception_event(outcome))
    end_span(span)


def end_span(span: Span) -> None:
    """End a task's span. If the application's span processor raises, the outcome stands."""
    try:
        span.end()
    except Exception:
        logging.getLogger("queued").exception("A span processor failed after a task")
