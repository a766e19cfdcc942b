"""Structured-output specs, and their translation to llguidance grammars."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher, grammar_from

MAX_SOURCE_CHARS = 1 << 17
# A grammar is tried under the first, and if that is too little, under the second.
CPU_LIMITS_S = (0.04, 1.0)
# A small model would otherwise write blank space until its tokens ran out.
_JSON_SPACE = r"[\x20\x0A\x0D\x09]{1,20}"


class GrammarSpec(NamedTuple):
    # `grammar` is Lark or GBNF, and `choice` a JSON list of strings.
    kind: Literal["json", "regex", "grammar", "choice"]
    text: str
    # For a reasoning model: output is unconstrained up to this token.
    end_of_thinking: int | None = None
    # Set if reasoning is optional: the token that would open it.
    start_of_thinking: int | None = None
    # Set if a tool call may replace the answer: output is unconstrained after these tokens.
    start_of_calls: tuple[int, ...] = ()


def to_grammar(spec: GrammarSpec) -> str:
    """Raises ValueError."""
    answer = _answer(spec)
    if spec.end_of_thinking is None and not spec.start_of_calls:
        return json.dumps({"grammars": [answer]})
    opener = " ".join(f"<[{token}]>" for token in spec.start_of_calls)
    after = f"(@answer | {opener} <[*]>*)" if opener else "@answer"
    lark = f"start: {_thinking(spec)} {after}\nTHOUGHT: /(?s:.*)/\nGAP: /\\n{{0,2}}/"
    return json.dumps({"grammars": [{"lark_grammar": lark}, answer | {"name": "answer"}]})


def _thinking(spec: GrammarSpec) -> str:
    if spec.end_of_thinking is None:
        return ""
    rest = f"THOUGHT <[{spec.end_of_thinking}]> GAP"
    return rest if spec.start_of_thinking is None else f"(<[{spec.start_of_thinking}]> {rest})?"


def _answer(spec: GrammarSpec) -> dict[str, Any]:
    if spec.kind == "json":
        text = LLMatcher.grammar_from_json_schema(spec.text, {"whitespace_pattern": _JSON_SPACE})
    else:
        text = grammar_from(spec.kind, spec.text)
    if spec.kind in ("grammar", "choice"):
        return {"lark_grammar": text}
    answer: dict[str, Any] = json.loads(text)["grammars"][0]
    return answer


_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def calls_schema(
    tools: Mapping[str, Mapping[str, Any] | None], *, only_one: bool
) -> dict[str, Any]:
    definitions, calls = {}, []
    for index, (name, parameters) in enumerate(tools.items()):
        home = f"#/$defs/{index}"
        definitions[str(index)] = _rebase_refs(
            {**(parameters or _NO_PARAMETERS), "type": "object"}, home
        )
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"$ref": home}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    most = {"maxItems": 1} if only_one else {}
    return {"$defs": definitions, "type": "array", "items": {"anyOf": calls}, "minItems": 1, **most}


def _rebase_refs(schema: object, home: str) -> object:
    """Rewrites local `$ref`s for a schema whose root has moved to `home`."""
    if isinstance(schema, list):
        return [_rebase_refs(each, home) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebase_refs(value, home) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = home + target[1:]
    return moved
