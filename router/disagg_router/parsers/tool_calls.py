"""Tool-call formats and parsers, one for each model family."""

import ast
import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

# Python's parser takes memory and time out of proportion on long input.
MAX_PYTHON_CHARS = 1 << 17
# Qwen3-Coder's template writes these as Python does.
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

# The JSON schema of each tool's parameters, by the tool's name.
ToolSchemas: TypeAlias = Mapping[str, Mapping[str, Any]]


class ParsedCall(NamedTuple):
    name: str
    # A JSON object.
    arguments: str
    id: str


@dataclass(frozen=True, slots=True)
class ToolFormat:
    # A substring that identifies this format in a chat template.
    sign: str
    # The calls begin at one of these. With `leading`, only at the start of the content. Some have
    # the line breaks that a template adds, which would pile up if they came back as content.
    openers: tuple[str, ...]
    # Parses from the opener on. Returns the calls and any text after them, or raises ValueError.
    read: Callable[[str, ToolSchemas], tuple[list[ParsedCall], str]]
    leading: bool = False
    # Matches the special tokens that must reach `read` as text.
    markers: str = "(?!)"
    # The model may go from its reasoning straight to its calls.
    ends_thinking: bool = False
    # The model expects ids of the form `functions.NAME:INDEX`, counted through the whole chat.
    numbered: bool = False


def make_call(name: object, arguments: object) -> ParsedCall:
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # An escape may have spelled half a character.
    # Mistral's templates take only nine letters and digits, and most others take anything.
    return ParsedCall(name, text, secrets.token_hex(5)[:9])


def _from_json(item: object) -> ParsedCall:
    if not isinstance(item, dict):
        raise ValueError("a call must be an object")
    return make_call(item.get("name"), item.get("arguments", item.get("parameters")))


def _blocks(
    start: str, end: str, read_one: Callable[[str, ToolSchemas], ParsedCall], closer: str = ""
) -> Callable[[str, ToolSchemas], tuple[list[ParsedCall], str]]:
    """Builds a parser for calls that each lie between two markers, with an optional `closer`."""

    def read(text: str, tools: ToolSchemas) -> tuple[list[ParsedCall], str]:
        calls, rest = [], ""
        for block in text.split(start)[1:]:
            inside, ended, after = block.partition(end)
            if not ended:
                raise ValueError("a call was cut off")
            calls.append(read_one(inside.strip(), tools))
            rest += after.replace(closer, "")
        return calls, rest

    return read


def _hermes_call(text: str, tools: ToolSchemas) -> ParsedCall:
    return _from_json(json.loads(text))


def _deepseek_call(text: str, tools: ToolSchemas) -> ParsedCall:
    """V3 and R1 write `function<sep>name` and fenced JSON; V3.1 writes `name<sep>` and JSON."""
    name, _, arguments = text.partition("<｜tool▁sep｜>")
    if arguments.endswith("```"):
        name, _, arguments = arguments.removesuffix("```").partition("```json")
    return make_call(name.strip(), arguments)


def _kimi_call(text: str, tools: ToolSchemas) -> ParsedCall:
    call_id, _, arguments = text.partition("<|tool_call_argument_begin|>")
    return make_call(call_id.strip().removeprefix("functions.").rpartition(":")[0], arguments)


def _parameters(text: str, start: str, end: str) -> Iterator[tuple[str, str]]:
    """Yields each parameter's opening tag and its value."""
    for part in text.split(start)[1:]:
        tag, _, value = part.partition(end)[0].partition(">")
        yield tag, value


def _dsml_call(text: str, tools: ToolSchemas) -> ParsedCall:
    arguments = {}
    for tag, value in _parameters(text, '<｜DSML｜parameter name="', "</｜DSML｜parameter>"):
        is_text = tag.endswith('string="true"')
        arguments[tag.partition('"')[0]] = value if is_text else json.loads(value)
    return make_call(text.partition('"')[0], arguments)


def _qwen_xml_call(text: str, tools: ToolSchemas) -> ParsedCall:
    """Parses Qwen3-Coder's XML. Values are bare, so only the tool's schema tells text from JSON."""
    if not text.startswith("<function="):
        raise ValueError("a call must name a function")
    name, arguments = text.removeprefix("<function=").partition(">")[0], {}
    for key, value in _parameters(text, "<parameter=", "</parameter>"):
        arguments[key] = value.removeprefix("\n").removesuffix("\n")
        as_json = _PYTHON_CONSTANTS.get(value.strip(), value.strip())
        types = _types_of(tools.get(name, {}), key)
        if "string" not in types or (as_json == "null" and "null" in types):
            with suppress(ValueError):
                arguments[key] = json.loads(as_json)
    return make_call(name, arguments)


def _types_of(schema: Mapping[str, Any], key: str) -> list[object]:
    """Returns a parameter's JSON types. One that the schema does not know is a string."""
    match schema.get("properties"):
        case {**properties} if key in properties:
            return _types(properties[key])
    return ["string"]


def _types(schema: object) -> list[object]:
    match schema:
        case {"type": kind}:
            return kind if isinstance(kind, list) else [kind]
        case {"anyOf": [*options]} | {"oneOf": [*options]}:
            return [kind for option in options for kind in _types(option)]
    return []


def _read_mistral(text: str, tools: ToolSchemas) -> tuple[list[ParsedCall], str]:
    """A JSON list or, from tokenizer 11 on, `name[ARGS]{...}` for each call."""
    calls: list[ParsedCall] = []
    rest = ""
    for part in map(str.lstrip, text.split("[TOOL_CALLS]")[1:]):
        start = 0 if part.startswith("[") else part.index("{")
        value, end = json.JSONDecoder().raw_decode(part, start)
        calls += (
            [make_call(part[:start].partition("[")[0], value)] if start else map(_from_json, value)
        )
        rest += part[end:]
    return calls, rest


def _read_llama(text: str, tools: ToolSchemas) -> tuple[list[ParsedCall], str]:
    """JSON objects, or a Python list of calls. With no marker, only a known name makes a call."""
    # Llama 4's template has the content between its two markers, and JSON after them.
    said, _, after = text.partition("<|python_end|>")
    said, text = (said, after) if after.strip() else ("", text)
    text = re.sub(_LLAMA_MARKERS, "", text).strip()
    if re.match(r"\[\s*[\w.]+\(", text):
        calls = list(_python_calls(text))
    elif text.startswith("["):
        calls = read_json_calls(text, tools)[0]
    else:
        calls = []
        while text:
            value, end = json.JSONDecoder().raw_decode(text)
            calls.append(_from_json(value))
            text = text[end:].lstrip("; \n")
    if any(call.name not in tools for call in calls):
        raise ValueError("no such tool")
    return calls, re.sub(_LLAMA_MARKERS, "", said)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def _python_calls(text: str) -> Iterator[ParsedCall]:
    """Parses Llama's pythonic calls with `ast`, and never runs them."""
    if len(text) > MAX_PYTHON_CHARS:
        raise ValueError("too long")
    try:
        listed = ast.parse(text, mode="eval").body
        for node in listed.elts if isinstance(listed, ast.List) else [listed]:
            if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
                raise ValueError("a call needs named arguments")
            values = {
                k.arg: ast.literal_eval(_JsonConstants().visit(k.value)) for k in node.keywords
            }
            yield make_call(ast.unparse(node.func), values)
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(str(error)) from None


def read_json_calls(text: str, tools: ToolSchemas) -> tuple[list[ParsedCall], str]:
    return [_from_json(item) for item in json.loads(text)], ""


_LLAMA_MARKERS = r"<\|python_(?:tag|start|end)\|>"

# In the order in which templates are searched for their signs.
TOOL_FORMATS = {
    "dsml": ToolFormat(
        "｜DSML｜",
        ("<｜DSML｜tool_calls>", "\n\n<｜DSML｜tool_calls>"),
        _blocks('<｜DSML｜invoke name="', "</｜DSML｜invoke>", _dsml_call, "</｜DSML｜tool_calls>"),
        markers="｜DSML｜",
    ),
    "deepseek": ToolFormat(
        "<｜tool▁calls▁begin｜>",
        ("<｜tool▁calls▁begin｜>",),
        _blocks(
            "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", _deepseek_call, "<｜tool▁calls▁end｜>"
        ),
        markers="<｜tool▁.*",
    ),
    "kimi": ToolFormat(
        "<|tool_calls_section_begin|>",
        ("<|tool_calls_section_begin|>",),
        _blocks(
            "<|tool_call_begin|>", "<|tool_call_end|>", _kimi_call, "<|tool_calls_section_end|>"
        ),
        markers=r"<\|tool_call.*",
        ends_thinking=True,
        numbered=True,
    ),
    "qwenXml": ToolFormat(
        "<parameter=",
        ("<tool_call>", "\n\n<tool_call>"),
        _blocks("<tool_call>", "</tool_call>", _qwen_xml_call),
        markers="</?tool_call>",
    ),
    "hermes": ToolFormat(
        "<tool_call>",
        ("<tool_call>", "\n<tool_call>"),
        _blocks("<tool_call>", "</tool_call>", _hermes_call),
        markers="</?tool_call>",
    ),
    "mistral": ToolFormat(
        "[TOOL_CALLS]", ("[TOOL_CALLS]",), _read_mistral, markers=r"\[(?:TOOL_CALLS|ARGS|CALL_ID)\]"
    ),
    "llama": ToolFormat(
        "ipython",
        ("<|python_tag|>", "<|python_start|>", "{", "["),
        _read_llama,
        leading=True,
        markers=_LLAMA_MARKERS,
    ),
}
# The format that a grammar forces on any model when `tool_choice` requires a call.
REQUIRED = ToolFormat("", ("[",), read_json_calls, leading=True)
