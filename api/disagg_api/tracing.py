"""OpenTelemetry spans, linked by W3C `traceparent` and exported in batches on a thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from opentelemetry.trace import Span, SpanKind, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from disagg_api import __version__
from disagg_api.spec.deployment import Tracing

# A collector that is down holds up a process's exit for about this long.
EXPORT_LIMIT_S = 2
_W3C = TraceContextTextMapPropagator()


@contextmanager
def tracing(settings: Tracing, service: str) -> Iterator[Tracer | None]:
    """Yields a tracer, or None if tracing is off. Flushes the remaining spans on exit."""
    if settings.endpoint is None:
        yield None
        return
    # Slow to import, and most processes never need them.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

    url = settings.endpoint
    if not urlsplit(url).path.strip("/"):
        url = f"{url.rstrip('/')}/v1/traces"
    resource = Resource.create({"service.name": service, "service.version": __version__})
    provider = TracerProvider(ParentBasedTraceIdRatio(settings.ratio), resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=EXPORT_LIMIT_S)))
    try:
        yield provider.get_tracer("disagg")
    finally:
        provider.shutdown()


def start_span(tracer: Tracer | None, name: str, traceparent: str) -> Span | None:
    """Starts a span, if the request is traced. A malformed `traceparent` starts a new trace."""
    if tracer is None:
        return None
    span = tracer.start_span(name, _W3C.extract({"traceparent": traceparent}), SpanKind.SERVER)
    return span if span.is_recording() else None


def traceparent_of(span: Span | None) -> str:
    carrier: dict[str, str] = {}
    if span is not None:
        _W3C.inject(carrier, set_span_in_context(span))
    return carrier.get("traceparent", "")
