"""The JSON of replies, chunks and errors, in OpenAI's shapes."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import orjson

from disagg_api.errors import RequestError
from disagg_router.http.answer import Delta

Json: TypeAlias = dict[str, Any]

DONE_EVENT = b"data: [DONE]\n\n"


def error_body(error: RequestError) -> Json:
    return {
        "error": {
            "message": error.message,
            "type": error.code.meaning.openai_type,
            "param": error.param,
            "code": error.code.value,
        }
    }


def event(payload: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(payload)


class Reply:
    """Formats one request's answer."""

    def __init__(
        self,
        reply_id: str,
        model: str,
        *,
        chat: bool,
        stream: bool,
        with_token_ids: bool,
        stats: Callable[[], Json] | None,
    ) -> None:
        self._stats = stats
        self.has_stats = stats is not None
        self._chat = chat
        self._stream = stream
        self._with_token_ids = with_token_ids
        chat_object = "chat.completion.chunk" if stream else "chat.completion"
        self._head = {
            "id": reply_id,
            "object": chat_object if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def body(self, deltas: Sequence[Delta], usage: Json | None) -> Json:
        return {**self._head, "choices": [self._choice(d) for d in deltas], "usage": usage}

    def last(self, deltas: Sequence[Delta], usage: Json) -> Json:
        """A whole reply, or the chunk that sums up a stream."""
        return self.body(deltas, usage) | ({"stats": self._stats()} if self._stats else {})

    def says_something(self, delta: Delta) -> bool:
        return bool(delta.text or delta.finish_reason or delta.is_first or self._with_token_ids)

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.choice}
        if not self._chat:
            choice["text"] = delta.text
        elif delta.is_first:
            message = {"role": "assistant", "content": delta.text}
            choice["delta" if self._stream else "message"] = message
        else:
            choice["delta"] = {"content": delta.text}
        choice["logprobs"] = None
        choice["finish_reason"] = delta.finish_reason
        if self._with_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice
