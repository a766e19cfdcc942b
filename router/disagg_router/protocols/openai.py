"""The body of each route."""

from typing import Annotated, ClassVar, TypeAlias

from pydantic import BeforeValidator, Discriminator, Field, Tag

from disagg_api.spec import MAX_TOKENS
from disagg_router.grammar.spec import GrammarSpec, calls_schema
from disagg_router.protocols.messages import Chat, NamedTool, ToolChoice
from disagg_router.protocols.structured_outputs import Constrained, json_source
from disagg_router.validation import NoOpValues, StrictModel, invalid

MAX_CHOICES = 128
MAX_STOP_STRINGS = 32
MAX_STOP_CHARS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024

TokenId: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 32)]
TokenCount: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
TopCount: TypeAlias = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
LogitBias: TypeAlias = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _false_as_none(value: object) -> object:
    return None if value is False else value


class StreamOptions(StrictModel):
    no_op_values: ClassVar[NoOpValues] = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(Constrained):
    """What both generating routes take."""

    no_op_values: ClassVar[NoOpValues] = {
        "length_penalty": (1,),
        "best_of": (1,),
        "use_beam_search": (False,),
        "early_stopping": (False,),
        "top_p_min": (0,),
        "spaces_between_special_tokens": (True,),
        "bad_words": ([],),
        **dict.fromkeys(("allowed_token_ids", "lora_request", "disaggregated_params"), ()),
    }

    model: str | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: int = Field(0, ge=0, le=MAX_TOKENS)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=1 << 31)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: LogitBias = Field({}, max_length=MAX_LOGIT_BIASES)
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
    def top_count(self) -> int | None:
        """How many of the likeliest tokens to report. None: no logprobs at all."""
        raise NotImplementedError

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


class CompletionRequest(OpenAIRequest):
    no_op_values: ClassVar[NoOpValues] = {
        **OpenAIRequest.no_op_values,
        "suffix": ("",),
        "detokenize": (True,),
        "return_context_logits": (False,),
    }

    prompt: Annotated[
        list[Prompt], Field(max_length=MAX_CHOICES, fail_fast=True), BeforeValidator(_as_prompts)
    ]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Annotated[TopCount | None, BeforeValidator(_false_as_none)] = None

    @property
    def prompt_count(self) -> int:
        return len(self.prompt)

    @property
    def token_limit(self) -> int:
        """OpenAI's default for this route is 16."""
        limit = super().token_limit
        return max(16, self.min_tokens) if limit is None else limit

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class ChatCompletionRequest(OpenAIRequest, Chat):
    no_op_values: ClassVar[NoOpValues] = {
        **OpenAIRequest.no_op_values,
        "echo": (False,),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
        "prompt_cache_retention": ("in_memory",),
        **dict.fromkeys(("audio", "moderation", "prediction", "web_search_options"), ()),
        **dict.fromkeys(("chat_template", "prompt_cache_options", "prompt_token_ids"), ()),
    }

    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    # More labels for the caller's own use.
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def constraints(self) -> list[tuple[str, GrammarSpec]]:
        """A format is for content, and an answer that must be a call has none."""
        if self.requires_call:
            return [("tool_choice", self._required_calls())]
        return super().constraints()

    def check_combinations(self) -> None:
        self.check_chat()
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        super().check_combinations()

    def _required_calls(self) -> GrammarSpec:
        functions, one = [tool.function for tool in self.tools], not self.parallel_tool_calls
        if isinstance(self.tool_choice, NamedTool):
            name, one = self.tool_choice.function.name, True
            functions = [function for function in functions if function.name == name]
        if not functions:
            raise invalid("tool_choice", "asks for a tool that is not among `tools`; add it")
        return json_source(calls_schema({f.name: f.parameters for f in functions}, only_one=one))


class TokenizeText(StrictModel):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Chat):
    model: str | None = None
    return_token_strs: bool = False

    def check_combinations(self) -> None:
        self.check_chat()


class Detokenize(StrictModel):
    model: str | None = None
    tokens: list[TokenId] = Field(fail_fast=True)
