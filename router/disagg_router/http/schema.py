"""The bodies of the two generating routes, and the words for each way that one can be wrong."""

import codecs
import difflib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

import orjson
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from disagg_api.errors import Code, RequestError
from disagg_api.spec import MAX_TOKENS

MAX_CHOICES = 128
MAX_MESSAGES = 4096
MAX_CONTENT_PARTS = 1024
MAX_STOP_STRINGS = 32
MAX_STOP_CHARS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_QUOTED_CHARS = 80
# Beyond those of one prompt of token ids that fills the context.
MAX_JSON_VALUES = 1 << 18

Neutral: TypeAlias = Mapping[str, tuple[object, ...]]
TokenId: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 32)]
TokenLimit: TypeAlias = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


def quoted(text: str) -> str:
    """A client's words, short enough to repeat in an error."""
    return repr(text[:MAX_QUOTED_CHARS])


class Strict(BaseModel):
    """A JSON object in which null means absent, and nothing is ignored in silence."""

    model_config = ConfigDict(strict=True, frozen=True)

    # Fields that are not implemented, each with the values at which it changes nothing.
    neutral: ClassVar[Neutral] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, data: object) -> object:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        known = cls.model_fields
        for name, value in data.items():
            if name not in known:
                cls._check_other_field(name, value)
        return {name: value for name, value in data.items() if name in known and value is not None}

    @classmethod
    def _check_other_field(cls, name: str, value: object) -> None:
        name = name[:MAX_QUOTED_CHARS]
        if name not in cls.neutral:
            nearest = difflib.get_close_matches(name, [*cls.model_fields, *cls.neutral], n=1)
            problem = "unknown field; " + (
                f"did you mean {nearest[0]}?" if nearest else "remove it"
            )
        elif value is None or any(_same(value, allowed) for allowed in cls.neutral[name]):
            return
        else:
            allowed = orjson.dumps(next(iter(cls.neutral[name]), None)).decode()
            problem = f"not supported by this server; remove it or set it to {allowed}"
        raise PydanticCustomError("field", "{problem}", {"problem": problem, "field": name})


def _same(left: object, right: object) -> bool:
    return left == right and isinstance(left, bool) == isinstance(right, bool)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class StreamOptions(Strict):
    neutral: ClassVar[Neutral] = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Strict):
    """What both routes take."""

    neutral: ClassVar[Neutral] = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "length_penalty": (1,),
        "min_p": (0,),
        "logit_bias": ({},),
        "best_of": (1,),
        "use_beam_search": (False,),
        "echo": (False,),
        "logprobs": (False,),
        "response_format": ({"type": "text"},),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
        "spaces_between_special_tokens": (True,),
        "priority": (0,),
        **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "allowed_token_ids"), ()),
        **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex"), ()),
        **dict.fromkeys(("guided_choice", "guided_grammar", "cache_salt"), ()),
        "bad_words": ([],),
    }

    model: str | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    min_tokens: int = Field(0, ge=0, le=MAX_TOKENS)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=1 << 31)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]],
        Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
        BeforeValidator(_listed),
    ] = []
    stop_token_ids: list[TokenId] = Field([], max_length=MAX_STOP_TOKEN_IDS, fail_fast=True)
    ignore_eos: bool = False
    return_token_ids: bool = False
    return_stats: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # A label for the caller's own use, as at OpenAI.
    user: str | None = None

    @property
    def prompt_count(self) -> int:
        return 1

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def check_combinations(self) -> None:
        limit = self.token_limit
        if self.max_tokens not in (None, limit):
            raise _invalid("max_tokens", "differs from max_completion_tokens; send only one")
        if limit is not None and self.min_tokens > limit:
            raise _invalid("min_tokens", f"is more than max_tokens, {limit}; lower it")
        if self.prompt_count * self.n > MAX_CHOICES:
            raise _invalid("n", f"times the number of prompts must be at most {MAX_CHOICES}")


def _as_prompts(value: object) -> object:
    is_one = not isinstance(value, list) or not value or not isinstance(value[0], str | list)
    return [value] if is_one else value


def _prompt_kind(value: object) -> str | None:
    if isinstance(value, str):
        return "<text>"
    return "<ids>" if isinstance(value, list) else None


Prompt: TypeAlias = Annotated[
    Annotated[str, Field(min_length=1), Tag("<text>")]
    | Annotated[list[TokenId], Field(min_length=1, fail_fast=True), Tag("<ids>")],
    Discriminator(
        _prompt_kind,
        custom_error_type="prompt",
        custom_error_message="must be a string, a list of token ids, or a list of either",
    ),
]


class CompletionRequest(GenerationRequest):
    neutral: ClassVar[Neutral] = {
        **GenerationRequest.neutral,
        "suffix": ("",),
        "add_special_tokens": (True,),
    }

    prompt: Annotated[
        list[Prompt], Field(max_length=MAX_CHOICES, fail_fast=True), BeforeValidator(_as_prompts)
    ]

    @property
    def prompt_count(self) -> int:
        return len(self.prompt)

    @property
    def token_limit(self) -> int:
        """OpenAI's default for this route is 16."""
        return super().token_limit or max(16, self.min_tokens)


def _as_text(content: object) -> object:
    if not isinstance(content, list):
        return content
    if len(content) > MAX_CONTENT_PARTS:
        raise ValueError(f"must have at most {MAX_CONTENT_PARTS} parts")
    for part in content:
        match part:
            case {"type": "text", "text": str()} if len(part) == 2:
                pass
            case {"type": str(kind)} if kind != "text":
                raise ValueError(
                    f"{quoted(kind)} parts are not supported by this server, only text"
                )
            case _:
                raise ValueError('each part must be {"type": "text", "text": "..."}')
    return "\n".join(part["text"] for part in content)


class Message(Strict):
    # Clients send a reply's own message back, with all of its empty fields.
    neutral: ClassVar[Neutral] = {
        "tool_calls": ([],),
        "annotations": ([],),
        **dict.fromkeys(("tool_call_id", "function_call", "refusal", "audio"), ()),
        **dict.fromkeys(("parsed", "reasoning", "reasoning_content"), ()),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_as_text)]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        # `developer` is OpenAI's newer name for `system`, and few templates know it.
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class ChatRequest(GenerationRequest):
    neutral: ClassVar[Neutral] = {
        **GenerationRequest.neutral,
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "store": (False,),
        "metadata": ({},),
        "service_tier": ("auto", "default"),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "add_special_tokens": (False,),
        "chat_template_kwargs": ({},),
        **dict.fromkeys(("audio", "prediction", "reasoning_effort", "verbosity"), ()),
        **dict.fromkeys(("web_search_options", "prompt_cache_key", "safety_identifier"), ()),
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)


Body = TypeVar("Body", bound=GenerationRequest)


def check_complexity(raw: bytearray, max_seq_len: int) -> None:
    """Parsing holds the GIL for a time that grows with the number of values, not of bytes."""
    limit = MAX_JSON_VALUES + max_seq_len
    if len(raw) > limit and sum(map(raw.count, b",[{")) > limit:
        raise RequestError(
            Code.BODY_TOO_LARGE,
            f"the body has more than {limit} commas and opening brackets; send fewer or shorter "
            f"prompts (the maximum context length is {max_seq_len} tokens)",
        )


def parse(kind: type[Body], raw: bytearray) -> Body:
    try:
        # orjson refuses NaN, lone surrogates, bad UTF-8 and deep nesting.
        body = kind.model_validate(orjson.loads(raw.removeprefix(codecs.BOM_UTF8)))
    except orjson.JSONDecodeError as error:
        raise RequestError(Code.INVALID_REQUEST, f"the body is not valid JSON: {error}") from None
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False)[0]) from None
    body.check_combinations()
    return body


def _explain(error: ErrorDetails) -> RequestError:
    context: dict[str, Any] = error.get("ctx", {})
    steps = [step for step in error["loc"] if step not in ("<text>", "<ids>")]
    if error["type"] == "field":
        steps.append(context["field"])
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).removeprefix(".")
    problem = str(context.get("error", error["msg"]))
    if not path:
        return RequestError(Code.INVALID_REQUEST, f"the body: {problem}")
    # A single prompt was wrapped in a list, so an index would mislead.
    param = "prompt" if steps[0] == "prompt" else path
    return _invalid(param, problem[0].lower() + problem[1:])


def _invalid(param: str, problem: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{param}: {problem}", param)
