"""The neutral request, the output events, and the two classes that an HTTP dialect implements.

A request's events are `Delta`s for its choices, and then one `Summary` or one `RequestError`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from disagg_api.errors import RequestError
from disagg_api.v1 import worker_pb2 as pb
from disagg_router.dispatch.generation import Generation
from disagg_router.grammar.spec import GrammarSpec
from disagg_router.parsers.calls import CallDelta
from disagg_router.protocols.messages import Chat
from disagg_router.validation import StrictModel

# Limits the logprob entries held in memory: for a request's prompts, and for an unstreamed reply.
MAX_LOGPROBS = 1 << 20

# The bytes around each copy of some data, applied with `data.join(affixes)`.
Affixes: TypeAlias = tuple[bytes, ...]


class SamplingParams(NamedTuple):
    """The sampling fields whose defaults the spec or generation_config.json may override."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    """A validated request, independent of its HTTP dialect. Fields mean what they do in vLLM."""

    # A conversation, or a batch of prompts as text or token ids. A `Chat` also holds the tools,
    # `reasoning_effort` and `enable_thinking`, since they change the prompt and its token count.
    prompt: Chat | Sequence[str | Sequence[int]]
    model: str | None = None
    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    # Only the `SamplingParams` that the client set.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # Words whose usual tokens, with or without a space before them, are never generated.
    bad_words: Sequence[str] = ()
    # If there are any, the only tokens that may be drawn.
    allowed_token_ids: Sequence[int] = ()
    # Reasoning is closed after this many tokens, and the answer begins. Idle if there is none.
    thinking_token_budget: int | None = None
    # The number of top logprobs for each token, or None for no logprobs at all.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = False
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    # Structured output: the field to name in errors, and the grammar that it asks for.
    constraint: tuple[str, GrammarSpec] | None = None
    # With `required` the reply has no content, so `constraint` is idle.
    tool_choice: Literal["none", "auto", "required"] = "auto"
    # With `required`: the one tool to call, once.
    tool_name: str | None = None
    parallel_tool_calls: bool = True
    stream: bool = False
    return_stats: bool = False
    priority: int = 0
    user: str | None = None

    @property
    def choice_count(self) -> int:
        return self.n * (1 if isinstance(self.prompt, Chat) else len(self.prompt))


@dataclass(slots=True)
class Delta:
    """One choice's output for its tokens from `start` to `end`. The last has a finish reason."""

    index: int
    generation: Generation
    start: int
    end: int
    text: str
    reasoning: str
    # In a stream, fragments; in a merged delta, whole calls only. Within a delta the order is
    # reasoning, text, calls. Neither text nor another call comes while a call is open.
    tool_calls: Sequence[CallDelta]
    # `stop`, `length` or `tool_calls`, and the stop string or token, if one matched. A stream with
    # a broken call ends with `length`, which is every dialect's sign of an unfinished call.
    finish_reason: str | None
    stop_reason: str | int | None

    @property
    def token_ids(self) -> list[int]:
        return self.generation.tokens[self.start : self.end]

    @property
    def logprobs(self) -> list[pb.Logprobs]:
        return self.generation.logprobs[self.start : self.end]


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    # The part of `output_tokens` that came before the answer, the reasoning's markers included.
    reasoning_tokens: int = 0


class Summary(NamedTuple):
    """The last event of a request that succeeded. It has `stats` only with `return_stats`."""

    usage: Usage
    stats: dict[str, Any] | None


class ResponseContext(NamedTuple):
    """What the server knows of a response, for its formatter."""

    id: str
    model: str
    # Gives the usage so far.
    usage: Callable[[], Usage]
    # Each token's bytes: with special tokens spelled out, and as they appear in the output text.
    spelled_bytes: Mapping[int, bytes]
    shown_bytes: Mapping[int, bytes]
    max_seq_len: int


class ResponseFormatter(ABC):
    """Formats one request's events. It must not keep the request, whose text may be large."""

    def __init__(self, request: GenerationRequest) -> None:
        self.stream, self.return_stats = request.stream, request.return_stats
        self.has_logprobs = request.logprobs is not None or request.prompt_logprobs is not None
        self.logprobs_per_token = 0 if request.logprobs is None else 1 + request.logprobs

    @abstractmethod
    def full_response(self, choices: Sequence[Delta], summary: Summary) -> bytes:
        """Returns the JSON body of an unstreamed reply, given one merged delta for each choice."""

    @abstractmethod
    def stream_start(self) -> bytes: ...

    @abstractmethod
    def stream_delta(self, delta: Delta) -> bytes:
        """Returns any number of server-sent events. It may run on a thread, never concurrently."""

    @abstractmethod
    def stream_end(self, summary: Summary) -> bytes: ...

    @abstractmethod
    def stream_error(self, error: RequestError) -> bytes: ...

    @property
    def has_template(self) -> bool:
        """Whether mid-stream chunks differ only in their text, which allows the fast path."""
        return False

    def template(self, delta: Delta) -> Affixes:
        """Returns the bytes around the JSON string of a delta with only text, or only reasoning."""
        raise NotImplementedError


class RequestBody(StrictModel):
    """The body of one dialect's generating route."""

    path: ClassVar[str]
    id_prefix: ClassVar[str]
    # OpenTelemetry's `gen_ai.operation.name`.
    operation: ClassVar[str]
    # Whether a `max_tokens` beyond the context is an error, or only a limit that is not reached.
    max_tokens_must_fit: ClassVar[bool] = True
    # The dialect's names for the neutral fields that errors name, where they differ.
    own_names: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...

    @abstractmethod
    def formatter(
        self, request: GenerationRequest, context: ResponseContext
    ) -> ResponseFormatter: ...
