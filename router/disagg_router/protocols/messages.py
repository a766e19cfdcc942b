"""A chat's messages and tools, and their form for a chat template."""

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

import orjson
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from disagg_router.protocols.content import Text
from disagg_router.text.chat_template import REQUEST_VARIABLES
from disagg_router.text.tokenizer import Tokenizer
from disagg_router.validation import (
    NoOpValues,
    StrictModel,
    check_depth,
    field_error,
    invalid,
)

MAX_MESSAGES = 4096
MAX_TOOLS = 128


def _shallow(value: dict[str, Any]) -> dict[str, Any]:
    check_depth(value)
    return value


Json: TypeAlias = Annotated[dict[str, Any], AfterValidator(_shallow)]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName: TypeAlias = Annotated[str, Field(pattern=r"^[-.\w]{1,128}$")]


class Function(StrictModel):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    # Makes a call that the model chooses follow `parameters`, as a required one always does.
    strict: bool | None = None


class Tool(StrictModel):
    type: Literal["function"]
    function: Function


class _NamedFunction(StrictModel):
    name: ToolName


class NamedTool(StrictModel):
    type: Literal["function"]
    function: _NamedFunction


ToolChoice: TypeAlias = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<word>")]
    | Annotated[NamedTool, Tag("<tool>")],
    Discriminator(lambda value: "<word>" if isinstance(value, str) else "<tool>"),
]


def _as_object(arguments: object) -> object:
    if not isinstance(arguments, str):
        return arguments
    with suppress(ValueError):
        if isinstance(parsed := orjson.loads(arguments.strip() or "{}"), dict):
            return _shallow(parsed)
    # A broken call comes back with every later turn, and templates need an object.
    return {"invalid_json": arguments}


class _CalledFunction(StrictModel):
    name: str
    arguments: Annotated[Json, BeforeValidator(_as_object)]
    # The openai client's own copy of the above.
    parsed_arguments: object = Field(None, exclude=True)


class ToolCall(StrictModel):
    id: str
    type: Literal["function"] = "function"
    function: _CalledFunction
    # Left by clients that put a stream together.
    index: int | None = Field(None, exclude=True)


class Message(StrictModel):
    # Clients send a reply's own message back, with all of its empty fields.
    ignored_fields: ClassVar[tuple[str, ...]] = ("annotations", "status", "type")
    no_op_values: ClassVar[NoOpValues] = {
        "images": ([],),
        "refusal": ("",),
        **dict.fromkeys(("function_call", "audio"), ()),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str | None = None
    reasoning_content: str | None = None
    # vLLM's newer name for it.
    reasoning: str | None = None
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    # The openai client's own copy of `content`.
    parsed: object = None
    # LiteLLM's own copy of what else a reply had.
    provider_specific_fields: object = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        is_reply = self.role == "assistant"
        if not is_reply and "content" not in self.model_fields_set:
            raise field_error("content", "field required")
        if not is_reply and self.tool_calls:
            raise field_error("tool_calls", "only the assistant's messages have them")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise field_error("tool_call_id", "a tool's message has one, and no other does")
        return self

    def for_template(self) -> Json:
        # `developer` is OpenAI's newer name for `system`, and few templates know it.
        role = "system" if self.role == "developer" else self.role
        others = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.model_dump() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {"role": role, "content": self.content} | {k: v for k, v in others.items() if v}


class Chat(StrictModel):
    """The fields that decide a chat's prompt."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = {}
    documents: list[dict[str, str]] | None = None
    # These two are mapped to the template's own variables, and are idle if it has none.
    reasoning_effort: Effort | None = None
    # None leaves it to `reasoning_effort`, and then to the template.
    enable_thinking: bool | None = None

    def check_combinations(self) -> None:
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("add_generation_prompt", "must be false with continue_final_message")
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise invalid("tools", "two have one name; rename one")
        if taken := self.chat_template_kwargs.keys() & REQUEST_VARIABLES:
            raise invalid("chat_template_kwargs", f"{min(taken)} is a field of the request itself")

    def render(self, tokenizer: Tokenizer) -> str:
        switches = self.model_dump(
            include={"reasoning_effort", "enable_thinking"}, exclude_none=True
        )
        asks = self.add_generation_prompt is not False and not self.continue_final_message
        variables = {
            **switches,
            **self.chat_template_kwargs,
            "messages": [message.for_template() for message in self.messages],
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools] or None,
            "documents": self.documents,
            "add_generation_prompt": asks,
        }
        return tokenizer.render_chat(variables, open_ended=self.continue_final_message)
