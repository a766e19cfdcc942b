"""Follows one request from its arrival to its end, and then reports it everywhere at once."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import Span, StatusCode, Tracer

from disagg_api.errors import Code, RequestError
from disagg_api.load import Traffic
from disagg_api.tracing import start_span, traceparent_of
from disagg_router.dispatch.alarm import loop_time
from disagg_router.dispatch.generation import Generation
from disagg_router.dispatch.timeline import Phase, Timeline
from disagg_router.protocols.base import RequestBody, Usage
from disagg_router.telemetry.failures import Failure
from disagg_router.telemetry.metrics import Metrics
from disagg_router.telemetry.request_log import RequestLog, time_stats, work_stats

if TYPE_CHECKING:
    from disagg_router.processing.output_processor import OutputProcessor

MAX_LABEL_CHARS = 128
MAX_LOGGED_PROMPT_CHARS = 4096
# Outcomes that, before a first token, count as unmet demand for the autoscaler.
_TURNED_AWAY = (Code.OVERLOADED.value, "cancelled")
_OVERHEAD = (Phase.RECEIVE.value, Phase.TRANSFER.value, Phase.NETWORK.value)


@dataclass(frozen=True, slots=True)
class Telemetry:
    model: str
    metrics: Metrics
    request_log: RequestLog
    tracer: Tracer | None
    local_prefill_tokens: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    router_id: str = field(default_factory=lambda: secrets.token_hex(8))


class RequestMeter:
    def __init__(
        self,
        telemetry: Telemetry,
        headers: Mapping[str, str],
        tenant: bytes,
        protocol: type[RequestBody],
    ) -> None:
        self._tenant = tenant
        self.id = f"{protocol.id_prefix}-{secrets.token_hex(16)}"
        self.arrived_at = loop_time()
        # Set once the request has been given to the dispatcher.
        self.output: OutputProcessor | None = None
        self.chunks = telemetry.metrics.chunks
        self._telemetry, self._metrics = telemetry, telemetry.metrics
        # The loop's clock may tick only once a millisecond, which is too coarse between tokens.
        self._arrived_exactly, self._arrived_unix_s = time.monotonic(), time.time()
        self._route, self._operation = protocol.path, protocol.operation
        name = f"{self._operation} {telemetry.model}"
        self._span = start_span(telemetry.tracer, name, headers.get("traceparent", ""))
        self._client_text: dict[str, str] = {}
        if label := headers.get("X-Request-Id"):
            # A header's bytes need not be UTF-8.
            self._client_text["client_id"] = (
                label[:MAX_LABEL_CHARS].encode(errors="replace").decode()
            )

    @property
    def traceparent(self) -> str:
        return traceparent_of(self._span)

    def usage(self) -> Usage:
        assert self.output is not None
        return self.output.usage()

    def note_prompt(self, text: str) -> None:
        self._client_text["prompt"] = text[:MAX_LOGGED_PROMPT_CHARS]

    def note_unknown_fields(self, names: str) -> None:
        self._client_text["unknown_fields"] = names

    def count_prompt(self, generation: Generation) -> None:
        """Counts a prompt's tokens once, however many choices it has."""
        if vllm := self._metrics.vllm:
            vllm.count_prompt(generation)
        if generation.request.sampling.choice == 0:
            tokens, cached_tokens = len(generation.request.prompt), generation.cached_tokens
            self._metrics.prompt_tokens.inc(tokens)
            self._metrics.cached_tokens.inc(cached_tokens)
            telemetry, uncached = self._telemetry, tokens - cached_tokens
            if generation.wants_prompt_logprobs or uncached <= telemetry.local_prefill_tokens:
                telemetry.traffic.local_tokens += uncached
            else:
                telemetry.traffic.count_prompt(uncached)

    def count_first_token(self, now: float) -> None:
        """Records a choice's time to first token. `now` is from `time.monotonic`."""
        waited_s = now - self._arrived_exactly
        self._metrics.first_token.observe(waited_s)
        self._telemetry.traffic.count_first_token(waited_s)
        if vllm := self._metrics.vllm:
            vllm.first_token.observe(waited_s)

    def stats(self) -> dict[str, Any]:
        """Returns the stats so far. The phases are those of the choice that ended last."""
        output = self.output
        timeline = Timeline(self.arrived_at)
        if output is not None:
            timeline = max(output.generations, key=lambda each: each.ended_at).timeline
        stats = {"id": self.id} | time_stats(timeline, loop_time(), self._arrived_unix_s)
        if self._span is not None:
            stats["trace_id"] = f"{self._span.get_span_context().trace_id:032x}"
        if output is None:
            return stats
        usage = output.usage()
        return stats | {
            "finish_reasons": output.finish_reasons,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "output_tokens": usage.output_tokens,
            **work_stats(output.generations),
        }

    def fail(self, error: RequestError) -> None:
        failure = Failure.of(self._route, error)
        self._metrics.failures.add(self._tenant, failure)
        self.end(error.code.value, **failure._asdict())

    def end(self, outcome: str, **details: str) -> None:
        stats: dict[str, Any] = {"outcome": outcome, "route": self._route, **details}
        stats |= self.stats()
        self._metrics.requests.labels(outcome).inc()
        if outcome == "ok":
            self._metrics.total.observe(time.monotonic() - self._arrived_exactly)
        if self.output is not None:
            for phase, times in stats["phases"].items():
                self._metrics.phases.labels(phase).observe(times["us"] / 1e6)
            if vllm := self._metrics.vllm:
                vllm.count_ended(self.output.answers(), loop_time())
        self._count_traffic(outcome, stats["phases"])
        self._telemetry.request_log.add(self._tenant, stats, self._client_text)
        if self._span is not None:
            self._end_span(self._span, stats)

    def _count_traffic(self, outcome: str, phases: dict[str, Any]) -> None:
        traffic = self._telemetry.traffic
        if self.output is None:
            # It was refused unread, so it counts as one choice.
            traffic.turned_away += outcome == Code.OVERLOADED.value
            return
        generations = self.output.generations
        begun = sum(bool(generation.tokens) for generation in generations)
        traffic.overhead_s += begun * sum(phases[p]["us"] for p in _OVERHEAD if p in phases) / 1e6
        if outcome in _TURNED_AWAY:
            traffic.turned_away += len(generations) - begun

    def _end_span(self, span: Span, stats: dict[str, Any]) -> None:
        attributes = {
            "gen_ai.operation.name": self._operation,
            "gen_ai.provider.name": "disagg",
            "gen_ai.request.model": self._telemetry.model,
            "gen_ai.response.id": self.id,
            "gen_ai.response.finish_reasons": stats.get("finish_reasons"),
            "gen_ai.usage.input_tokens": stats.get("prompt_tokens"),
            "gen_ai.usage.output_tokens": stats.get("output_tokens"),
            "gen_ai.usage.cache_read.input_tokens": stats.get("cached_tokens"),
            "disagg.outcome": stats["outcome"],
        }
        span.set_attributes({key: value for key, value in attributes.items() if value is not None})
        for phase, times in stats["phases"].items():
            span.add_event(phase, {"duration_us": times["us"]}, round(times["at"] * 1e9))
        if stats["outcome"] not in ("ok", "cancelled"):
            span.set_attribute("error.type", stats["outcome"])
            span.set_status(StatusCode.ERROR)
        span.end()
