"""Strict tools, thinking budgets and clients' schemas, against llguidance's own masks."""

import copy
import datetime
import enum
import json
import pathlib
import random
import shutil
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers

from disagg_api.errors import RequestError
from disagg_api.spec.router import Router
from disagg_api.tokens.grammars import grammar_vocabulary, start_matcher
from disagg_router.grammar.spec import GrammarSpec, to_grammar
from disagg_router.parsers.output_format import OutputFormat
from disagg_router.processing.input_processor import process_request
from disagg_router.protocols.base import GenerationRequest
from disagg_router.protocols.messages import Chat
from disagg_router.text.chat_template import ChatTemplate
from disagg_router.text.tokenizer import Tokenizer
from tests.router.call_templates import TEMPLATES
from tests.support.properties import SCALE
from tests.support.tool_calls import Family, read

SPECIAL = [
    *("[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<|python_start|>", "<|python_end|>", "｜DSML｜"),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>"),
    *("<|tool_call_end|>", "<|tool_call_argument_begin|>"),
]
# Added tokens that are not special.
ADDED = [
    *(
        f"<{end}{tag}>"
        for tag in ("think", "tool_call", "arg_key", "arg_value", "minimax:tool_call")
        for end in ("", "/")
    ),
    *(f"<｜tool▁{tag}｜>" for tag in ("sep", "calls▁begin", "calls▁end", "call▁begin", "call▁end")),
]
# A grammar has no Python form of a call. Harmony's has more than calls: see test_harmony.py.
NAMES = [name for name in TEMPLATES if name not in ("llama python", "harmony")]
THINKS = "{# </think> #}"


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Rome"]


class Trip(pydantic.BaseModel, extra="forbid"):
    version: Literal["3.10", "x"]
    note: Annotated[str, pydantic.Field(max_length=12)] | None
    place: Place
    days: int = pydantic.Field(1, ge=1, le=9)


TOOLS = [
    {"name": "go", "parameters": Trip.model_json_schema(), "strict": True},
    {"name": "loose", "parameters": {"properties": {"days": {"type": "integer"}}}},
]
TRIP = {"version": "3.10", "note": 'a <"\n', "place": {"city": "Oslo"}, "days": 2}


class Model:
    def __init__(self, folder):
        self._tokenizer = Tokenizer(folder)
        self.backend = self._tokenizer.backend
        self.vocabulary = grammar_vocabulary(tokenizers.Tokenizer.from_str(self.backend.to_str()))

    def process(self, source, tools=TOOLS, **fields):
        tokenizer = copy.copy(self._tokenizer)
        tokenizer.template = ChatTemplate(source, {}, "model.name")
        tokenizer.output_format = OutputFormat.of(source, Router.model_validate({}))
        listed = [{"type": "function", "function": tool} for tool in tools]
        chat = Chat.model_validate(
            {"messages": [{"role": "user", "content": "Hi"}], "tools": listed}
        )
        request = GenerationRequest(prompt=chat, **fields)
        return process_request(request, tokenizer, 9999, tenant=b"", traceparent="")

    def start(self, spec):
        matcher = start_matcher(self.vocabulary, to_grammar(spec))
        assert (matcher.get_error(), matcher.get_grammar_warnings()) == ("", [])
        return matcher

    def matcher(self, source, tools=TOOLS, **fields):
        return self.start(self.process(source, tools, **fields).constraint[1])

    def follows(self, matcher, text):
        matcher = matcher.deep_copy()
        for token in self.backend.encode(text).ids:
            if not matcher.compute_logit_bias()[token]:
                return False
            assert matcher.consume_token(token), matcher.get_error()
        return bool(matcher.compute_logit_bias()[self.vocabulary.eos_token])


@pytest.fixture(scope="module")
def models(model_folder, tmp_path_factory):
    """By whether the markers are tokens of their own. A few thousand tokens make masks quick."""
    made = {}
    for has_markers in (False, True):
        folder = tmp_path_factory.mktemp("model")
        shutil.copy(model_folder / "tokenizer_config.json", folder)
        data = json.loads((model_folder / "tokenizer.json").read_text())
        kept = {token: n for token, n in data["model"]["vocab"].items() if n < 4000}
        merges = [m.split() if isinstance(m, str) else m for m in data["model"]["merges"]]
        data["model"] |= {
            "vocab": kept,
            "merges": [m for m in merges if {*m, "".join(m)} <= kept.keys()],
        }
        backend = tokenizers.Tokenizer.from_str(json.dumps(data))
        backend.add_special_tokens(SPECIAL * has_markers)
        backend.add_tokens(ADDED * has_markers)
        backend.save(str(folder / "tokenizer.json"))
        made[has_markers] = Model(folder)
    return made


@pytest.fixture(params=[False, True], ids=["spelled", "tokens"])
def model(models, request):
    return models[request.param]


@pytest.mark.parametrize("name", NAMES)
def test_text_is_free_until_a_call_begins_and_a_strict_call_keeps_to_its_schema(model, name):
    write, matcher = Family(TEMPLATES[name]).write, model.matcher(TEMPLATES[name])
    said = "" if name == "llama" else "Let me <see> {it}.\n\n"
    good = [[("go", TRIP)], [("go", TRIP | {"note": None})], [("loose", {"days": "many"})]]
    good += [] if name == "llama" else [[("go", TRIP), ("loose", {})]]
    for text in ("", "No call: 1 < 2.", *(said + write(calls) for calls in good)):
        assert model.follows(matcher, text), text
    changes = ({"version": "3.1"}, {"days": 10}, {"place": {}}, {"note": "a" * 13}, {"more": 1})
    for call in (("go", {}), ("other", {}), *(("go", TRIP | change) for change in changes)):
        assert not model.follows(matcher, said + write([call])), call
    once = model.matcher(TEMPLATES[name], parallel_tool_calls=False)
    assert model.follows(once, write([("go", TRIP)]))
    assert not model.follows(once, write([("go", TRIP)] * 2))


@pytest.mark.parametrize("name", NAMES)
def test_whatever_a_strict_grammar_lets_a_model_write_is_read_as_a_valid_call(model, name):
    processed = model.process(TEMPLATES[name], TOOLS[:1], parallel_tool_calls=False)
    config, start = processed.parser_config, model.start(processed.constraint[1])
    opening = model.backend.encode(config.tool_format.openers[0]).ids
    for seed in range(6 * SCALE):
        rng, matcher, tokens = random.Random(seed), start.deep_copy(), list(opening)
        assert matcher.consume_tokens(opening)
        while not (mask := matcher.compute_logit_bias())[model.vocabulary.eos_token]:
            tokens.append(int(rng.choice(np.frombuffer(mask, np.uint8).nonzero()[0])))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        text = model.backend.decode(tokens, skip_special_tokens=False)
        output = read([text], config.tool_format, tools=config.tools)
        assert [called for called, _ in output.calls] == ["go"], text
        jsonschema.validate(output.calls[0][1], TOOLS[0]["parameters"])


@pytest.mark.parametrize("name", NAMES)
def test_with_a_format_the_model_answers_within_it_or_calls_at_once(model, name):
    fields = {"constraint": ("guided_regex", GrammarSpec("regex", "yes"))}
    if name == "llama":
        with pytest.raises(RequestError, match="cannot be told from an answer"):
            model.process(TEMPLATES[name], **fields)
        return
    matcher = model.matcher(TEMPLATES[name], **fields)
    call = Family(TEMPLATES[name]).write([("go", TRIP)])
    texts = ("yes", call, "no", f"yes{call}")
    assert [model.follows(matcher, text) for text in texts] == [True, True, False, False]


def test_tools_that_are_not_strict_need_no_grammar(models):
    assert models[True].process(TEMPLATES["hermes"], TOOLS[1:]).constraint is None


def test_a_grammar_stops_growing_at_its_limit(models):
    properties = {f"p{n}": {"$ref": "#/$defs/a"} for n in range(300)}
    parameters = {"properties": properties, "$defs": {"a": {"type": "integer"}}}
    with pytest.raises(RequestError, match="tools: their grammar has more than"):
        models[True].process(
            TEMPLATES["glm"], [{"name": "f", "parameters": parameters, "strict": True}]
        )


@pytest.mark.parametrize("tools", [TOOLS, TOOLS[1:]], ids=["strict", "loose"])
@pytest.mark.parametrize("name", ["hermes", "kimi"])
@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_spent_budget_leaves_only_the_end_of_the_reasoning(models, opening, name, tools):
    model, call = models[True], Family(TEMPLATES[name]).write([("go", TRIP)])
    matcher = model.matcher(TEMPLATES[name] + THINKS + opening, tools, thinking_token_budget=3)
    start = "" if opening else "<think>"
    for text in ("</think>Yes", "a b c</think>\n\nYes, at any length", f"a</think>{call}"):
        assert model.follows(matcher, start + text), text
    assert not model.follows(matcher, f"{start}a b c")
    assert not model.follows(matcher, f"{start}a b c d</think>Yes")
    assert model.follows(matcher, f"{start}a b{call}") == (name == "kimi")
    assert model.follows(matcher, "No thought, at any length") == (not opening)


def test_a_long_budget_is_exact_and_one_out_of_reach_needs_no_grammar(models):
    model, source = models[True], TEMPLATES["hermes"] + THINKS + "<think>"
    matcher = model.matcher(source, [], thinking_token_budget=3000)
    assert matcher.consume_tokens(model.backend.encode(" a" * 2999).ids)
    assert [model.follows(matcher, " a" * n + "</think>") for n in (1, 2)] == [True, False]
    assert model.process(source, [], thinking_token_budget=9, max_tokens=9).constraint is None
    with pytest.raises(RequestError, match="needs </think> to be one token"):
        models[False].process(source, [], thinking_token_budget=9)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


def of_pydantic(kind):
    return pydantic.create_model("M", v=(kind, ...)).model_json_schema()


def of_zod(schema):
    outer = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}
    return outer | {"properties": {"v": schema}, "required": ["v"]}


def record(keys):
    return of_zod(
        {"type": "object", "propertyNames": keys, "additionalProperties": {"type": "number"}}
    )


ID = str(uuid.UUID(int=1))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of_pydantic(pathlib.Path), "a/b", 1),
        (of_pydantic(datetime.date), "2024-02-03", "soon"),
        (
            of_zod(
                {"anyOf": [{"type": "number"}, {"type": "string", "pattern": "^(?!-$)[-0-9]+$"}]}
            ),
            1.5,
            "x",
        ),
        (of_pydantic(set[int]), [1, 2], ["a"]),
        (of_pydantic(dict[enum.Enum("Key", {"A": "a"}), int]), {"a": 1}, {"b": 1}),
        (of_pydantic(dict[uuid.UUID, int]), {ID: 1}, {"b": 1}),
        (
            of_pydantic(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]),
            {"kind": "cat", "kittens": [{"kind": "cat"}]},
            {"kind": "cow"},
        ),
        (record({"type": "string"}), {"a": 1}, {"a": "b"}),
        (record({"type": "string", "minLength": 2}), {"ab": 1}, {"a": 1}),
        (record({"pattern": "^x"}), {"xy": 1}, {"y": 1}),
        (of_zod({"anyOf": [{"not": {}}, {"type": "string"}]}), "a", 1),
        (of_zod({"type": "string", "format": "email", "pattern": r"^(?!\.).+@.+$"}), "a@b.no", "a"),
        (
            of_zod({"properties": {"format": {"const": {"title": 1}}}}),
            {"format": {"title": 1}},
            {"format": {}},
        ),
    ],
)
def test_schemas_as_pydantic_and_zod_emit_them_are_enforced(models, schema, good, bad):
    model = models[False]
    tool = {"name": "f", "parameters": schema, "strict": True}
    answers = model.start(GrammarSpec("json", json.dumps(schema)))
    write, calls = Family(TEMPLATES["hermes"]).write, model.matcher(TEMPLATES["hermes"], [tool])
    for value, fits in ((good, True), (bad, False)):
        assert model.follows(answers, json.dumps({"v": value})) == fits
        assert model.follows(calls, write([("f", {"v": value})])) == fits
