"""Converts between the router's protobuf messages and the engine's requests, outputs and events."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from disagg_api.blocks import SAMPLED_KEYS, cache_key
from disagg_api.errors import RequestError
from disagg_api.fairness import Share
from disagg_api.sizes import ceil_div
from disagg_api.streams import error_to_wire
from disagg_api.v1 import worker_pb2 as pb
from disagg_worker.core.request import Finish, GenerationParams, Peer, Request
from disagg_worker.core.sequence import Grammar, LogitsParams, Logprobs, SamplingParams
from disagg_worker.kv_cache.events import KVEventSubscription
from disagg_worker.kv_transfer.context import adapter_from_wire, source_from_wire
from disagg_worker.scheduler.scheduler import Scheduler

_FINISH = {Finish.STOP: pb.FINISH_STOP, Finish.LENGTH: pb.FINISH_LENGTH}


def peer_from(peer: pb.Peer) -> Peer:
    return Peer(peer.address, peer.incarnation)


def request_from(submit: pb.Submit) -> Request:
    tokens, sampling = list(submit.token_ids), submit.sampling
    params = GenerationParams(
        max_length=len(tokens) + submit.max_new_tokens,
        min_length=len(tokens) + submit.min_new_tokens,
        stop_tokens=tuple(submit.stop_token_ids),
        sampling=SamplingParams(
            sampling.temperature, sampling.top_p, sampling.top_k, sampling.seed, sampling.choice
        ),
        prefill=peer_from(submit.prefill) if submit.HasField("prefill") else None,
        prefill_source=source_from_wire(submit.prefill_source),
        local_prefill_tokens=submit.local_prefill_tokens,
        generated_tokens=submit.generated_tokens,
        queue_limit_s=_limit(submit.queue_limit_s),
        pause_limit_s=_limit(submit.pause_limit_s),
        logits_params=_logits_params(submit.logits_params)
        if submit.logits_params.ByteSize()
        else None,
    )
    return Request(
        tokens,
        params,
        submit.cache_salt,
        submit.traceparent,
        Share.from_wire(submit.share),
        source=source_from_wire(submit.source),
        adapter=adapter_from_wire(submit.adapter),
    )


def _limit(seconds: float) -> float:
    return seconds if seconds > 0 else math.inf


def _logits_params(wire: pb.LogitsParams) -> LogitsParams:
    return LogitsParams(
        min_p=wire.min_p,
        presence_penalty=wire.presence_penalty,
        frequency_penalty=wire.frequency_penalty,
        repetition_penalty=wire.repetition_penalty if wire.HasField("repetition_penalty") else 1.0,
        logit_bias=dict(wire.logit_bias),
        bad_words=tuple(tuple(word.token_ids) for word in wire.bad_words),
        allowed_token_ids=tuple(wire.allowed_token_ids),
        grammar=Grammar(wire.grammar) if wire.grammar else None,
        logprobs=wire.logprobs if wire.HasField("logprobs") else None,
        prompt_logprobs=wire.prompt_logprobs if wire.HasField("prompt_logprobs") else None,
    )


@dataclass(slots=True)
class OutputTracker:
    """Tracks how much of one request's output has been sent to its router."""

    id: int
    request: Request
    _tokens: int = 0
    _stats: tuple[object, ...] = ()
    _wants_move: bool = False

    @property
    def has_output(self) -> bool:
        """Whether anything is unsent. Admission counts, or a cancel would lose the queue time."""
        request = self.request
        if len(request.tokens) > request.initial_length + self._tokens:
            return True
        if request.wants_move != self._wants_move:
            return True
        return request.outcome is not None or (not self._stats and bool(request.tables))

    def take_single_token(self) -> int | None:
        """Returns the request's one new token and marks it sent, or None if anything else
        changed."""
        request = self.request
        is_usual = (
            self._tokens
            and len(request.tokens) == request.initial_length + self._tokens + 1
            and request.outcome is None
            and not request.logprobs
            and _stats_version(request) == self._stats
        )
        if not is_usual:
            return None
        self._tokens += 1
        return request.tokens[-1]

    def take_output(self) -> pb.Output:
        request, outcome = self.request, self.request.outcome
        new = request.tokens[request.initial_length + self._tokens :]
        output = pb.Output(id=self.id, token_ids=new)
        if new and not self._tokens:
            output.cached_tokens = request.cached
            output.prompt_logprobs.extend(_logprobs(request.prompt_logprobs))
        self._tokens += len(new)
        if request.logprobs:
            output.logprobs.extend(_logprobs(request.logprobs))
            request.logprobs.clear()
        if (version := _stats_version(request)) != self._stats or outcome is not None:
            self._stats, self._wants_move = version, request.wants_move
            output.stats.CopyFrom(_stats(request))
        if isinstance(outcome, RequestError):
            output.error.CopyFrom(error_to_wire(outcome))
        elif outcome is not None:
            output.finish = _FINISH[outcome]
        return output


def _logprobs(positions: Iterable[Logprobs]) -> Iterable[pb.Logprobs]:
    for logprob, tokens, logprobs in positions:
        yield pb.Logprobs(logprob=logprob, top_token_ids=tokens, top_logprobs=logprobs)


def _stats_version(request: Request) -> tuple[object, ...]:
    """Returns a cheap value that changes whenever the request's stats do."""
    drafted = request.drafting.acceptance.drafted[:1]
    return request.chunks, request.peak_blocks, request.preemptions, request.wants_move, drafted


def _stats(request: Request) -> pb.Stats:
    timeline, acceptance = request.timeline, request.drafting.acceptance
    reason = pb.MOVE_REASON_DRAINING if request.is_leaving else pb.MOVE_REASON_FULL
    return pb.Stats(
        queue_s=timeline.queue_s,
        prefill_s=timeline.prefill_s,
        transfer_s=timeline.transfer_s,
        transfer_bytes=request.transfer_bytes,
        chunks=request.chunks,
        blocks=request.peak_blocks,
        preemptions=request.preemptions,
        drafted=acceptance.drafted,
        accepted=acceptance.accepted,
        disk_tokens=min(request.disk_tokens, request.cached),
        fetched_tokens=request.fetched_tokens + request.fetched_by_prefill,
        fetched_bytes=request.fetched_bytes,
        fetch_s=timeline.fetch_s,
        moved=request.fetched_tokens > 0 and request.initial_length > request.context.prompt_length,
        wants_move=reason if request.wants_move else pb.MOVE_REASON_NONE,
    )


# Bounds a frame's size, and the time that the loop spends on it.
HASHES_PER_FRAME = 1024


class KVEventEncoder:
    """Encodes one router's KV cache events. A large cache reports only a sample."""

    def __init__(self, scheduler: Scheduler) -> None:
        config = scheduler.config
        self.subscription = KVEventSubscription(scheduler.kv_events)
        self._scheme = pb.CacheScheme(
            block_tokens=config.block_tokens, looks_ahead=config.looks_ahead
        )
        self._stride = max(1, ceil_div(scheduler.kv_events.capacity, SAMPLED_KEYS))

    def next_changes(self) -> pb.CacheChanges | None:
        if not self.subscription.pending:
            return None
        reset, stored, removed = self.subscription.take(HASHES_PER_FRAME)
        changes = pb.CacheChanges(
            reset=self._scheme if reset else None,
            stored=self._sample(stored),
            removed=self._sample(removed),
        )
        return changes if changes.ByteSize() else None

    def _sample(self, hashes: list[bytes]) -> list[int]:
        """Samples hashes by value, so that a block's removal is sent only if its store was."""
        return [key for key in map(cache_key, hashes) if key % self._stride == 0]
