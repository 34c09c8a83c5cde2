"""Reads and writes W3C trace context in `meta_data`. It needs no OpenTelemetry package."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from queued.domain.new_task import NewTask
from queued.errors import InvalidInput
from queued.payloads.values import VERBATIM, dump_object, load_object

# `traceparent` and perhaps `tracestate`. It is empty where there is no trace.
TraceHeaders = dict[str, str]

TRACEPARENT = "traceparent"
TRACESTATE = "tracestate"

_VALID_PARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
)
_VALID_STATE = re.compile(r"[ -~]{1,512}")


def valid_headers(given: Mapping[str, Any]) -> TraceHeaders:
    """Pick the trace context out of a mapping, leaving out what is malformed."""
    parent, state = given.get(TRACEPARENT), given.get(TRACESTATE)
    if not (isinstance(parent, str) and _VALID_PARENT.fullmatch(parent.strip())):
        return {}
    headers = {TRACEPARENT: parent.strip()}
    if isinstance(state, str) and _VALID_STATE.fullmatch(state):
        headers[TRACESTATE] = state
    return headers


def stored_headers(lineage: Iterable[str | None]) -> TraceHeaders:
    """Return the nearest valid context in some meta_data, given from the root down to a task."""
    for text in reversed(list(lineage)):
        with suppress(InvalidInput):
            if headers := valid_headers(load_object(text, "meta_data")):
                return headers
    return {}


def with_headers(task: NewTask, headers: TraceHeaders) -> NewTask:
    """Put a context in a new task's meta_data, unless that names its own or has no room."""
    meta_data = load_object(task.get("meta_data"), "meta_data", VERBATIM)
    if headers and TRACEPARENT not in meta_data:
        with suppress(InvalidInput):
            return task | {"meta_data": dump_object(headers | meta_data, "meta_data")}
    return task


def log_fields(headers: TraceHeaders) -> dict[str, str]:
    """Return the keys by which a log line is matched to a span."""
    if not headers:
        return {}
    _, trace_id, span_id, _ = headers[TRACEPARENT].split("-")
    return {"trace_id": trace_id, "span_id": span_id}
