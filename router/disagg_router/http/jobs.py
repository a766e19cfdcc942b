"""From a checked request to the dispatcher's jobs, one for each choice."""

import secrets

from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.generation import Job
from disagg_router.http.schema import ChatRequest, CompletionRequest
from disagg_router.text.tokenizer import Tokenizer


def build_jobs(
    body: CompletionRequest | ChatRequest, tokenizer: Tokenizer, max_seq_len: int, traceparent: str
) -> list[Job]:
    tokenizer.check_ids(body.stop_token_ids, "stop_token_ids")
    end_of_text = () if body.ignore_eos else tokenizer.end_of_text_ids
    stop_token_ids = tuple(sorted({*body.stop_token_ids, *end_of_text}))
    if isinstance(body, ChatRequest):
        messages = [message.for_template() for message in body.messages]
        prompts = [tokenizer.encode_chat(messages, max_seq_len)]
    else:
        prompts = [tokenizer.encode_prompt(prompt, max_seq_len) for prompt in body.prompt]
    return [
        Job(
            prompt,
            body.token_limit,
            body.min_tokens,
            stop_token_ids,
            _sampling(body, choice),
            traceparent=traceparent,
        )
        for prompt in prompts
        for choice in range(body.n)
    ]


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
