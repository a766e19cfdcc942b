"""From a checked request to the dispatcher's jobs, one for each choice."""

import asyncio
import secrets
from collections.abc import Sequence
from concurrent.futures import Executor

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.generation import Job
from disagg_router.http.schema import ChatRequest, CompletionRequest
from disagg_router.text.tokenizer import Tokenizer

# A body up to this size is tokenized in about a millisecond, and need not wait for a thread.
INLINE_BODY_BYTES = 2048


class JobBuilder:
    def __init__(self, tokenizer: Tokenizer, threads: Executor) -> None:
        self._tokenizer = tokenizer
        self._threads = threads

    async def build(
        self, body: CompletionRequest | ChatRequest, body_bytes: int, max_seq_len: int | None
    ) -> list[Job]:
        limit = max_seq_len or self._tokenizer.max_positions
        if body_bytes <= INLINE_BODY_BYTES:
            return self._build(body, limit)
        return await asyncio.wrap_future(self._threads.submit(self._build, body, limit))

    def _build(self, body: CompletionRequest | ChatRequest, max_seq_len: int) -> list[Job]:
        self._tokenizer.check_ids(body.stop_token_ids, "stop_token_ids")
        end_of_text = () if body.ignore_eos else self._tokenizer.end_of_text_ids
        stop_token_ids = tuple(sorted({*body.stop_token_ids, *end_of_text}))
        return [
            Job(prompt, body.token_limit, body.min_tokens, stop_token_ids, _sampling(body, choice))
            for prompt in self._encode(body, max_seq_len)
            for choice in range(body.n)
        ]

    def _encode(self, body: CompletionRequest | ChatRequest, limit: int) -> list[Sequence[int]]:
        if isinstance(body, ChatRequest):
            messages = [message.for_template() for message in body.messages]
            return [self._tokenizer.encode_chat(messages, limit)]
        return [self._tokenizer.encode_prompt(prompt, limit) for prompt in body.prompt]


def _sampling(body: CompletionRequest | ChatRequest, choice: int) -> pb.Sampling:
    # Drawn here and not by a worker, so that a replay on another worker draws the same tokens.
    seed = secrets.randbits(64) if body.seed is None else body.seed % (1 << 64)
    return pb.Sampling(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        seed=seed,
        choice=choice,
    )
