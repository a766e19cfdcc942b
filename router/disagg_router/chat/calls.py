"""How each family writes tool calls, and reading them back."""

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

# The JSON schema of each tool's parameters, by the tool's name.
Tools: TypeAlias = Mapping[str, Mapping[str, Any]]


class Call(NamedTuple):
    name: str
    # A JSON object.
    arguments: str
    id: str


@dataclass(frozen=True, slots=True)
class CallFormat:
    # What a chat template for this format has in it.
    sign: str
    # The calls begin at one of these. With `leading`, only at the start of the content.
    openers: tuple[str, ...]
    # From the opener on. Gives the calls and any text after them, or raises ValueError.
    read: Callable[[str, Tools], tuple[list[Call], str]]
    leading: bool = False
    # Matches the special tokens that must reach `read` as text.
    markers: str = "(?!)"


def make_call(name: object, arguments: object, call_id: str | None = None) -> Call:
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # An escape may have spelled half a character.
    # Mistral's templates take only nine letters and digits, and the others take anything.
    return Call(name, text, call_id or secrets.token_hex(5)[:9])


def _from_json(item: object) -> Call:
    if not isinstance(item, dict):
        raise ValueError("a call must be an object")
    return make_call(item.get("name"), item.get("arguments", item.get("parameters")))


def _blocks(
    start: str, end: str, read_one: Callable[[str, Tools], Call], closer: str = ""
) -> Callable[[str, Tools], tuple[list[Call], str]]:
    """For formats that put each call between two markers, and maybe a `closer` after them all."""

    def read(text: str, tools: Tools) -> tuple[list[Call], str]:
        calls, rest = [], ""
        for block in text.split(start)[1:]:
            inside, ended, after = block.partition(end)
            if not ended:
                raise ValueError("a call was cut off")
            calls.append(read_one(inside.strip(), tools))
            rest += after.replace(closer, "")
        return calls, rest

    return read


def _hermes_call(text: str, tools: Tools) -> Call:
    return _from_json(json.loads(text))


def _deepseek_call(text: str, tools: Tools) -> Call:
    """V3 and R1 write `function<sep>name` and fenced JSON; V3.1 writes `name<sep>` and JSON."""
    name, _, arguments = text.partition("<｜tool▁sep｜>")
    if arguments.endswith("```"):
        name, _, arguments = arguments.removesuffix("```").partition("```json")
    return make_call(name.strip(), arguments)


def _kimi_call(text: str, tools: Tools) -> Call:
    """Its id is `functions.NAME:INDEX`, and the model wants to see that again with the result."""
    call_id, _, arguments = text.partition("<|tool_call_argument_begin|>")
    call_id = call_id.strip()
    return make_call(call_id.removeprefix("functions.").rpartition(":")[0], arguments, call_id)


def _parameters(text: str, start: str, end: str) -> Iterator[tuple[str, str]]:
    """What is inside each opening tag, and what follows the tag."""
    for part in text.split(start)[1:]:
        tag, _, value = part.partition(end)[0].partition(">")
        yield tag, value


def _dsml_call(text: str, tools: Tools) -> Call:
    arguments = {}
    for tag, value in _parameters(text, '<｜DSML｜parameter name="', "</｜DSML｜parameter>"):
        is_text = tag.endswith('string="true"')
        arguments[tag.partition('"')[0]] = value if is_text else json.loads(value)
    return make_call(text.partition('"')[0], arguments)


def _qwen_xml_call(text: str, tools: Tools) -> Call:
    """Values are bare, so only the tool's schema tells text from JSON."""
    if not text.startswith("<function="):
        raise ValueError("a call must name a function")
    name, arguments = text.removeprefix("<function=").partition(">")[0], {}
    for key, value in _parameters(text, "<parameter=", "</parameter>"):
        arguments[key] = value.removeprefix("\n").removesuffix("\n")
        if not _takes_text(tools.get(name, {}), key):
            with suppress(ValueError):
                arguments[key] = json.loads(
                    {"True": "true", "False": "false"}.get(value.strip(), value)
                )
    return make_call(name, arguments)


def _takes_text(schema: Mapping[str, Any], key: str) -> bool:
    match schema.get("properties"):
        case {**properties} if isinstance(described := properties.get(key), dict):
            kind = described.get("type")
            return "string" in kind if isinstance(kind, list) else kind == "string"
    return True


def _read_mistral(text: str, tools: Tools) -> tuple[list[Call], str]:
    """A JSON list or, from tokenizer 11 on, `name[ARGS]{...}` for each call."""
    calls, rest = [], ""
    for part in map(str.lstrip, text.split("[TOOL_CALLS]")[1:]):
        start = 0 if part.startswith("[") else part.index("{")
        value, end = json.JSONDecoder().raw_decode(part, start)
        calls += (
            [make_call(part[:start].partition("[")[0], value)] if start else map(_from_json, value)
        )
        rest += part[end:]
    return calls, rest


def _read_llama(text: str, tools: Tools) -> tuple[list[Call], str]:
    """JSON objects, or a Python list of calls. With no marker, only a known name makes a call."""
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
    return calls, ""


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))


def _python_calls(text: str) -> Iterator[Call]:
    """Parsed, and never run."""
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


def read_json_calls(text: str, tools: Tools) -> tuple[list[Call], str]:
    return [_from_json(item) for item in json.loads(text)], ""


_LLAMA_MARKERS = r"<\|python_(?:tag|start|end)\|>"

# In the order in which templates are searched for their signs.
FORMATS = {
    "dsml": CallFormat(
        "｜DSML｜",
        ("<｜DSML｜tool_calls>",),
        _blocks('<｜DSML｜invoke name="', "</｜DSML｜invoke>", _dsml_call, "</｜DSML｜tool_calls>"),
        markers="｜DSML｜",
    ),
    "deepseek": CallFormat(
        "<｜tool▁calls▁begin｜>",
        ("<｜tool▁calls▁begin｜>",),
        _blocks(
            "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", _deepseek_call, "<｜tool▁calls▁end｜>"
        ),
        markers="<｜tool▁.*",
    ),
    "kimi": CallFormat(
        "<|tool_calls_section_begin|>",
        ("<|tool_calls_section_begin|>",),
        _blocks(
            "<|tool_call_begin|>", "<|tool_call_end|>", _kimi_call, "<|tool_calls_section_end|>"
        ),
        markers=r"<\|tool_call.*",
    ),
    "qwenXml": CallFormat(
        "<parameter=",
        ("<tool_call>",),
        _blocks("<tool_call>", "</tool_call>", _qwen_xml_call),
        markers="</?tool_call>",
    ),
    "hermes": CallFormat(
        "<tool_call>",
        ("<tool_call>",),
        _blocks("<tool_call>", "</tool_call>", _hermes_call),
        markers="</?tool_call>",
    ),
    "mistral": CallFormat(
        "[TOOL_CALLS]", ("[TOOL_CALLS]",), _read_mistral, markers=r"\[(?:TOOL_CALLS|ARGS|CALL_ID)\]"
    ),
    "llama": CallFormat(
        "ipython",
        ("<|python_tag|>", "<|python_start|>", "{", "["),
        _read_llama,
        leading=True,
        markers=_LLAMA_MARKERS,
    ),
}
# What a grammar makes any model write, when the client requires a call.
REQUIRED = CallFormat("", ("[",), read_json_calls, leading=True)
