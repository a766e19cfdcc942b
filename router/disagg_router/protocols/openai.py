"""The fields and response envelope that OpenAI's completions and chat routes share."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, TypeAlias

import orjson
from pydantic import BeforeValidator, Field

from disagg_api.errors import RequestError
from disagg_api.spec import MAX_TOKENS
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.protocols.base import (
    Affixes,
    Delta,
    GenerationRequest,
    RequestBody,
    ResponseContext,
    ResponseFormatter,
    SamplingParams,
    Summary,
    Usage,
)
from disagg_router.protocols.messages import Json
from disagg_router.protocols.structured_outputs import Constrained
from disagg_router.validation import NoOpValues, StrictModel, invalid

# JSON has no infinity. This is what OpenAI gives in its place.
LEAST_LOGPROB = -9999.0

# A token, and its entry. The first of a prompt has none.
Scored: TypeAlias = Iterable[tuple[int, pb.Logprobs | None]]


class LogprobFormatter:
    """Formats logprobs. `spelled` includes special tokens' bytes, and `shown` matches the text."""

    def __init__(self, spelled: Mapping[int, bytes], shown: Mapping[int, bytes]) -> None:
        self._spelled = spelled
        self._shown = shown

    def for_chat(self, scored: Scored, top: int) -> dict[str, Any]:
        content = [
            self._described(token, entry.logprob)
            | {"top_logprobs": [self._described(*each) for each in _likeliest(entry, top)]}
            for token, entry in scored
            if entry is not None
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, scored: Scored, top: int, offset: int) -> tuple[dict[str, Any], int]:
        """Returns the legacy logprobs object, and the text offset after these tokens."""
        columns: dict[str, list[Any]] = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        for token, entry in scored:
            columns["tokens"].append(self._name(token))
            columns["text_offset"].append(offset)
            offset += sum(byte & 0xC0 != 0x80 for byte in self._shown[token])
            columns["token_logprobs"].append(entry and _finite(entry.logprob))
            columns["top_logprobs"].append(entry and self._by_name(token, entry, top))
        return columns, offset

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
MAX_STOP_STRINGS = 32
MAX_STOP_CHARS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_BAD_WORDS = 128
MAX_ALLOWED_TOKEN_IDS = 1 << 14
_DONE = b"data: [DONE]\n\n"
_PLACEHOLDER = "\0"

TokenId: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 32)]
TokenCount: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
TopCount: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
LogitBias: TypeAlias = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class StreamOptions(StrictModel):
    no_op_values: ClassVar[NoOpValues] = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(Constrained, RequestBody):
    no_op_values: ClassVar[NoOpValues] = {
        "length_penalty": (1,),
        "best_of": (1,),
        "use_beam_search": (False,),
        "early_stopping": (False,),
        "top_p_min": (0,),
        "spaces_between_special_tokens": (True,),
        **dict.fromkeys(("lora_request", "disaggregated_params"), ()),
    }

    model: str | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: int = Field(0, ge=0, le=MAX_TOKENS)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: LogitBias = Field({}, max_length=MAX_LOGIT_BIASES)
    bad_words: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]] = Field(
        [], max_length=MAX_BAD_WORDS, fail_fast=True
    )
    allowed_token_ids: list[TokenId] = Field(
        [], min_length=1, max_length=MAX_ALLOWED_TOKEN_IDS, fail_fast=True
    )
    prompt_logprobs: TopCount | None = None
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]],
        Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
        BeforeValidator(_listed),
    ] = []
    stop_token_ids: list[TokenId] = Field([], max_length=MAX_STOP_TOKEN_IDS, fail_fast=True)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=1, le=MAX_TOKENS)] | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    return_token_ids: bool = False
    return_stats: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Lower is sooner, as in vLLM.
    priority: int = Field(0, ge=-(1 << 63), lt=1 << 63)
    # Without API keys, it tells clients apart.
    user: str | None = None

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
        limit = self.token_limit
        if self.max_tokens not in (None, limit):
            raise invalid("max_tokens", "differs from max_completion_tokens; send only one")
        if limit == 0 and not self.echoes:
            name = "max_completion_tokens" if self.max_tokens is None else "max_tokens"
            raise invalid(name, "must be 1 or more, unless a completion has `echo`")
        if limit is not None and self.min_tokens > limit:
            raise invalid("min_tokens", f"is more than max_tokens, {limit}; lower it")
        if self.prompt_count * self.n > MAX_CHOICES:
            raise invalid("n", f"times the number of prompts must be at most {MAX_CHOICES}")
        match [name for name, _ in self.constraints()]:
            case [first, second, *_]:
                raise invalid(second, f"{first} already constrains the answer; send only one")
            case [name] if self.ignore_eos or self.min_tokens:
                other = "ignore_eos" if self.ignore_eos else "min_tokens"
                raise invalid(other, f"{name} decides where the answer ends; send only one")

    def _request_with(self, **own_fields: Any) -> GenerationRequest:
        """Adds the shared fields. Those that are named as in the neutral request carry over."""
        shared = {name: getattr(self, name) for name in _SHARED_FIELDS}
        given = self.model_fields_set.intersection(SamplingParams._fields)
        converted: dict[str, Any] = {
            "max_tokens": self.token_limit,
            "sampling": {name: getattr(self, name) for name in given},
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "constraint": next(iter(self.constraints()), None),
        }
        return GenerationRequest(**shared | converted | own_fields)


_SHARED_FIELDS = OpenAIRequest.model_fields.keys() & GenerationRequest.__dataclass_fields__.keys()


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
        self._logprobs = LogprobFormatter(context.spelled_bytes, context.shown_bytes)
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
        before, _, after = sse(self._body((blank,), None)).rpartition(orjson.dumps(_PLACEHOLDER))
        return before, after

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
