"""A span for each request that a router has chosen to trace."""

from opentelemetry.trace import Span, StatusCode, Tracer

from disagg_api.errors import RequestError
from disagg_api.tracing import start_span, traceparent_of
from disagg_worker.core.request import Request
from disagg_worker.engine.engine import Watcher


def traced(tracer: Tracer | None, request: Request, watcher: Watcher) -> Watcher:
    """Wraps `watcher` in an OpenTelemetry span, which is also the parent of any hand-off's."""
    name = "prefill" if request.generation is None else "decode"
    span = start_span(tracer, name, request.traceparent) if request.traceparent else None
    if span is None:
        return watcher
    request.traceparent = traceparent_of(span)

    def watch(_: Request) -> None:
        watcher(request)
        if request.outcome is not None:
            _end(span, request)

    return watch


def _end(span: Span, request: Request) -> None:
    timeline, outcome = request.timeline, request.outcome
    figures = {
        "input_tokens": request.arrived_with,
        "output_tokens": len(request.tokens) - request.arrived_with,
        "cached_tokens": request.cached,
        "chunks": request.chunks,
        "blocks": request.peak_blocks,
        "preemptions": request.preemptions,
        "transfer_bytes": request.transfer_bytes,
        "queue_s": timeline.queue_s,
        "prefill_s": timeline.prefill_s,
        "transfer_s": timeline.transfer_s,
    }
    span.set_attributes({f"disagg.{k}": value for k, value in figures.items() if value is not None})
    if isinstance(outcome, RequestError):
        span.set_attribute("error.type", outcome.code.value)
        span.set_status(StatusCode.ERROR, outcome.message)
    elif outcome is not None:
        span.set_attribute("disagg.outcome", outcome.name.lower())
    span.end()
