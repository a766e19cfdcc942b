"""The fields and response envelope that OpenAI's completions and chat routes share."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, TypeAlias

import orjson
from pydantic import Field

from disagg_api.errors import RequestError
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.protocols.base import (
    Affixes,
    Delta,
    GenerationRequest,
    ResponseContext,
    ResponseFormatter,
    Summary,
    Usage,
)
from disagg_router.protocols.common_fields import CommonFields, StopStrings, TokenCount
from disagg_router.protocols.messages import Json
from disagg_router.protocols.structured_outputs import Constrained
from disagg_router.validation import StrictModel, invalid

# JSON has no infinity. This is what OpenAI gives in its place.
LEAST_LOGPROB = -9999.0

# A token, and its entry. The first of a prompt has none.
Scored: TypeAlias = Iterable[tuple[int, pb.Logprobs | None]]


class LogprobFormatter:
    """Formats logprobs. `spelled` includes special tokens' bytes, and `shown` matches the text."""

    def __init__(
        self, spelled: Mapping[int, bytes], shown: Mapping[int, bytes], *, as_ids: bool = False
    ) -> None:
        self._spelled = spelled
        self._shown = shown
        self._as_ids = as_ids

    def for_chat(self, scored: Scored, top: int) -> dict[str, Any]:
        content = [
            self._described(token, entry.logprob)
            | {"top_logprobs": [self._described(*each) for each in _likeliest(entry, top)]}
            for token, entry in scored
            if entry is not None
        ]
        return {"content": content, "refusal": None}

    def for_completion(
        self, scored: Scored, top: int, offset: int, echoed: Iterable[bytes] = ()
    ) -> tuple[dict[str, Any], int]:
        """Returns the legacy logprobs object, and the text offset after these tokens.

        `echoed` has the text of the first tokens, where they are a prompt's.
        """
        pieces = iter(echoed)
        columns: dict[str, list[Any]] = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        for token, entry in scored:
            columns["tokens"].append(self._name(token))
            columns["text_offset"].append(offset)
            offset += sum(byte & 0xC0 != 0x80 for byte in next(pieces, self._shown[token]))
            columns["token_logprobs"].append(entry and _finite(entry.logprob))
            columns["top_logprobs"].append(entry and self._by_name(token, entry, top))
        return columns, offset

    def as_echoed(self, prompt: Iterable[int], text: str) -> Iterator[bytes]:
        """Yields each token's part of a text that starts with the prompt, as the client wrote it.

        That may spell out special tokens, and lacks the BOS and the space that a tokenizer adds.
        """
        data, at = text.encode(), 0
        for token in prompt:
            spelled = self._spelled[token]
            forms = (spelled, spelled.removeprefix(b" "))
            piece = next((each for each in forms if data.startswith(each, at)), self._shown[token])
            at += len(piece)
            yield piece

    def for_prompt(self, scored: Scored, top: int) -> list[dict[str, Any] | None]:
        return [
            None if entry is None else self._by_id(token, entry, top) for token, entry in scored
        ]

    def _by_name(self, token: int, entry: pb.Logprobs, top: int) -> dict[str, float]:
        named: dict[str, float] = {}
        # Where two tokens are spelled alike, the likelier one stays.
        for each, logprob in (*_likeliest(entry, top), (token, entry.logprob)):
            named.setdefault(self._name(each), _finite(logprob))
        return named

    def _by_id(self, token: int, entry: pb.Logprobs, top: int) -> dict[str, Any]:
        ranks = {each: rank for rank, each in enumerate(entry.top_token_ids, 1)}
        return {
            str(each): {
                "logprob": _finite(logprob),
                "rank": ranks.get(each),
                "decoded_token": self._name(each),
            }
            for each, logprob in ((token, entry.logprob), *_likeliest(entry, top))
        }

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = list(self._spelled[token])
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": spelling}

    def _name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        try:
            return self._spelled[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._spelled[token])


def scored_output(delta: Delta) -> Scored:
    return zip(delta.token_ids, delta.logprobs, strict=True)


def scored_prompt(delta: Delta) -> Scored:
    generation = delta.generation
    return zip(generation.request.prompt, (None, *generation.prompt_logprobs), strict=True)


def _likeliest(entry: pb.Logprobs, top: int) -> Iterator[tuple[int, float]]:
    return zip(entry.top_token_ids[:top], entry.top_logprobs, strict=False)


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
_DONE = b"data: [DONE]\n\n"
_PLACEHOLDER = "\0"

TopCount: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(StrictModel):
    ignored_fields: ClassVar[tuple[str, ...]] = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(Constrained, CommonFields):
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: StopStrings = []
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_stats: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def prompt_count(self) -> int:
        return 1

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def echoes(self) -> bool:
        return False

    def check_combinations(self) -> None:
        if self.token_limit == 0 and not self.echoes:
            name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
            raise invalid(name, "must be 1 or more, unless a completion has `echo`")
        if self.prompt_count * self.n > MAX_CHOICES:
            raise invalid("n", f"times the number of prompts must be at most {MAX_CHOICES}")
        super().check_combinations()


class OpenAIFormatter(ResponseFormatter):
    def __init__(
        self, body: OpenAIRequest, request: GenerationRequest, context: ResponseContext, kind: str
    ) -> None:
        super().__init__(request)
        options = body.stream_options
        self._top, self._prompt_top = request.logprobs, request.prompt_logprobs
        self._with_token_ids = body.return_token_ids
        self._reports_tokens = self._with_token_ids or self._top is not None
        self._include_usage = options.include_usage
        self._running_usage = context.usage if options.continuous_usage_stats else None
        self._stop_token_ids = frozenset(request.stop_token_ids)
        self._logprobs = LogprobFormatter(
            context.spelled_bytes, context.shown_bytes, as_ids=body.return_tokens_as_token_ids
        )
        created = int(time.time())
        self._head = {"id": context.id, "object": kind, "created": created, "model": context.model}

    def full_response(self, choices: Sequence[Delta], summary: Summary) -> bytes:
        return orjson.dumps(self._body(choices, summary.usage) | _stats(summary))

    def stream_start(self) -> bytes:
        return b""

    def stream_delta(self, delta: Delta) -> bytes:
        is_midway = delta.start and not delta.finish_reason
        has_output = delta.text or delta.reasoning or delta.tool_calls
        if is_midway and not (has_output or self._reports_tokens):
            return b""
        return sse(self._body((delta,), self._running_usage() if self._running_usage else None))

    def stream_end(self, summary: Summary) -> bytes:
        if self._include_usage or self.return_stats:
            return sse(self._body((), summary.usage) | _stats(summary)) + _DONE
        return _DONE

    def stream_error(self, error: RequestError) -> bytes:
        return sse(error.openai_body())

    @property
    def has_template(self) -> bool:
        return not (self._reports_tokens or self._running_usage)

    def template(self, delta: Delta) -> Affixes:
        blank = replace(
            delta, text=delta.text and _PLACEHOLDER, reasoning=delta.reasoning and _PLACEHOLDER
        )
        # The model's name, in the head, could be the placeholder too.
        head, key, choices = sse(self._body((blank,), None)).rpartition(b'"choices":')
        first, *others = choices.split(orjson.dumps(_PLACEHOLDER))
        return head + key + first, *others

    @abstractmethod
    def _add_output(self, choice: Json, delta: Delta) -> None:
        """Adds the route's own form of the text, and then `logprobs`."""

    def _body(self, deltas: Sequence[Delta], usage: Usage | None) -> Json:
        choices = [self._choice(delta) for delta in deltas]
        return {**self._head, "choices": choices, "usage": usage and _usage(usage)}

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.index}
        self._add_output(choice, delta)
        choice["finish_reason"] = delta.finish_reason
        if delta.finish_reason:
            cause = delta.stop_reason
            is_asked_for = isinstance(cause, str) or cause in self._stop_token_ids
            choice["stop_reason"] = cause if is_asked_for else None
        if self._with_token_ids:
            choice["token_ids"] = delta.token_ids
        if self._prompt_top is not None and delta.start == 0:
            scored = scored_prompt(delta)
            choice["prompt_logprobs"] = self._logprobs.for_prompt(scored, self._prompt_top)
        return choice


def sse(payload: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(payload)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _stats(summary: Summary) -> Json:
    return {} if summary.stats is None else {"stats": summary.stats}
