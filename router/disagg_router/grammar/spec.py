"""Structured-output specs, and their translation to llguidance grammars."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher, grammar_from

from disagg_router.grammar.lark import JSON_OPTIONS
from disagg_router.grammar.schemas import Schema, ToolSchema, enforceable, rebased

# A grammar is tried under the first, and if that is too little, under the second.
CPU_LIMITS_S = (0.04, 1.0)


class GrammarSpec(NamedTuple):
    # `grammar` is Lark or GBNF, `choice` a JSON list of strings, and `none` has only a frame.
    kind: Literal["json", "regex", "grammar", "choice", "none"]
    text: str
    # Lark for the whole output, reasoning and tool calls included. The above is its `@answer`.
    frame: str = ""


def to_grammar(spec: GrammarSpec) -> str:
    """Raises ValueError."""
    frames = [{"lark_grammar": spec.frame}] if spec.frame else []
    answers = [] if spec.kind == "none" else [_answer(spec) | {"name": "answer"}]
    return json.dumps({"grammars": frames + answers})


def _answer(spec: GrammarSpec) -> dict[str, Any]:
    if spec.kind == "json":
        schema = json.dumps(enforceable(json.loads(spec.text)))
        text = LLMatcher.grammar_from_json_schema(schema, JSON_OPTIONS)
    else:
        assert spec.kind != "none"
        text = grammar_from(spec.kind, spec.text)
    if spec.kind in ("grammar", "choice"):
        return {"lark_grammar": text}
    answer: dict[str, Any] = json.loads(text)["grammars"][0]
    return answer


def arguments_schema(tool: ToolSchema) -> Schema:
    return tool.for_grammar() if tool.strict else {"type": "object"}


def calls_schema(
    tools: Mapping[str, ToolSchema],
    *,
    parallel: bool,
    shape: Literal["object", "list", "either"],
    key: str = "arguments",
) -> Schema:
    """Returns the schema of a call as an object with its name, or of a list of such calls."""
    definitions, options = {}, []
    for index, (name, tool) in enumerate(tools.items()):
        home = f"#/$defs/{index}"
        definitions[str(index)] = rebased(arguments_schema(tool), home)
        options.append(
            {
                "type": "object",
                "properties": {"name": {"const": name}, key: {"$ref": home}},
                "required": ["name", key],
                "additionalProperties": False,
            }
        )
    one, most = {"$ref": "#/$defs/call"}, {} if parallel else {"maxItems": 1}
    listed = {"type": "array", "items": one, "minItems": 1, **most}
    shapes: dict[str, Schema] = {"object": one, "list": listed, "either": {"anyOf": [one, listed]}}
    return {"$defs": {**definitions, "call": {"anyOf": options}}, **shapes[shape]}
