"""Makes a chat's prompt: chooses the template, and makes up for what that cannot show."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from disagg_api.errors import RequestError
from disagg_router.parsers.formats.base import ToolFormat
from disagg_router.text import tool_prompts
from disagg_router.text.chat_template import ChatTemplate
from disagg_router.text.tool_prompts import Message

_FUNCTION_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


def render_prompt(
    template: ChatTemplate, variables: Mapping[str, Any], form: ToolFormat, *, open_ended: bool
) -> str:
    if variables["tools"]:
        template = template.for_tools
    variables = template.with_defaults(variables)
    messages, tools = variables["messages"], variables["tools"]
    if form.has_channels:
        messages = tool_prompts.for_harmony(messages)
    if any(each["role"] == "system" for each in messages[1:]) and not template.shows_later_system:
        messages = tool_prompts.one_system_message(messages)
    if tools and not template.shows_tools:
        messages = tool_prompts.with_tools(
            messages, tools, form, has_system_role=template.shows_system
        )
        tools = None
    if any(each["role"] == "tool" or "tool_calls" in each for each in messages):
        if not template.shows_results:
            messages = tool_prompts.results_as_user(messages)
        if not template.shows_calls:
            messages = tool_prompts.calls_as_content(messages, form)
    variables |= {"messages": messages, "tools": tools}
    try:
        return template.render(variables, open_ended=open_ended)
    except RequestError:
        for changes in _plainer(messages, tools, form):
            with suppress(RequestError):
                return template.render(variables | changes, open_ended=open_ended)
        raise


def _plainer(
    messages: Sequence[Message], tools: Sequence[Message] | None, form: ToolFormat
) -> Iterator[dict[str, Any]]:
    """Yields ever plainer forms of a chat that a template refused.

    A client sends back what it was given, so a refusal of that would end the chat for good."""
    whole = tools and [
        {**tool, "function": _FUNCTION_DEFAULTS | tool["function"]} for tool in tools
    ]
    filled = tool_prompts.users_joined(tool_prompts.without_empty_replies(messages))
    plain = tool_prompts.calls_as_content(tool_prompts.results_as_user(filled), form)
    tried = messages, tools
    for each in (
        filled,
        tool_prompts.one_call_a_turn(filled),
        tool_prompts.alternating(plain),
    ):
        if (each, whole) != tried:
            tried = each, whole
            yield {"messages": each, "tools": whole}
