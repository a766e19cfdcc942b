"""OpenTelemetry traces."""

from pydantic import Field

from disagg_api.spec.base import Section


class Tracing(Section):
    """OpenTelemetry traces, with a span from the router and from each worker of a request."""

    endpoint: str | None = Field(None, max_length=2048, pattern=r"^https?://[^\s/]+(/\S*)?$")
    """A collector's URL for OTLP over HTTP, such as `http://collector:4318`. Default: no traces."""
    ratio: float = Field(1.0, ge=0, le=1)
    """The share of requests to trace, of those whose caller's `traceparent` does not decide."""
