"""What /v1/responses and /v1/messages share on the way in: a list of items becomes a `Chat`."""

from collections.abc import Iterable
from typing import Any, ClassVar

from disagg_api.errors import RequestError
from disagg_router.protocols.common_fields import CommonFields
from disagg_router.protocols.messages import Chat, Json
from disagg_router.protocols.structured_outputs import Constrained
from disagg_router.validation import NoOpValues, invalid, parse


class Conversation:
    """Builds chat messages. The items of one of the assistant's turns become one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._turn()["content"].append(text)
        else:
            self.messages.append({"role": role, "content": text})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn()["reasoning_content"].append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn(after_text=True)["tool_calls"].append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def chat(self, functions: Iterable[Json], **fields: Any) -> Chat:
        messages = [_joined(m) if m["role"] == "assistant" else m for m in self.messages]
        tools = [{"type": "function", "function": each} for each in functions]
        try:
            return parse(Chat, {"messages": messages, "tools": tools, **fields})
        except RequestError as error:
            # The client wrote other items than these, so an index would mislead.
            problem = error.message.removeprefix(f"{error.param}: ")
            raise invalid((error.param or "").partition("[")[0], problem, error.reason) from None

    def _turn(self, *, after_text: bool = False) -> Json:
        """Returns the open turn. Text ends one, unless it has calls, which await their results."""
        last = self.messages[-1] if self.messages else {}
        is_ours = last.get("role") == "assistant"
        if not (is_ours and (after_text or last["tool_calls"] or not last["content"])):
            last = {"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []}
            self.messages.append(last)
        return last


def _joined(turn: Json) -> Json:
    return turn | {name: "".join(turn[name]) for name in ("content", "reasoning_content")}


class ConversationRequest(CommonFields):
    operation = "chat"
    # Agents send their own model's largest limit with every request.
    max_tokens_must_fit = False
    no_op_values: ClassVar[NoOpValues] = {
        **CommonFields.no_op_values,
        # These belong to /v1/chat/completions.
        "n": (1,),
        "top_logprobs": (0,),
        **dict.fromkeys(("logprobs", "return_stats", "return_token_ids"), (False,)),
        **dict.fromkeys(Constrained.model_fields.keys() - {"response_format"}, ()),
        **dict.fromkeys(("documents", "prompt_logprobs"), ()),
    }

    chat_template_kwargs: Json = {}
