"""Settles the limits that a request leaves to the context length."""

from dataclasses import replace

from disagg_router.processing.input_processor import ProcessedRequest
from disagg_router.protocols.base import GenerationRequest


def with_truncation(request: GenerationRequest, max_seq_len: int) -> GenerationRequest:
    """Turns a `truncate_prompt_tokens` of -1 into the most that leaves room for the answer."""
    if request.truncate_prompt_tokens != -1:
        return request
    room = max_seq_len - max(request.max_tokens or 0, request.min_tokens, 1)
    return replace(request, truncate_prompt_tokens=max(room, 1))


def within_context(processed: ProcessedRequest) -> ProcessedRequest:
    """Lets an answer run to the end of the context, where `max_tokens` would pass it. The context
    may not be known until a worker has started."""
    fitted = [replace(each, stops_at_context=True) for each in processed.engine_requests]
    return replace(processed, engine_requests=fitted)
