"""OpenAI's /v1/chat/completions."""

from typing import ClassVar

from disagg_router.parsers.calls import CallDelta
from disagg_router.protocols.base import Delta, GenerationRequest, ResponseContext
from disagg_router.protocols.common_fields import TokenCount
from disagg_router.protocols.messages import Chat, Json, ToolChoice
from disagg_router.protocols.openai import (
    OpenAIFormatter,
    OpenAIRequest,
    TopCount,
    scored_output,
    sse,
)
from disagg_router.validation import NoOpValues, invalid

_ASSISTANT = {"role": "assistant", "refusal": None}


class ChatCompletionRequest(OpenAIRequest, Chat):
    path = "/v1/chat/completions"
    id_prefix = "chatcmpl"
    operation = "chat"
    ignored_fields: ClassVar[tuple[str, ...]] = (*OpenAIRequest.ignored_fields, "prediction")
    no_op_values: ClassVar[NoOpValues] = {
        **OpenAIRequest.no_op_values,
        "echo": (False,),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        **dict.fromkeys(("audio", "instructions", "system", "web_search_options"), ()),
    }

    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    thinking_token_budget: TokenCount | None = None

    def check_combinations(self) -> None:
        Chat.check_combinations(self)
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        super().check_combinations()

    def to_request(self) -> GenerationRequest:
        choice = self.tool_choice
        return self._request_with(
            prompt=self,
            add_special_tokens=self.add_special_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name=None if isinstance(choice, str) else choice.function.name,
            thinking_token_budget=self.thinking_token_budget,
            parallel_tool_calls=self.parallel_tool_calls,
        )

    def formatter(self, request: GenerationRequest, context: ResponseContext) -> OpenAIFormatter:
        return ChatFormatter(self, request, context)


class ChatFormatter(OpenAIFormatter):
    def __init__(
        self, body: ChatCompletionRequest, request: GenerationRequest, context: ResponseContext
    ) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(body, request, context, kind)
        self._opened_choices = request.n if request.stream and request.n > 1 else 0
        self._with_reasoning = body.include_reasoning

    def stream_start(self) -> bytes:
        """Opens the choices in order, because OpenAI's client numbers them as they first appear."""
        empty: Json = {"delta": _ASSISTANT, "logprobs": None, "finish_reason": None}
        if self._with_token_ids:
            empty["token_ids"] = []
        return b"".join(
            sse({**self._head, "choices": [{"index": index, **empty}], "usage": None})
            for index in range(self._opened_choices)
        )

    def _add_output(self, choice: Json, delta: Delta) -> None:
        message: Json = {} if delta.start or self._opened_choices else dict(_ASSISTANT)
        message["content"] = delta.text or (None if delta.tool_calls or delta.reasoning else "")
        if delta.reasoning and self._with_reasoning:
            # Clients written for vLLM read the first, and those for DeepSeek or SGLang the second.
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = list(map(self._call, delta.tool_calls))
        choice["delta" if self.stream else "message"], choice["logprobs"] = message, None
        if self._top is not None:
            choice["logprobs"] = self._logprobs.for_chat(scored_output(delta), self._top)

    def _call(self, call: CallDelta) -> Json:
        place: Json = {"index": call.position} if self.stream else {}
        if not call.id:
            return place | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": call.id, "type": "function", "function": function}
