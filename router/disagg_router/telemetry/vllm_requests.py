"""vLLM's counters and histograms of requests, with its names, labels and buckets (as of 0.36).

A router stands for one vLLM instance with one engine, and counts only its own requests, so sums
over routers are right. What vLLM calls a request is a choice here.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from prometheus_client import Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from disagg_router.dispatch.fleet import Fleet
from disagg_router.dispatch.generation import Generation
from disagg_router.dispatch.timeline import Phase
from disagg_router.telemetry.chunks import ChunkCounts

LABELS = ("model_name", "engine")
ENGINE = "0"

# fmt: off
INTER_TOKEN_BUCKETS_S = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
_FIRST_TOKEN_BUCKETS_S = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)
_REQUEST_BUCKETS_S = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on
# vLLM's end at the context length. That is known only later, so a scrape cuts these off there.
_TOKEN_BUCKETS = tuple(digit * 10**power for power in range(9) for digit in (1, 2, 5))

# vLLM shows all of these, although it does not count a request whose client has left.
_FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")
_PREFILL_PHASES = (Phase.RETRY, Phase.PREFILL, Phase.TRANSFER, Phase.NETWORK)
_DECODE_PHASES = (Phase.DECODE, Phase.MIGRATION)


class Answer(NamedTuple):
    """A choice as its client got it. Only the router sees a stop string, and cuts it there."""

    generation: Generation
    # None if it did not finish.
    finish_reason: str | None
    tokens: int


class VllmRequests(Collector):
    def __init__(self, model: str, chunks: ChunkCounts, fleet: Fleet) -> None:
        self._labels = (model, ENGINE)
        self._chunks, self._fleet = chunks, fleet
        self._families: list[Counter | Histogram] = []
        self._token_families: list[Histogram] = []
        counter, seconds, tokens = self._counter, self._seconds, self._tokens

        self._ended = self._split_counter("request_success", "Ended choices.", "finished_reason")
        for reason in _FINISH_REASONS:
            self._ended.labels(*self._labels, reason)
        self._preemptions = counter("num_preemptions", "Pauses to make room for others.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones too.")
        self._queries = counter("prefix_cache_queries", "Tokens sought in a worker's own cache.")
        self._hits = counter("prefix_cache_hits", "Tokens found in a worker's own cache.")
        self._far_queries = counter("external_prefix_cache_queries", "Tokens not found there.")
        self._far_hits = counter("external_prefix_cache_hits", "Tokens from a peer or the disk.")
        self._drafts = counter("spec_decode_num_drafts", "Steps that verified drafts.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Drafted tokens.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Accepted drafted tokens.")
        self._accepted_at = self._split_counter(
            "spec_decode_num_accepted_tokens_per_pos", "Accepted drafted tokens.", "position"
        )

        self.first_token = seconds("time_to_first_token", "From arrival.", _FIRST_TOKEN_BUCKETS_S)
        self._per_token = seconds(
            "request_time_per_output_token", "A choice's mean gap.", INTER_TOKEN_BUCKETS_S
        )
        self._total = seconds("e2e_request_latency", "From arrival to the last token.")
        self._queue = seconds("request_queue_time", "Until the prompt was begun.")
        self._prefill = seconds("request_prefill_time", "From then to the first token.")
        self._decode = seconds("request_decode_time", "From the first token to the last.")
        self._inference = seconds("request_inference_time", "Prefill and decode together.")
        self._prompt_lengths = tokens("request_prompt_tokens", "A choice's prompt.")
        self._answer_lengths = tokens("request_generation_tokens", "A choice's answer.")
        self._longest = tokens("request_max_num_generation_tokens", "A prompt's longest answer.")

    def count_prompt(self, generation: Generation) -> None:
        tokens, cached = len(generation.request.prompt), generation.cached_tokens
        stats = generation.records[-1].stats
        far = min(cached, stats.disk_tokens + stats.fetched_tokens)
        self._prompt_tokens.inc(tokens)
        self._queries.inc(tokens)
        self._hits.inc(cached - far)
        self._far_queries.inc(tokens - (cached - far))
        self._far_hits.inc(far)

    def count_ended(self, answers: Sequence[Answer], now: float) -> None:
        """Records a request's choices."""
        for answer in answers:
            self._count_work(answer.generation)
            if answer.finish_reason:
                # vLLM's engine knows of no other, such as a tool call.
                reason = "length" if answer.finish_reason == "length" else "stop"
                self._ended.labels(*self._labels, reason).inc()
                self._count_finished(answer, min(answer.generation.ended_at, now))
            elif answer.generation.error:
                self._ended.labels(*self._labels, "error").inc()
        if all(answer.finish_reason for answer in answers):
            for _, choices in groupby(answers, key=lambda each: each.generation.prompt):
                self._longest.observe(max(each.tokens for each in choices))

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            yield from family.collect()
        context = self._fleet.max_seq_len or 0
        for metric in (metric for each in self._token_families for metric in each.collect()):
            metric.samples = [
                sample
                for sample in metric.samples
                if not context < float(sample.labels.get("le", 0)) < math.inf
            ]
            yield metric
        tokens = CounterMetricFamily("vllm:generation_tokens", "Tokens in answers.", labels=LABELS)
        tokens.add_metric(self._labels, self._chunks.tokens)
        yield tokens
        gaps = HistogramMetricFamily(
            "vllm:inter_token_latency_seconds", "Between a choice's chunks.", labels=LABELS
        )
        gaps.add_metric(self._labels, *self._chunks.histogram(INTER_TOKEN_BUCKETS_S))
        yield gaps

    def _count_work(self, generation: Generation) -> None:
        reported = [record.stats for record in generation.records]
        self._preemptions.inc(generation.pauses + sum(stats.preemptions for stats in reported))
        for stats in (each for each in reported if each.drafted):
            self._drafts.inc(stats.drafted[0])
            self._drafted.inc(sum(stats.drafted))
            self._accepted.inc(sum(stats.accepted))
            for position, count in enumerate(stats.accepted):
                self._accepted_at.labels(*self._labels, position).inc(count)

    def _count_finished(self, answer: Answer, ended_at: float) -> None:
        generation = answer.generation
        spans, tokens = generation.timeline.until(ended_at), len(generation.tokens)
        queue_s, prefill_s, decode_s = (
            sum(spans[phase].length_us for phase in phases if phase in spans) / 1e6
            for phases in ([Phase.QUEUE], _PREFILL_PHASES, _DECODE_PHASES)
        )
        self._total.observe(generation.timeline.total_us(ended_at) / 1e6)
        self._queue.observe(queue_s)
        self._prefill.observe(prefill_s)
        self._decode.observe(decode_s)
        self._inference.observe(prefill_s + decode_s)
        self._per_token.observe(decode_s / (tokens - 1) if tokens > 1 else 0)
        self._prompt_lengths.observe(len(generation.request.prompt))
        self._answer_lengths.observe(answer.tokens)

    def _split_counter(self, name: str, meaning: str, *labels: str) -> Counter:
        family = Counter(f"vllm:{name}", meaning, (*LABELS, *labels), registry=None)
        self._families.append(family)
        return family

    def _counter(self, name: str, meaning: str) -> Counter:
        return self._split_counter(name, meaning).labels(*self._labels)

    def _seconds(
        self, name: str, meaning: str, buckets: Sequence[float] = _REQUEST_BUCKETS_S
    ) -> Histogram:
        family = Histogram(f"vllm:{name}_seconds", meaning, LABELS, buckets=buckets, registry=None)
        self._families.append(family)
        return family.labels(*self._labels)

    def _tokens(self, name: str, meaning: str) -> Histogram:
        family = Histogram(f"vllm:{name}", meaning, LABELS, buckets=_TOKEN_BUCKETS, registry=None)
        self._token_families.append(family)
        return family.labels(*self._labels)
