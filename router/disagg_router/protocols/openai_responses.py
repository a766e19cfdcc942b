"""OpenAI's /v1/responses, without stored state."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self, TypeAlias

import orjson
from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from disagg_api.errors import Reason, RequestError
from disagg_router.grammar.spec import GrammarSpec
from disagg_router.parsers.calls import CallDelta
from disagg_router.protocols.base import Delta, GenerationRequest, ResponseContext, Summary, Usage
from disagg_router.protocols.blocks import BlockFormatter, Kind, named_event
from disagg_router.protocols.common_fields import StopStrings, TokenCount, TokenLimit
from disagg_router.protocols.content import ResultText, Text
from disagg_router.protocols.conversation import Conversation, ConversationRequest
from disagg_router.protocols.messages import MAX_MESSAGES, MAX_TOOLS, Chat, Json, ToolName
from disagg_router.protocols.structured_outputs import ANY_OBJECT, json_source
from disagg_router.validation import (
    NoOpValues,
    Refusal,
    StrictModel,
    by_type,
    field_error,
    invalid,
)

# A turn of the assistant's may be several items.
MAX_ITEMS = 4 * MAX_MESSAGES
# A response repeats its request's instructions and tools, which are held until it ends.
MAX_ECHOED_BYTES = 64 << 10
SEND_THE_ITEMS = Refusal(
    "send the whole conversation in `input`, with each earlier response's `output` items",
    Reason.NEEDS_STATE,
)
_NO_REFERENCES = Refusal(
    "send the item itself, as clients do when `store` is false", Reason.NEEDS_STATE
)


class InputItem(StrictModel):
    # What an output item comes back with.
    ignored_fields: ClassVar[tuple[str, ...]] = (
        *("type", "status", "phase", "async", "caller", "namespace"),
        *("parsed_arguments", "encrypted_content"),
    )


class MessageItem(InputItem):
    no_op_values: ClassVar[NoOpValues] = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class ReasoningItem(InputItem):
    content: Text = ""
    summary: Text = ""


class FunctionCall(InputItem):
    call_id: str
    namespace: str = ""
    name: str
    arguments: str


class FunctionCallOutput(InputItem):
    ignored_fields: ClassVar[tuple[str, ...]] = (*InputItem.ignored_fields, "name")

    call_id: str
    output: ResultText


def _typed(item: object) -> object:
    """A reference may be an id alone."""
    is_bare = isinstance(item, dict) and item.keys() == {"id"}
    return {"type": "item_reference"} if is_bare else item


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


_ITEMS: Mapping[str, type[StrictModel]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCall,
    "function_call_output": FunctionCallOutput,
}
Item: TypeAlias = Annotated[
    MessageItem | ReasoningItem | FunctionCall | FunctionCallOutput,
    by_type(_ITEMS, "message", {"item_reference": _NO_REFERENCES, "compaction": SEND_THE_ITEMS}),
    BeforeValidator(_typed),
]


class NamedFunction(StrictModel):
    refusals: ClassVar[Mapping[str, Refusal]] = {
        "function": Refusal("on this route, put its fields beside `type`"),
    }

    type: Literal["function"]
    name: ToolName


class FunctionTool(NamedFunction):
    ignored_fields: ClassVar[tuple[str, ...]] = ("async", "defer_loading", "output_schema")
    no_op_values: ClassVar[NoOpValues] = {"allowed_callers": (["direct"],)}

    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Namespace(StrictModel):
    """A group of functions. Chat templates have no groups, so the model sees `GROUP.NAME`."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[FunctionTool, by_type({"function": FunctionTool})]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )

    def functions(self) -> Iterator[FunctionTool]:
        for index, tool in enumerate(self.tools):
            # The group's description is shown once.
            texts = filter(None, ["" if index else self.description, tool.description])
            name, description = _qualified(self.name, tool.name), "\n\n".join(texts) or None
            yield tool.model_copy(update={"name": name, "description": description})


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


_NO_SEARCH = Refusal('remove it; in Codex\'s config.toml, set web_search = "disabled"')
Tool: TypeAlias = Annotated[
    FunctionTool | Namespace,
    by_type({"function": FunctionTool, "namespace": Namespace}, None, {"web_search": _NO_SEARCH}),
]


class AllowedTools(StrictModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedFunction] = Field(max_length=MAX_TOOLS, fail_fast=True)


_CHOICES: Mapping[str, type[StrictModel]] = {
    "function": NamedFunction,
    "allowed_tools": AllowedTools,
}
ToolChoice: TypeAlias = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<word>")]
    | Annotated[NamedFunction | AllowedTools, by_type(_CHOICES), Tag("<object>")],
    Discriminator(lambda value: "<word>" if isinstance(value, str) else "<object>"),
]


class TextFormat(StrictModel):
    # The schema is followed either way.
    ignored_fields: ClassVar[tuple[str, ...]] = ("name", "description", "strict")

    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise field_error("schema", "type json_schema has one, and no other does")
        return self


class TextConfig(StrictModel):
    no_op_values: ClassVar[NoOpValues] = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat(type="text", schema=None)


class Reasoning(StrictModel):
    # The reasoning itself is returned, so there is nothing to summarize.
    ignored_fields: ClassVar[tuple[str, ...]] = ("summary", "generate_summary")
    no_op_values: ClassVar[NoOpValues] = {
        "context": ("auto", "all_turns"),
        "mode": ("standard",),
        "experimental": ({},),
    }

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesRequest(ConversationRequest):
    path = "/v1/responses"
    id_prefix = "resp"
    own_names: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "prompt": "input",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
    }
    ignored_fields: ClassVar[tuple[str, ...]] = (
        *ConversationRequest.ignored_fields,
        *("access_programs", "background_options", "client_metadata", "image", "storage_routing"),
        # `max_tool_calls` counts built-in tools, and a prompt that is too long is always an error.
        *("max_tool_calls", "stream_options", "truncation"),
    )
    refusals: ClassVar[Mapping[str, Refusal]] = {
        **ConversationRequest.refusals,
        **dict.fromkeys(("previous_response_id", "conversation"), SEND_THE_ITEMS),
        "prompt": Refusal("send its text in `instructions` and `input`", Reason.NEEDS_STATE),
        "background": Refusal("wait for the answer, or stream it", Reason.NEEDS_STATE, (False,)),
        "context_management": Refusal("shorten `input` yourself", no_op_values=([],)),
    }

    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True),
        BeforeValidator(_as_items),
    ]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    stop: StopStrings = []
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    enable_thinking: bool | None = None
    thinking_token_budget: TokenCount | None = None
    text: TextConfig = TextConfig()
    include: list[str] = Field([], fail_fast=True)

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens

    def constraints(self) -> list[tuple[str, GrammarSpec]]:
        form = self.text.format
        if form.type == "text":
            return []
        return [("text.format", json_source(ANY_OBJECT if form.schema_ is None else form.schema_))]

    def check_combinations(self) -> None:
        if "message.output_text.logprobs" in self.include:
            refusal = Refusal("ask /v1/chat/completions for logprobs")
            raise invalid("include", str(refusal), refusal.reason)
        super().check_combinations()

    def to_request(self) -> GenerationRequest:
        choice, tools = self.tool_choice, list[FunctionTool]()
        for each in self.tools:
            tools += each.functions() if isinstance(each, Namespace) else [each]
        if isinstance(choice, NamedFunction):
            chat = self._chat(tools)
            return self._request_with(prompt=chat, tool_choice="required", tool_name=choice.name)
        if isinstance(choice, AllowedTools):
            allowed = {tool.name for tool in choice.tools}
            choice, tools = choice.mode, [tool for tool in tools if tool.name in allowed]
        return self._request_with(prompt=self._chat(tools), tool_choice=choice)

    def formatter(self, request: GenerationRequest, context: ResponseContext) -> BlockFormatter:
        choice = self.tool_choice
        settings = {
            "instructions": _echo(self.instructions, None),
            "max_output_tokens": self.max_output_tokens,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "temperature": self.temperature,
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "tools": _echo([tool.model_dump(serialize_as_any=True) for tool in self.tools], []),
            "top_p": self.top_p,
        }
        grouped = {
            _qualified(group.name, tool.name): {"namespace": group.name, "name": tool.name}
            for group in self.tools
            if isinstance(group, Namespace)
            for tool in group.tools
        }
        return ResponsesFormatter(request, context, settings, grouped)

    def _chat(self, tools: Sequence[FunctionTool]) -> Chat:
        conversation = Conversation()
        if self.instructions:
            conversation.add_text("system", self.instructions)
        for item in self.input:
            match item:
                case MessageItem():
                    conversation.add_text(item.role, item.content)
                case ReasoningItem():
                    conversation.add_reasoning(item.content or item.summary)
                case FunctionCall():
                    name = _qualified(item.namespace, item.name)
                    conversation.add_call(item.call_id, name, item.arguments)
                case FunctionCallOutput():
                    conversation.add_result(item.call_id, item.output)
        return conversation.chat(
            (tool.model_dump(exclude={"type"}) for tool in tools),
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            enable_thinking=self.enable_thinking,
        )


def _echo(value: object, if_too_large: object) -> object:
    data = orjson.dumps(value)
    # A copy, since orjson's own result keeps a buffer of several times its length.
    return (
        orjson.Fragment(bytes(memoryview(data))) if len(data) <= MAX_ECHOED_BYTES else if_too_large
    )


# Each kind's prefix for ids, and the stem of its events' names.
_NAMES = {
    "reasoning": ("rs", "response.reasoning_text"),
    "text": ("msg", "response.output_text"),
    "call": ("fc", "response.function_call_arguments"),
}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesFormatter(BlockFormatter):
    """It has no template, since each event is numbered and the last ones repeat the whole text."""

    def __init__(
        self, request: GenerationRequest, context: ResponseContext, settings: Json, grouped: Json
    ) -> None:
        """`grouped` has the namespace and the own name of each function that is in one."""
        super().__init__(request)
        self._grouped = grouped
        self._head: Json = {
            "id": context.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **settings,
        }
        self._sequence_number = -1
        self._output: list[Json] = []
        # Of the open block: its item, the fields that place its events, and its text so far.
        self._item: Json = {}
        self._place: Json = {}
        self._pieces: list[str] = []
        self._delta_start = b""

    def full_response(self, choices: Sequence[Delta], summary: Summary) -> bytes:
        self.stream_delta(*choices)
        return orjson.dumps(self._final(summary.usage))

    def stream_start(self) -> bytes:
        response = self._response("in_progress")
        names = ("response.created", "response.in_progress")
        return b"".join(self._event(name, response=response) for name in names)

    def stream_end(self, summary: Summary) -> bytes:
        response = self._final(summary.usage)
        return self._event(f"response.{response['status']}", response=response)

    def stream_error(self, error: RequestError) -> bytes:
        """OpenAI's SDK raises on the first event's `error`. Other clients wait for the second."""
        details = error.openai_body()["error"]
        flat = {name: details[name] for name in ("code", "message", "param")}
        code = _ERROR_CODES.get(error.code.meaning.http_status, "server_error")
        failed = self._response("failed", error={"code": code, "message": error.message})
        first = self._event("error", **flat, error=details)
        return first + self._event("response.failed", response=failed)

    def _open(self, kind: Kind, call: CallDelta | None) -> bytes:
        prefix, stem = _NAMES[kind]
        item_id = f"{prefix}_{self._head['id'].partition('-')[2]}{self._index:x}"
        self._item, self._pieces = {"id": item_id, "status": "in_progress"}, []
        self._place = {"item_id": item_id, "output_index": self._index}
        if call:
            self._item |= {"type": "function_call", "call_id": call.id, "name": call.name}
            self._item |= {"arguments": "", **self._grouped.get(call.name, {})}
        elif kind == "text":
            self._item |= {"type": "message", "role": "assistant", "content": []}
        else:
            self._item |= {"type": "reasoning", "summary": [], "content": []}
        events = self._item_event("added", self._item)
        if not call:
            self._place["content_index"] = 0
            events += self._part_event("added", _part(kind, ""))
        fixed = named_event(f"{stem}.delta", **self._place, **_logprobs(kind))
        self._delta_start = fixed.removesuffix(b"}\n\n")
        return events

    def _extend(self, piece: str) -> bytes:
        self._pieces.append(piece)
        self._sequence_number = number = self._sequence_number + 1
        parts = self._delta_start, number, orjson.dumps(piece)
        return b'%b,"sequence_number":%d,"delta":%b}\n\n' % parts

    def _close(self, kind: Kind, *, is_whole: bool) -> bytes:
        item = self._item | {"status": "completed" if is_whole else "incomplete"}
        text, done, events = "".join(self._pieces), f"{_NAMES[kind][1]}.done", b""
        if kind == "call":
            item["arguments"] = text
            if is_whole:  # Some clients run a call as soon as they have this.
                events = self._event(done, **self._place, name=item["name"], arguments=text)
        else:
            item["content"] = [part := _part(kind, text)]
            events = self._event(done, **self._place, **_logprobs(kind), text=text)
            events += self._part_event("done", part)
        self._output.append(item)
        return events + self._item_event("done", item)

    def _item_event(self, step: str, item: Json) -> bytes:
        return self._event(f"response.output_item.{step}", output_index=self._index, item=item)

    def _part_event(self, step: str, part: Json) -> bytes:
        return self._event(f"response.content_part.{step}", **self._place, part=part)

    def _event(self, name: str, /, **fields: object) -> bytes:
        self._sequence_number += 1
        return named_event(name, sequence_number=self._sequence_number, **fields)

    def _response(self, status: str, **fields: object) -> Json:
        return self._head | {"status": status, "output": self._output} | fields

    def _final(self, usage: Usage) -> Json:
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        if self._finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=counts, incomplete_details=details)
        return self._response("completed", usage=counts, completed_at=int(time.time()))


def _part(kind: Kind, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _logprobs(kind: Kind) -> Json:
    return {"logprobs": []} if kind == "text" else {}
