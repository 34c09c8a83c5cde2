"""Traces tasks with OpenTelemetry. Nothing imports this package unless tracing is on."""

from queued.errors import ConfigError

try:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise ConfigError("tracing needs OpenTelemetry: pip install 'queued[otel]'") from None

from queued.domain.trace_headers import TraceHeaders

# Not the application's global propagator, because the stored format must not depend on it.
PROPAGATOR = TraceContextTextMapPropagator()


def current_headers() -> TraceHeaders:
    """Return the context of the span that is current in the calling code."""
    headers: TraceHeaders = {}
    PROPAGATOR.inject(headers)
    return headers
