"""The JSON of replies and chunks, in OpenAI's shapes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import orjson

from disagg_router.http.choice import Delta
from disagg_router.http.client_io import Affixes, ResponseWriter
from disagg_router.http.relay import Sink
from disagg_router.processing.input_processor import Body
from disagg_router.protocols.openai import ChatCompletionRequest
from disagg_router.protocols.openai_logprobs import LogprobFormatter, Scored, scored_prompt
from disagg_router.telemetry.meter import RequestMeter

Json: TypeAlias = dict[str, Any]

DONE_EVENT = b"data: [DONE]\n\n"
_PLACEHOLDER = "\0"
_ASSISTANT = {"role": "assistant", "refusal": None}


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(payload)


class ResponseFormatter:
    """Formats one request's answer. It keeps the body's options, and none of its text."""

    def __init__(
        self,
        body: Body,
        model: str,
        meter: RequestMeter,
        logprobs: LogprobFormatter,
        usage: Callable[[], Json],
    ):
        self._chat = chat = isinstance(body, ChatCompletionRequest)
        self.stream = body.stream_options if body.stream else None
        self.has_stats = body.return_stats
        self._with_token_ids = body.return_token_ids
        self._top, self._prompt_top = body.top_count, body.prompt_logprobs
        self._echoes = body.echoes
        self._tells_tokens = self._with_token_ids or self._top is not None
        self._usage = usage if body.stream_options.continuous_usage_stats else None
        self._opened_choices = body.n if chat and body.stream and body.n > 1 else 0
        self._stop_token_ids = frozenset(body.stop_token_ids)
        self._meter = meter
        self._logprobs = logprobs
        self._text_offsets: dict[int, int] = {}
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": meter.id,
            "object": chat_object if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    @property
    def has_logprobs(self) -> bool:
        return self._top is not None or self._prompt_top is not None

    @property
    def logprobs_per_token(self) -> int:
        return 0 if self._top is None else 1 + self._top

    def body(self, deltas: Sequence[Delta], usage: Json | None) -> Json:
        return {**self._head, "choices": [self._choice(d) for d in deltas], "usage": usage}

    def stats(self) -> Json:
        """What a whole reply has besides, as does the chunk that sums up a stream."""
        return {"stats": self._meter.stats()} if self.has_stats else {}

    def opening(self) -> bytes:
        """OpenAI's client numbers choices as they first appear, and ours start in any order."""
        empty: Json = {"delta": _ASSISTANT, "logprobs": None, "finish_reason": None}
        if self._with_token_ids:
            empty["token_ids"] = []
        return b"".join(
            event({**self._head, "choices": [{"index": index, **empty}], "usage": None})
            for index in range(self._opened_choices)
        )

    def chunk(self, delta: Delta) -> bytes:
        """Its event, or nothing if there is nothing to tell."""
        is_midway = delta.start and not delta.finish_reason
        if is_midway and not (delta.text or delta.reasoning or self._tells_tokens):
            return b""
        return event(self.body((delta,), self._usage() if self._usage else None))

    def outlet(self, sender: ResponseWriter) -> Sink | None:
        """None with logprobs, since they may be too many to write without a thread."""
        if self.has_logprobs:
            return None
        return Sink(self.chunk, sender, None if self._tells_tokens or self._usage else self._around)

    def _around(self, delta: Delta) -> Affixes:
        """The bytes before and after the text, which are the same in every such chunk."""
        blank = replace(
            delta, text=delta.text and _PLACEHOLDER, reasoning=delta.reasoning and _PLACEHOLDER
        )
        before, _, after = event(self.body((blank,), None)).rpartition(orjson.dumps(_PLACEHOLDER))
        return before, after

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.choice.index}
        if self._chat:
            choice["delta" if self.stream else "message"] = self._message(delta)
        else:
            choice["text"] = delta.text
        choice["logprobs"] = None if self._top is None else self._scores(delta, self._top)
        choice["finish_reason"] = delta.finish_reason
        if delta.finish_reason:
            cause = delta.choice.detokenizer.stopped_by
            is_asked_for = isinstance(cause, str) or cause in self._stop_token_ids
            choice["stop_reason"] = cause if is_asked_for else None
        if self._with_token_ids:
            choice["token_ids"] = delta.token_ids
        if self._prompt_top is not None and delta.start == 0:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(_prompt(delta), self._prompt_top)
        return choice

    def _message(self, delta: Delta) -> Json:
        message: Json = {} if delta.start or self._opened_choices else dict(_ASSISTANT)
        message["content"] = delta.text or (None if delta.calls or delta.reasoning else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [
                ({"index": index} if self.stream else {})
                | {"id": id_, "type": "function", "function": {"name": name, "arguments": text}}
                for index, (name, text, id_) in enumerate(delta.calls)
            ]
        return message

    def _scores(self, delta: Delta, top: int) -> Json:
        entries, index = delta.choice.generation.logprobs, delta.choice.index
        scored: Scored = zip(delta.token_ids, entries[delta.start : delta.end], strict=True)
        if self._chat:
            return self._logprobs.for_chat(scored, top)
        if self._echoes and delta.start == 0:
            scored = (*_prompt(delta), *scored)
        offset = self._text_offsets.get(index, 0)
        scores, self._text_offsets[index] = self._logprobs.for_completion(scored, top, offset)
        return scores


def _prompt(delta: Delta) -> Scored:
    generation = delta.choice.generation
    return scored_prompt(generation.request.prompt, generation.prompt_logprobs)
