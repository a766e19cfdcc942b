"""The scheduler's limits, its chunked prefill policies, and the validation of each request."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from disagg_api.errors import Code, RequestError
from disagg_api.sizes import ceil_div
from disagg_worker.core.kv_layout import FULL_ATTENTION, AttentionWindow, window_blocks
from disagg_worker.core.request import GenerationParams, Request
from disagg_worker.core.sequence import LogitsParams, SamplingParams

Chunking: TypeAlias = Callable[[Sequence[int], int], list[int]]


def first_come(wants: Sequence[int], budget: int) -> list[int]:
    grants = []
    for want in wants:
        grants.append(min(want, budget))
        budget -= grants[-1]
    return grants


def equal_share(wants: Sequence[int], budget: int) -> list[int]:
    """Splits the budget max-min fairly: what a short prompt leaves goes to the longer ones."""
    grants = [0] * len(wants)
    unfilled = len(wants)
    for index in sorted(range(len(wants)), key=wants.__getitem__):
        if wants[index] > budget // unfilled:
            break
        grants[index] = wants[index]
        budget -= wants[index]
        unfilled -= 1
    for index, want in enumerate(wants):
        if grants[index] < want:
            grants[index] = ceil_div(budget, unfilled)
            budget -= grants[index]
            unfilled -= 1
    return grants


CHUNKING: dict[str, Chunking] = {"firstCome": first_come, "equalShare": equal_share}


MAX_STOP_TOKENS = 512
MAX_TOP_LOGPROBS = 20
# Entries for the whole prompt, bounded because they go to the router in one message.
MAX_PROMPT_LOGPROBS = 1 << 20
MAX_LOGIT_BIASES = 1024
MAX_BAD_WORDS = 256
MAX_BAD_WORD_TOKENS = 16
MAX_ALLOWED_TOKENS = 1 << 14
MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_SALT_BYTES = 64
MAX_TRACEPARENT_CHARACTERS = 512


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    # Per cache group, on each DP rank.
    block_counts: tuple[int, ...]
    attention_windows: tuple[AttentionWindow, ...] = (FULL_ATTENTION,)
    dp_size: int = 1
    # Blocks in the offload pool behind each of those pools.
    host_blocks: int = 0
    block_tokens: int
    vocab_size: int
    max_seq_len: int
    max_batch_size: int
    max_batch_tokens: int
    # Concurrent hand-offs, each counted until it has a batch slot.
    max_transfers: int = 32
    # Tokens with logits in one step.
    max_outputs: int
    # Routers have their own queues. This bounds what several of them can pile up here.
    max_waiting: int = 1024
    prefix_reuse: bool = True
    # Reserve blocks for a request's whole answer, so that it never has to be preempted.
    reserve: bool = False
    chunking: Chunking = first_come
    # Plan and launch a step while the one before it still runs.
    overlap: bool = False
    # Steps shrink to take no longer than this, so that a long prompt never looks like a stall.
    step_target_s: float = math.inf
    # The target for steps with running streams. None is a multiple of their time with no prompt.
    time_between_tokens_s: float | None = None
    draft_tokens: int = 0
    # N-gram lookup needs a step's tokens on the host, so the next step cannot carry its drafts.
    drafts_on_host: bool = False
    # Drafts fill a step up to this many tokens. Beyond it, a draft costs as much as it could save.
    max_spec_tokens: int = 512
    # A step of up to about this many tokens hardly raises inter-token latency.
    interactive_tokens: int = 512
    # A draft head's KV at one position depends on the token at the next.
    looks_ahead: bool = False
    batch_gate: int | None = None
    # Recompute each token on the role that first did. Where kernels are batch-invariant, a migrated
    # or preempted answer then stays the same.
    replays_answers: bool = False
    # If not, a prompt's tokens may change the answer by being computed on decode.
    roles_round_alike: bool = True
    adapter_slots: int = 0

    def __post_init__(self) -> None:
        # Any request can finish alone, which is why no pool can deadlock.
        for attention_window, count in zip(self.attention_windows, self.block_counts, strict=True):
            assert self.blocks_to_finish(attention_window) <= count

    def blocks_to_finish(self, attention_window: AttentionWindow) -> int:
        """Returns the fewest blocks with which the longest sequence can advance, token by token."""
        size = self.block_tokens
        whole = ceil_div(self.max_seq_len, size)
        if attention_window.window is None:
            return whole
        return min(whole, window_blocks(attention_window, size, step_tokens=1, draft_tokens=0))

    def check(self, request: Request) -> None:
        """Validates a request. Routers do too, but a peer's input must never reach a kernel
        unchecked."""
        tokens, params = request.tokens, request.params
        if not tokens:
            raise RequestError(Code.INVALID_REQUEST, "the prompt has no tokens", "prompt")
        self._check_ids(tokens, "prompt")
        self._check_ids([request.next_token], "prompt")
        _check_size(len(request.salt), MAX_SALT_BYTES, "cache_salt", "bytes")
        _check_size(len(request.share.client), MAX_SALT_BYTES, "share", "bytes")
        size = len(request.traceparent)
        _check_size(size, MAX_TRACEPARENT_CHARACTERS, "traceparent", "characters")
        length = len(tokens) if params is None else params.max_length
        if length > self.max_seq_len:
            raise RequestError(
                Code.CONTEXT_LENGTH_EXCEEDED,
                f"the request needs {length} tokens and this worker takes {self.max_seq_len}. "
                "Shorten it, or raise engine.maxSeqLen and engine.kvCache.maxTokens",
                "prompt",
            )
        if params is not None:
            self._check_generation(params, len(tokens))

    def _check_generation(self, params: GenerationParams, length: int) -> None:
        _require(params.max_length > length, "max_tokens", "1 or more")
        _require(params.generated_tokens < length, "generated_tokens", "fewer than all the tokens")
        _check_size(len(params.stop_tokens), MAX_STOP_TOKENS, "stop_token_ids", "entries")
        self._check_ids(params.stop_tokens, "stop_token_ids")
        _check_sampling(params.sampling)
        if params.logits_params is not None:
            _check_logits_params(params.logits_params)
            _check_logprobs(params.logits_params, length - params.generated_tokens)
            self._check_ids(params.logits_params.logit_bias, "logit_bias")
            self._check_ids(params.logits_params.allowed_token_ids, "allowed_token_ids")
            for word in params.logits_params.bad_words:
                self._check_ids(word, "bad_words")

    def _check_ids(self, ids: Collection[int], param: str) -> None:
        if (highest := max(ids, default=0)) >= self.vocab_size:
            raise RequestError(
                Code.INVALID_REQUEST,
                f"{param} has token id {highest}, but the model's ids end at {self.vocab_size - 1}",
                param,
            )


def _check_sampling(sampling: SamplingParams) -> None:
    _require(0 <= sampling.temperature < math.inf, "temperature", "0 or more")
    _require(0 < sampling.top_p <= 1, "top_p", "above 0 and at most 1")


def _check_logits_params(logits_params: LogitsParams) -> None:
    _require(0 <= logits_params.min_p <= 1, "min_p", "from 0 to 1")
    _require(abs(logits_params.presence_penalty) <= 2, "presence_penalty", "from -2 to 2")
    _require(abs(logits_params.frequency_penalty) <= 2, "frequency_penalty", "from -2 to 2")
    _require(
        0.01 <= logits_params.repetition_penalty <= 100, "repetition_penalty", "from 0.01 to 100"
    )
    biases = logits_params.logit_bias.values()
    _check_size(len(biases), MAX_LOGIT_BIASES, "logit_bias", "entries")
    _require(all(abs(bias) <= 100 for bias in biases), "logit_bias", "from -100 to 100")
    allowed, words = logits_params.allowed_token_ids, logits_params.bad_words
    _check_size(len(allowed), MAX_ALLOWED_TOKENS, "allowed_token_ids", "entries")
    _check_size(len(words), MAX_BAD_WORDS, "bad_words", "entries")
    fit = all(0 < len(word) <= MAX_BAD_WORD_TOKENS for word in words)
    _require(fit, "bad_words", f"of 1 to {MAX_BAD_WORD_TOKENS} tokens each")
    if logits_params.grammar is not None:
        _check_size(
            len(logits_params.grammar.text), MAX_GRAMMAR_CHARACTERS, "grammar", "characters"
        )


def _check_logprobs(logits_params: LogitsParams, prompt_length: int) -> None:
    _check_size(
        logits_params.logprobs or 0, MAX_TOP_LOGPROBS, "logprobs", "tokens for each position"
    )
    if (top := logits_params.prompt_logprobs) is not None:
        _check_size(top, MAX_TOP_LOGPROBS, "prompt_logprobs", "tokens for each position")
        entries = prompt_length * (1 + top)
        _check_size(entries, MAX_PROMPT_LOGPROBS, "prompt_logprobs", "entries in all")


def _require(holds: bool, param: str, what: str) -> None:
    if not holds:
        raise RequestError(Code.INVALID_REQUEST, f"{param} must be {what}", param)


def _check_size(size: int, most: int, param: str, unit: str) -> None:
    if size > most:
        raise RequestError(Code.INVALID_REQUEST, f"{param} may have at most {most} {unit}", param)
