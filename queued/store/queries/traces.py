"""Reads the trace context of tasks for which the processor has no claim at hand."""

from queued.domain.trace_headers import TraceHeaders, stored_headers
from queued.store.session import Session
from queued.store.tasks import trees


def headers_of(session: Session, task_id: int) -> TraceHeaders:
    """Return a task's own context, or its nearest ancestor's. A deleted task has none."""
    return stored_headers(trees.lineage(session, task_id).values())
