"""One choice's engine request, its prompt's block hashes, and its progress across workers."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from disagg_api.blocks import block_hashes, cache_key, salt_hash
from disagg_api.errors import Code, RequestError
from disagg_api.fairness import Share
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.paths import Leg, Way, Why
from disagg_router.dispatch.retries import RetryHistory
from disagg_router.dispatch.timeline import Phase, Timeline

# A longer prompt is hashed over several turns of the loop, so that streams go on meanwhile.
TOKENS_PER_TURN = 4096


class HashScheme(NamedTuple):
    block_tokens: int
    looks_ahead: bool


class PromptHashes:
    """A prompt's prefix-cache keys under each hash scheme, computed incrementally."""

    def __init__(self, tokens: Sequence[int], salt: bytes) -> None:
        self.keys: dict[HashScheme, list[int]] = {}
        self._tokens = tokens
        self._salt = salt
        self._last_hashes: dict[HashScheme, bytes] = {}

    def hash_more(self, schemes: Iterable[HashScheme]) -> bool:
        """Hashes one slice of the prompt, and returns whether all keys are now known."""
        return all(map(self._hash_more, schemes))

    def _hash_more(self, scheme: HashScheme) -> bool:
        size, looks_ahead = scheme
        keys = self.keys.setdefault(scheme, [])
        start = len(keys) * size
        end = start + max(TOKENS_PER_TURN, size) + looks_ahead
        parent = self._last_hashes.get(scheme) or salt_hash(self._salt)
        if hashes := [
            *block_hashes(parent, self._tokens[start:end], size, looks_ahead=looks_ahead)
        ]:
            self._last_hashes[scheme] = hashes[-1]
            keys += map(cache_key, hashes)
        return end >= len(self._tokens)


_FINISHES = (pb.FINISH_STOP, pb.FINISH_LENGTH)


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One sequence to generate. With no `max_tokens`, the output may fill the context."""

    prompt: Sequence[int]
    max_tokens: int | None
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    sampling: pb.Sampling = field(default_factory=lambda: pb.Sampling(top_p=1))
    logits_params: pb.LogitsParams | None = None
    cache_salt: bytes = b""
    adapter: pb.Adapter | None = None
    traceparent: str = ""
    # The digest of the tokenizer that made the prompt.
    tokenizer: str = ""
    # A `max_tokens` that does not fit the context is then no error.
    stops_at_context: bool = False


@dataclass(slots=True)
class AttemptRecord:
    """An attempt's worker addresses and last reported stats, kept for the request log."""

    decode: str
    prefill: str
    stats: pb.Stats = field(default_factory=pb.Stats)
    why: Why = Why.ALWAYS
    # Set if it was told to fetch its KV from the worker that the answer left.
    why_moved: Why | None = None
    # The tokens that a hand-off was expected to move.
    sent_tokens: int = 0

    @property
    def is_handed_off(self) -> bool:
        """Decode skips the prefill worker for a cached or short prompt."""
        skipped = self.stats.HasField("prefill_s") and not self.stats.HasField("transfer_s")
        return bool(self.prefill) and not skipped

    @property
    def has_moved(self) -> bool:
        """A replay that finds its prompt on some other peer is no move."""
        return self.why_moved is not None and self.stats.moved

    @property
    def legs(self) -> list[Leg]:
        stats = self.stats
        if self.why_moved and stats.moved:
            return [Leg(Way.MOVE, self.why_moved)]
        found = ((Way.DISK, stats.disk_tokens), (Way.FETCH, stats.fetched_tokens))
        return [*(Leg(way, Why.CACHED) for way, tokens in found if tokens), self._computed()]

    def _computed(self) -> Leg:
        if self.why is Why.PROMPT_LOGPROBS or not self.prefill:
            return Leg(Way.LOCAL, self.why)
        return Leg(Way.HANDOFF, self.why) if self.is_handed_off else Leg(Way.LOCAL, Why.CACHED)


def output_limit(request: EngineRequest, max_seq_len: int) -> int:
    """Returns the most tokens that may be generated. Raises if they do not fit the context."""
    room = max_seq_len - len(request.prompt)
    most = request.max_tokens
    if most and most > room and request.stops_at_context:
        most = None
    wanted = most or max(request.min_tokens, 1)
    if wanted > room:
        field_name = "max_tokens" if most else "min_tokens"
        fix = f" or lower {field_name} to {room}" if room > 0 else ""
        raise RequestError(
            Code.CONTEXT_LENGTH_EXCEEDED,
            f"the maximum context length is {max_seq_len} tokens, but the prompt has "
            f"{len(request.prompt)} and the answer needs up to {wanted}; shorten the prompt{fix}",
            field_name if room > 0 else "prompt",
        )
    return most or room


@dataclass(eq=False, slots=True)
class Generation:
    """An engine request's progress. `tokens` only grows, whichever workers produce it.

    It ends once, with `finish` or with `error`. `notify` is called after each change, and must not
    call back into the dispatcher.
    """

    request: EngineRequest
    # Shared by the choices of a prompt, so that it is hashed once.
    prompt: PromptHashes
    notify: Callable[[], None]
    # Arrival order.
    number: int
    timeline: Timeline
    share: Share = field(default_factory=Share)
    # When waiting for a worker turns into an error.
    deadline: float = math.inf
    # All of its request's generations, if there are several.
    siblings: Sequence["Generation"] = ()
    tokens: list[int] = field(default_factory=list)
    # If requested: an entry for each output token, and for each prompt token but the first.
    logprobs: list[pb.Logprobs] = field(default_factory=list)
    prompt_logprobs: Sequence[pb.Logprobs] = ()
    records: list[AttemptRecord] = field(default_factory=list)
    migrations: int = 0
    # This router's preemptions after the first token, and whether it has yet to resume.
    pauses: int = 0
    is_paused: bool = False
    last_token_at: float = 0.0
    ended_at: float = math.inf
    cached_tokens: int = 0
    finish: pb.Finish.ValueType = pb.FINISH_NONE
    error: RequestError | None = None
    # Fixed when it is first placed.
    max_tokens: int = 0
    # The fingerprint of the model that gave the first token. No other may continue the output.
    fingerprint: str = ""
    # None until an attempt fails, and again after each new token.
    history: RetryHistory | None = None

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    @property
    def wants_logprobs(self) -> bool:
        return self.request.logits_params is not None and self.request.logits_params.HasField(
            "logprobs"
        )

    @property
    def wants_prompt_logprobs(self) -> bool:
        logits_params = self.request.logits_params
        return (
            logits_params is not None
            and logits_params.HasField("prompt_logprobs")
            and not self.tokens
        )

    def end(
        self,
        now: float,
        *,
        finish: pb.Finish.ValueType = pb.FINISH_NONE,
        error: RequestError | None = None,
    ) -> None:
        self.finish, self.error, self.ended_at = finish, error, now
        self.timeline.enter(Phase.REPLY, now)
        self.notify()

    def add(self, output: pb.Output, now: float) -> None:
        """Appends the output's tokens, up to `max_tokens`."""
        room = self.max_tokens - len(self.tokens)
        self.tokens += output.token_ids[:room]
        if self.request.logits_params is not None:
            self.logprobs += map(copy.copy, output.logprobs[:room])
        self.last_token_at = now

    def find_violation(self, output: pb.Output) -> str | None:
        """Describes how the output breaks the worker protocol, or returns None."""
        count = len(output.token_ids)
        if output.finish and not (output.finish in _FINISHES and (count or self.tokens)):
            return "an end of an unknown kind, or before any token"
        if self.request.logits_params is None:
            return None
        if self.wants_logprobs and len(output.logprobs) != count:
            return f"{len(output.logprobs)} logprobs for {count} tokens"
        scored, prompt = len(output.prompt_logprobs), len(self.request.prompt)
        if count and self.wants_prompt_logprobs and scored != prompt - 1:
            return f"{scored} logprobs for a prompt of {prompt} tokens"
        return None

    def implied_finish(self) -> pb.Finish.ValueType:
        """Infers the finish reason when a worker was lost before it reported one."""
        if self.tokens and self.tokens[-1] in self.request.stop_token_ids:
            return pb.FINISH_STOP
        return pb.FINISH_LENGTH if len(self.tokens) >= self.max_tokens else pb.FINISH_NONE

    def to_submit(self) -> pb.Submit:
        """Builds the Submit for the remaining work, replaying generated tokens as prompt."""
        done = len(self.tokens)
        submit = pb.Submit(
            token_ids=[*self.request.prompt, *self.tokens],
            max_new_tokens=self.max_tokens - done,
            min_new_tokens=max(0, self.request.min_tokens - done),
            stop_token_ids=self.request.stop_token_ids,
            sampling=self.request.sampling,
            generated_tokens=done,
            cache_salt=self.request.cache_salt,
            adapter=self.request.adapter,
            logits_params=self.request.logits_params,
            traceparent=self.request.traceparent,
            share=self.share.to_wire(),
        )
        if done and submit.HasField("logits_params"):
            submit.logits_params.ClearField("prompt_logprobs")  # They came with the first token.
        return submit
