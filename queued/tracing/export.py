"""Sends spans where the `OTEL_*` variables say, from a thread that nothing waits for."""

import os
from importlib.metadata import entry_points
from threading import Thread

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from queued.errors import ConfigError
from queued.tracing.trials import SCOPE

_SHUTDOWN_SECONDS = 2.0
# The SDK's own 2,048 is less than a processor can start while one batch of spans is being sent.
_QUEUE_SIZE = 20_000
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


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
