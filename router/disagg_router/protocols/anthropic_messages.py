"""Anthropic's /v1/messages."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Annotated, ClassVar, Literal, Self, TypeAlias

import orjson
from pydantic import BeforeValidator, Field, model_validator

from disagg_api.errors import Reason, RequestError
from disagg_router.grammar.spec import GrammarSpec
from disagg_router.parsers.calls import CallDelta
from disagg_router.protocols.base import (
    Affixes,
    Delta,
    GenerationRequest,
    ResponseContext,
    Summary,
    Usage,
)
from disagg_router.protocols.blocks import BlockFormatter, Kind, named_event
from disagg_router.protocols.common_fields import StopStrings, TokenCount, TokenLimit
from disagg_router.protocols.content import (
    MAX_CONTENT_PARTS,
    MEDIA_REFUSALS,
    ResultText,
    Text,
    TextPart,
)
from disagg_router.protocols.conversation import Conversation, ConversationRequest
from disagg_router.protocols.messages import MAX_MESSAGES, MAX_TOOLS, Chat, Json, ToolName
from disagg_router.protocols.structured_outputs import json_source
from disagg_router.validation import NoOpValues, Refusal, StrictModel, by_type, field_error

# Nothing checks it, but clients drop a thinking block that has none.
SIGNATURE = "unsigned"
# Claude Code's first line is for Anthropic's servers. It differs between chats, so in a prompt it
# would keep them from sharing a cached prefix.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class ThinkingBlock(StrictModel):
    """A redacted one has only `data`, which none but Anthropic can read."""

    ignored_fields: ClassVar[tuple[str, ...]] = ("type", "signature", "data")

    thinking: str = ""


class ToolUse(StrictModel):
    ignored_fields: ClassVar[tuple[str, ...]] = ("type", "caller", "toolset_name")

    id: str
    name: str
    input: Json


class ToolResult(StrictModel):
    ignored_fields: ClassVar[tuple[str, ...]] = ("type", "toolset_name")

    tool_use_id: str
    content: ResultText = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def text(self) -> str:
        """Chat templates have no flag for a failure, so the text must say it."""
        has_failed = self.is_error or self.status == "failed"
        is_said = self.content[:5].lower() == "error"
        return f"Error: {self.content}" if has_failed and not is_said else self.content


_BLOCKS: Mapping[str, type[StrictModel]] = {
    "text": TextPart,
    "thinking": ThinkingBlock,
    "redacted_thinking": ThinkingBlock,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
}
Block: TypeAlias = Annotated[
    TextPart | ThinkingBlock | ToolUse | ToolResult, by_type(_BLOCKS, refusals=MEDIA_REFUSALS)
]
_ROLE_OF = {ThinkingBlock: "assistant", ToolUse: "assistant", ToolResult: "user"}


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Turn(StrictModel):
    no_op_values: ClassVar[NoOpValues] = {"tool_calls": ([],)}

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block],
        Field(max_length=MAX_CONTENT_PARTS, fail_fast=True),
        BeforeValidator(_as_blocks),
    ]

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        for index, block in enumerate(self.content):
            if (role := _ROLE_OF.get(type(block), self.role)) != self.role:
                raise field_error(f"content[{index}]", f"only the {role}'s messages have these")
        return self

    def add_to(self, conversation: Conversation) -> None:
        # Templates want a call's result right after it, ahead of what else the user says.
        blocks = sorted(self.content, key=lambda block: not isinstance(block, ToolResult))
        for _, run in groupby(blocks, type):
            texts = []
            for block in run:
                match block:
                    case TextPart():
                        texts.append(block.text)
                    case ThinkingBlock():
                        conversation.add_reasoning(block.thinking)
                    case ToolUse():
                        conversation.add_call(block.id, block.name, block.input)
                    case ToolResult():
                        conversation.add_result(block.tool_use_id, block.text)
            if texts:
                conversation.add_text(self.role, "\n".join(texts))
        if not blocks:
            conversation.add_text(self.role, "")


class CustomTool(StrictModel):
    ignored_fields: ClassVar[tuple[str, ...]] = ("type", "defer_loading", "eager_input_streaming")
    no_op_values: ClassVar[NoOpValues] = {"allowed_callers": (["direct"],)}
    refusals: ClassVar[Mapping[str, Refusal]] = {
        "input_examples": Refusal("put them in the description", no_op_values=([],)),
    }

    name: ToolName
    description: str | None = None
    parameters: Json = Field(alias="input_schema")
    strict: bool | None = None


class ToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise field_error("name", "type tool has one, and no other does")
        return self


class Thinking(StrictModel):
    ignored_fields: ClassVar[tuple[str, ...]] = ("display",)

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None


class OutputFormat(StrictModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(StrictModel):
    no_op_values: ClassVar[NoOpValues] = {"task_budget": ()}

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class Metadata(StrictModel):
    user_id: str | None = None


_KEEP_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_SEND_ALL = Refusal("send the whole conversation in `messages`", Reason.NEEDS_STATE)
_SHORTEN = Refusal("shorten `messages` yourself", no_op_values=({}, {"edits": []}, _KEEP_THINKING))


class MessagesRequest(ConversationRequest):
    path = "/v1/messages"
    id_prefix = "msg"
    ignored_fields: ClassVar[tuple[str, ...]] = (
        *ConversationRequest.ignored_fields,
        *("anthropic_beta", "anthropic_version", "betas", "billing_policy", "diagnostics"),
        *("fallback_credit_token", "fallbacks", "inference_geo", "server_timeout_minutes"),
        *("speed", "user_profile_id", "workspace_id"),
    )
    refusals: ClassVar[Mapping[str, Refusal]] = {
        **ConversationRequest.refusals,
        **dict.fromkeys(("container", "resumption"), _SEND_ALL),
        "thread": _SEND_ALL._replace(no_op_values=({"type": "create"},)),
        **dict.fromkeys(("compaction", "context_management"), _SHORTEN),
        "mcp_servers": Refusal("list their tools in `tools`, and run them", no_op_values=([],)),
        "parallel_tool_calls": Refusal(
            "set tool_choice.disable_parallel_tool_use", no_op_values=(True,)
        ),
    }

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Text = ""
    max_tokens: TokenLimit | None = None
    stop_sequences: StopStrings = []
    tools: list[Annotated[CustomTool, by_type({"custom": CustomTool}, "custom")]] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    # The name that `output_config.format` had in beta.
    output_format: OutputFormat | None = None
    metadata: Metadata = Metadata()

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    def constraints(self) -> list[tuple[str, GrammarSpec]]:
        given = {
            "output_config.format": self.output_config.format,
            "output_format": self.output_format,
        }
        return [(name, json_source(each.schema_)) for name, each in given.items() if each]

    def to_request(self) -> GenerationRequest:
        choice = self.tool_choice
        return self._request_with(
            prompt=self._chat(),
            stop=self.stop_sequences,
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            tool_name=choice.name,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
            user=self.metadata.user_id or self.user,
        )

    def formatter(self, request: GenerationRequest, context: ResponseContext) -> BlockFormatter:
        may_call = bool(self.tools) and request.tool_choice != "none"
        return MessagesFormatter(request, context, may_call=may_call)

    def _chat(self) -> Chat:
        conversation = Conversation()
        if system := _BILLING_LINE.sub("", self.system):
            conversation.add_text("system", system)
        for turn in self.messages:
            turn.add_to(conversation)
        last = conversation.messages[-1]
        return conversation.chat(
            (tool.model_dump() for tool in self.tools),
            continue_final_message=last["role"] == "assistant" and not last["tool_calls"],
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.output_config.effort,
            enable_thinking=self.thinking and self.thinking.type != "disabled",
        )


# Each kind's type of delta, and the field that has the piece.
_DELTAS = {
    "reasoning": (b"thinking_delta", b"thinking"),
    "text": (b"text_delta", b"text"),
    "call": (b"input_json_delta", b"partial_json"),
}
_DELTA_START = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":'
)


class MessagesFormatter(BlockFormatter):
    def __init__(
        self, request: GenerationRequest, context: ResponseContext, *, may_call: bool
    ) -> None:
        super().__init__(request)
        self._head = {"id": context.id, "type": "message", "role": "assistant"}
        self._head["model"] = context.model
        self._usage_so_far, self._max_seq_len = context.usage, context.max_seq_len
        self._max_tokens, self._may_call = request.max_tokens, may_call
        self._affixes = (b"", b"")
        self._is_cut_off = False

    def full_response(self, choices: Sequence[Delta], summary: Summary) -> bytes:
        (choice,) = choices
        self._finish_reason, self._stop_reason = choice.finish_reason, choice.stop_reason
        content = [_tool_use(call, orjson.Fragment(call.arguments)) for call in choice.tool_calls]
        if choice.text or not (content or choice.reasoning):
            content.insert(0, {"type": "text", "text": choice.text})
        if choice.reasoning:
            content.insert(0, _thinking(choice.reasoning, SIGNATURE))
        message = {"content": content, **self._stop(summary.usage), "usage": _usage(summary.usage)}
        return orjson.dumps(self._head | message)

    def stream_start(self) -> bytes:
        usage = _usage(self._usage_so_far()._replace(output_tokens=0, reasoning_tokens=0))
        message: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event("message_start", message=self._head | message)

    def stream_end(self, summary: Summary) -> bytes:
        usage = summary.usage
        last = named_event("message_delta", delta=self._stop(usage), usage=_usage(usage))
        return last + named_event("message_stop")

    def stream_error(self, error: RequestError) -> bytes:
        return named_event("error", error=error.anthropic_body()["error"])

    @property
    def has_template(self) -> bool:
        """Once the text has begun, only a call could open another block."""
        return self._kind == "text" and not self._may_call

    def template(self, delta: Delta) -> Affixes:
        return self._affixes

    def _open(self, kind: Kind, call: CallDelta | None) -> bytes:
        self._affixes = _DELTA_START % (self._index, *_DELTAS[kind]), b"}}\n\n"
        block = _thinking("", "") if kind == "reasoning" else {"type": "text", "text": ""}
        block = _tool_use(call, {}) if call else block
        return named_event("content_block_start", index=self._index, content_block=block)

    def _extend(self, piece: str) -> bytes:
        return orjson.dumps(piece).join(self._affixes)

    def _write(self, kind: Kind, piece: str) -> bytes:
        """Clients look for a cut-off call in the last block, so its text does not follow it."""
        return b"" if self._is_cut_off else super()._write(kind, piece)

    def _write_call(self, call: CallDelta) -> bytes:
        if call.state in ("cut_off", "broken"):
            # Anthropic's SDK would raise on its last piece, and lose the finished calls.
            self._is_cut_off, call = call.state == "cut_off", call._replace(arguments="")
        return super()._write_call(call)

    def _close(self, kind: Kind, *, is_whole: bool) -> bytes:
        stop = named_event("content_block_stop", index=self._index)
        if kind != "reasoning":
            return stop
        signed = {"type": "signature_delta", "signature": SIGNATURE}
        return named_event("content_block_delta", index=self._index, delta=signed) + stop

    def _stop(self, usage: Usage) -> Json:
        reason, sequence = "end_turn", None
        if self._finish_reason == "length":
            is_full = usage.prompt_tokens + usage.output_tokens >= self._max_seq_len
            by_context = is_full and usage.output_tokens != self._max_tokens
            reason = "model_context_window_exceeded" if by_context else "max_tokens"
        elif self._finish_reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(self._stop_reason, str):
            reason, sequence = "stop_sequence", self._stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}


def _thinking(text: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": signature}


def _tool_use(call: CallDelta, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage(usage: Usage) -> Json:
    """Unlike OpenAI's, these `input_tokens` leave out the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
