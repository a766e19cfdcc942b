"""What one worker can take, and the check that every request passes on its way in."""

import math
from dataclasses import dataclass

from disagg_api.errors import Code, RequestError
from disagg_worker.core.chunking import Chunking, first_come
from disagg_worker.core.plan import Sampling
from disagg_worker.core.request import Request

MAX_STOP_TOKENS = 512


@dataclass(frozen=True, slots=True)
class Limits:
    block_count: int
    block_tokens: int
    vocab_size: int
    max_seq_len: int
    max_batch_size: int
    max_batch_tokens: int
    # Routers queue for themselves. This bounds what several of them can pile up here.
    max_waiting: int = 1024
    prefix_reuse: bool = True
    # Reserve blocks for a request's whole answer, so that it never has to be preempted.
    reserve: bool = False
    chunking: Chunking = first_come
    # Plan and launch a step while the one before it still runs.
    overlap: bool = False
    # Steps shrink to take no longer than this, so that a long prompt never looks like a stall.
    step_target_s: float = math.inf

    def __post_init__(self) -> None:
        # The oldest request can always finish alone, which is why the pool cannot deadlock.
        assert self.max_seq_len <= self.block_count * self.block_tokens

    def check(self, request: Request) -> None:
        """Routers check all this too, but a peer's input must never reach a kernel on trust."""
        tokens, wanted = request.tokens, request.generation
        if not tokens:
            raise RequestError(Code.INVALID_REQUEST, "the prompt has no tokens", "prompt")
        self._check_ids(tokens, "prompt")
        length = len(tokens) if wanted is None else wanted.max_length
        if length > self.max_seq_len:
            raise RequestError(
                Code.CONTEXT_LENGTH_EXCEEDED,
                f"the request needs {length} tokens and this worker takes {self.max_seq_len}. "
                "Shorten it, or raise engine.maxSeqLen and engine.kvCache.maxTokens",
                "prompt",
            )
        if wanted is None:
            return
        if wanted.max_length <= len(tokens):
            raise RequestError(Code.INVALID_REQUEST, "max_tokens must be 1 or more", "max_tokens")
        if len(wanted.stop_tokens) > MAX_STOP_TOKENS:
            message = f"stop_token_ids may have at most {MAX_STOP_TOKENS} entries"
            raise RequestError(Code.INVALID_REQUEST, message, "stop_token_ids")
        self._check_ids(list(wanted.stop_tokens), "stop_token_ids")
        _check_sampling(wanted.sampling)

    def _check_ids(self, ids: list[int], param: str) -> None:
        if (highest := max(ids, default=0)) >= self.vocab_size:
            raise RequestError(
                Code.INVALID_REQUEST,
                f"{param} has token id {highest}, but the model's ids end at {self.vocab_size - 1}",
                param,
            )


def _check_sampling(sampling: Sampling) -> None:
    if not 0 <= sampling.temperature < math.inf:
        raise RequestError(Code.INVALID_REQUEST, "temperature must be 0 or more", "temperature")
    if not 0 < sampling.top_p <= 1:
        raise RequestError(Code.INVALID_REQUEST, "top_p must be above 0 and at most 1", "top_p")
