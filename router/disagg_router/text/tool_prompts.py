"""Shows a model its tools, and its past calls and their results, where its template cannot.

Each function rewrites a template's messages.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any, TypeAlias

from disagg_router.parsers.calls import MAX_CALLS
from disagg_router.parsers.formats.base import PastCall, ToolFormat, as_json

Message: TypeAlias = Mapping[str, Any]

_INSTRUCTIONS = """\
You can call functions to answer the user. These are the functions that you have:
<tools>{tools}</tools>

To call a function, write the call in exactly this format, with arguments that follow its schema:
{example}

Once you have a function's result, use it to answer the user in plain text. If no function is \
needed, answer in plain text at once."""
_EXAMPLE = PastCall("function_name", {"argument_name": "value"})


def with_tools(
    messages: Sequence[Message],
    tools: Sequence[Message],
    form: ToolFormat,
    *,
    has_system_role: bool,
) -> list[Message]:
    shown = as_json([{**tool, "function": _type_first(tool["function"])} for tool in tools])
    text = _INSTRUCTIONS.format(tools=shown, example=form.write([_EXAMPLE]))
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": text}, *messages]
    return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


def _type_first(function: Message) -> Message:
    """Shown a schema that starts with `properties`, SmolLM2 takes that for an argument's name."""
    schema = function.get("parameters", {})
    if "type" not in schema:
        return function
    return {**function, "parameters": {"type": schema["type"], **schema}}


def calls_as_content(messages: Sequence[Message], form: ToolFormat) -> list[Message]:
    rewritten: list[Message] = []
    for message in messages:
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if calls := [PastCall(**call["function"]) for call in message.get("tool_calls", ())]:
            rest["content"] = "\n".join(filter(None, [rest["content"], form.write(calls)]))
        rewritten.append(rest)
    return rewritten


def results_as_user(messages: Sequence[Message]) -> list[Message]:
    """Results in a row, and a user's message after them, are one turn, so that roles alternate."""
    turns: list[tuple[Message, list[str]]] = []
    names: dict[str, str] = {}
    follows_result = False
    for message in messages:
        role, text = message["role"], message["content"]
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if role == "tool":
            # Given tags in place of words, SmolLM2 copies them and repeats its call.
            name = names.get(message["tool_call_id"], "that you called")
            text = f"The function {name} returned:\n{text}"
        if not (follows_result and role in ("tool", "user")):
            turns.append(({"role": "user"} if role == "tool" else message, []))
        turns[-1][1].append(text)
        follows_result = role == "tool"
    return [{**message, "content": "\n\n".join(texts)} for message, texts in turns]


def one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Joins those that open the chat. A later one becomes the user's, and so keeps its place."""
    count = len(list(takewhile(lambda each: each["role"] == "system", messages)))
    rest = ({**m, "role": "user"} if m["role"] == "system" else m for m in messages[count:])
    return [*alternating(messages[:count]), *users_joined(rest)]


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Joins the messages in a row that have one role. It is for those with no calls or results."""
    runs = (list(run) for _, run in groupby(messages, lambda each: each["role"]))
    return [{**run[0], "content": "\n\n".join(each["content"] for each in run)} for run in runs]


def users_joined(messages: Iterable[Message]) -> list[Message]:
    runs = groupby(messages, lambda each: each["role"] == "user")
    return [each for is_user, run in runs for each in (alternating([*run]) if is_user else run)]


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Puts each further call of a message in a turn of its own, just before its result."""
    rewritten: list[Message] = []
    waiting: list[Message] = []

    def release(calls: list[Message]) -> None:
        for call in calls:
            waiting.remove(call)
            rewritten.append({"role": "assistant", "content": "", "tool_calls": [call]})

    for message in messages:
        answered = [call for call in waiting if call["id"] == message.get("tool_call_id")]
        release(answered[:1] if message["role"] == "tool" else waiting[:])
        calls = message.get("tool_calls", ())
        waiting += calls[1:]
        rewritten.append({**message, "tool_calls": calls[:1]} if calls else message)
    release(waiting[:])
    return rewritten


def without_empty_replies(messages: Sequence[Message]) -> list[Message]:
    """A reply that was cut off while it reasoned has no content, which some templates refuse."""
    return [
        {**each, "content": " "}
        if each["role"] == "assistant" and not (each["content"] or each.get("tool_calls"))
        else each
        for each in messages
    ]


def for_harmony(messages: Sequence[Message]) -> list[Message]:
    """gpt-oss's template drops a later system message, and all of a message's calls but the first.
    It takes each result for the last call's, and reads reasoning from `thinking`."""
    instructions = [each["content"] for each in messages if each["role"] == "system"]
    rewritten: list[Message] = []
    if instructions:
        rewritten.append({"role": "system", "content": "\n\n".join(instructions)})
    places: dict[str, int] = {}
    for is_result, group in groupby(messages, lambda each: each["role"] == "tool"):
        if is_result:
            rewritten += sorted(group, key=lambda each: places.get(each["tool_call_id"], MAX_CALLS))
            continue
        for message in (dict(each) for each in group if each["role"] != "system"):
            calls = message.get("tool_calls", ())
            places = {call["id"]: place for place, call in enumerate(calls)}
            if thinking := message.pop("reasoning_content", None):
                # Beside a call it shows either of the two as analysis, and refuses both.
                if calls and message["content"]:
                    thinking, message["content"] = f"{thinking}\n{message['content']}", ""
                message["thinking"] = thinking
            rewritten.append(message)
    return one_call_a_turn(rewritten)
